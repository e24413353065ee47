"""Language models: reading text, the rules' gradients, sampling, and the same bits on any ranks."""

import gzip
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import assert_identical, refuse, succeed, summary, tensors, train_here, train_many
from hypothesis import given
from hypothesis import strategies as st
from test_blocks import block, check_gradients, cross_entropy, random_start, sums_of

import dfa
from dfa.config.sources import resolve
from dfa.data.text import load_text, tokens_of
from dfa.devices.base import Device

TEXT = "a café, a cab and a bad dab\n" * 40
SMALL = {"data": "text.txt", "task": "language", "context": 9, "layers": "2xtransformer12h2", "activation": "silu"}


@pytest.fixture(autouse=True)
def text(in_scratch_folder):
    Path("text.txt").write_text(TEXT, encoding="utf-8")


@pytest.mark.parametrize("rule", ["backprop", "dfa"])
@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
def test_gradients(rule, device):
    """Under DFA every block gets the gradient by the last one's output."""
    Path("text.txt").write_text(TEXT[:40], encoding="utf-8")
    flags = SMALL | {"optimizer": "sgd", "lr": 1, "lr_schedule": "constant", "precision": "float64", "validation": 0}
    start = random_start(flags | {"rule": rule, "device": "numpy"})
    model = dfa.load(train_here(**flags, device=device, rule=rule, steps=1, init="start.safetensors"))
    _, x, y = load_text(resolve(flags), None).training_arrays(0, 1)

    def of_layer(weights, index):
        return {name.split(".")[2]: values for name, values in weights.items() if name.startswith(f"layers.{index}.")}

    def loss(weights):
        if rule == "backprop":
            return cross_entropy(sums_of(model, weights, x), y.astype(int))
        h, changes = x, 0
        for index in range(2):
            changed, h = (block("transformer12h2", of_layer(each, index), h, causal=True) for each in (weights, start))
            changes += changed - h
        return cross_entropy(block("head", of_layer(weights, 2), h + changes), y.astype(int))

    check_gradients(model, start, loss)


@pytest.mark.slow
def test_the_gpu_kernels_score_each_position():
    flags = SMALL | {"layers": "embed4", "rule": "frozen", "bias": False, "steps": 1, "validation": 0}
    losses = [
        dfa.fit(**flags, **where).metrics[0]["train_loss"]
        for where in ({"device": "numpy"}, {"device": "opencl:cpu", "kernels": "gpu"})
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("rule", ["dfa", "local", "backprop"])
def test_it_learns_a_text_and_continues_it(rule):
    model = dfa.fit(**SMALL, rule=rule, steps=300, lr=0.02, batch_size=8)
    assert model.summary["steps"] == 300 and model.summary["val_loss"] < 0.4  # the letters' entropy is 1.9
    assert model.generate("a café, a", 45, temperature=0) == TEXT[:54]
    assert model.score("text.txt") > 0.85


def test_commands_onnx_and_causality():
    folder = train_here(**SMALL, steps=20, test_data="text.txt", dropout=0.1)
    model = dfa.load(folder)
    assert succeed("dfa.generate", folder, "--prompt", "cab", "--length", 30) == model.generate("cab", 30) + "\n"
    assert model.generate("cab", 30) != model.generate("cab", 30, seed=1)
    assert "'z'" in refuse("dfa.generate", folder, "--prompt", "z")
    assert "dfa.generate" in refuse("dfa.predict", folder, "--data", "text.txt")
    x = np.random.default_rng(0).integers(len(model.labels), size=(3, 9))
    later = np.hstack([x[:, :5], x[:, :4]])
    assert np.array_equal(model.outputs(x)[:, :5], model.outputs(later)[:, :5])
    model.save("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"input": x.astype(np.float32)})
    np.testing.assert_allclose(exported, model.predict_proba(x), atol=1e-5)
    tokens = tokens_of(TEXT, model.labels, "")
    wanted = tokens[1:][: (len(tokens) - 1) // 9 * 9].reshape(-1, 9)
    assert summary(folder)["test_loss"] == pytest.approx(cross_entropy(model.outputs("text.txt"), wanted), rel=1e-5)
    assert summary(train_here(data="text.txt", init=folder, steps=1))["steps"] == 1


def test_the_same_bits_on_any_ranks_and_after_resuming():
    flags = SMALL | {"steps": 30, "batch_size": 8, "dropout": 0.1}
    variants = [{}, {"delay": 2}, {"rule": "local"}, {"rule": "backprop", "clip": 0.1}, {"feedback": "independent"}]
    variants += [{"layers": "3xtransformer12h2", "rule": "backprop,dfa,backprop"}]
    alone = [tensors(train_here(**flags | more)) for more in variants]
    for ranks, transport in (2, "messages"), (4, "auto"):
        more = {"micro_batches": ranks - 1, "transport": transport}
        for wanted, folder in zip(alone, train_many(ranks, [flags | each | more for each in variants]), strict=True):
            assert_identical(tensors(folder), wanted)
    for number, (more, wanted) in enumerate(zip(variants, alone, strict=True)):
        dfa.fit(**flags | more, out=f"run{number}", callback=lambda epoch: True)
        assert_identical(dfa.fit(resume=f"run{number}").tensors, wanted)


@given(st.integers(2, 12), st.integers(60, 300), st.floats(0.25, 0.5), st.integers(1, 9))
def test_training_never_sees_the_validation_text(context, length, validation, epoch):
    Path("text.txt").write_text("".join(chr(0x4E00 + place) for place in range(length)), encoding="utf-8")
    settings = resolve(SMALL | {"context": context, "validation": validation})
    data = load_text(settings, None)
    training, held_out = data.orders(settings, epoch)
    _, x, y = data.training_arrays(0, epoch)
    assert np.array_equal(x[training] + 1.0, y[training]) and (np.diff(x[training]) == 1).all()
    assert y[training].max() < data.train.inputs[held_out].min() == length - round(length * validation)


def test_a_text_is_the_same_however_it_was_saved():
    wanted = load_text(resolve(SMALL), None).fingerprint()
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("mac.txt").write_bytes(unicodedata.normalize("NFD", TEXT).encode())
    Path("TEXT.GZ").write_bytes(gzip.compress(TEXT.encode()))
    for name in "windows.txt", "mac.txt", "TEXT.GZ":
        assert load_text(resolve(SMALL | {"data": name}), None).fingerprint() == wanted


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        (TEXT.encode("utf-16"), {}, "not UTF-8"),
        (TEXT.encode("cp1252"), {}, "not UTF-8"),
        (b"", {}, "different characters"),
        (b"abcabc", {}, "too few"),
        (TEXT.encode(), {"data": "mnist14"}, "needs --data"),
        (TEXT.encode(), {"layers": "16"}, "a row for each position"),
        (TEXT.encode(), {"layers": "embed8,avgpool"}, "a row for each position"),
        (TEXT.encode(), {"layers": "embed8,batchnorm"}, "later"),
        (TEXT.encode(), {"rule": "drtp"}, "before its head"),
        (TEXT.encode(), {"epochs": 1, "steps": 1}, "one of them"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(content, more, message):
    Path("text.txt").write_bytes(content)
    with pytest.raises(dfa.DfaError, match=message):
        dfa.fit(**SMALL | more)


def test_predicting_reserves_no_more_windows_than_fit_a_pass(monkeypatch):
    Path("wide.txt").write_text("".join(chr(0x4E00 + 7 * index % 900) for index in range(9000)), encoding="utf-8")
    flags = {"task": "language", "context": 1000, "layers": "embed4", "validation": 0, "batch_size": 1, "steps": 1}
    model, windows = dfa.fit("wide.txt", **flags, device="numpy"), np.arange(6000).reshape(6, -1) % 900
    sizes, allocate = [], Device.allocate
    monkeypatch.setattr(Device, "allocate", lambda self, arena: sizes.append(arena.size) or allocate(self, arena))
    np.testing.assert_array_equal(model.predict(windows)[5:], model.predict(windows[5:]))
    assert max(sizes) < 10 * 1000 * 900
