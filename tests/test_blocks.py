"""The standard blocks, against NumPy written here and finite differences."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import assert_close, assert_identical, tensors, train_here, train_many
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import dfa
from dfa import tensor
from dfa.devices.base import Device
from dfa.devices.opencl.cpu import CpuDevice
from dfa.tracing import attention as attention_module

ROWS, CLASSES = 6, 3
NETWORKS = {
    "res7,res7+batchnorm,norm,5+norm,batchnorm": (5,),
    "conv4x3+batchnorm,pool2,resconv4x3,resconv5x3s2+norm,avgpool2": (8, 8, 2),
    "2xtransformer6h2,avgpool": (3, 2, 4),
}
SGD = {"optimizer": "sgd", "lr_schedule": "constant", "precision": "float64", "validation": 0, "scale": "none"}


def standardised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def attention(packed, heads, causal):
    q, k, v = (part.reshape(*part.shape[:-1], heads, -1).swapaxes(-2, -3) for part in np.split(packed, 3, -1))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * (np.tri(q.shape[-2]) if causal else 1)
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(-2, -3).reshape(*packed.shape[:-1], -1)


def block(words, own, x, training=True, causal=False):
    def linear(name, x):
        return x @ own[f"{name}weight"].T + own.get(f"{name}bias", 0)

    def convolved(name, x, stride=1):
        weight = own[f"{name}weight"]
        pad = [(weight.shape[-1] // 2,) * 2] * 2
        patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), *pad, (0, 0)]), weight.shape[2:], (1, 2))
        return np.einsum("nyxcij,ocij->nyxo", patches[:, ::stride, ::stride], weight) + own.get(f"{name}bias", 0)

    def normed(kind, name, x):
        if kind == "batchnorm" and not training:
            x = (x - own[f"{name}mean"]) / np.sqrt(own[f"{name}variance"] + 1e-5)
        elif kind:
            x = standardised(x, -1 if kind == "norm" else tuple(range(x.ndim - 1)))
        return x * own[f"{name}gain"] + own.get(f"{name}bias", 0) if kind else x

    def f(a):
        a = normed(norm, "norm_", a)
        return a / (1 + np.exp(-a))

    (word, _, norm), *pools = words.split(",")[0].partition("+"), *words.split(",")[1:]
    numbers = list(map(int, re.findall(r"\d+", word)))
    stride = (*numbers, 1, 1, 1)[2]
    if word.startswith("transformer"):
        x = own["tokens"][x] if "tokens" in own else x.reshape(len(x), -1, x.shape[-1])
        x = (linear("entry_", x) if "entry_weight" in own else x) + own.get("positions", 0)
        x = x + linear(
            "mixing_", attention(linear("attention_", normed("norm", "attention_norm_", x)), numbers[1], causal)
        )
        x = x + linear("down_", f(linear("up_", normed("norm", "norm_", x))))
    elif word.startswith("resconv"):
        stream = convolved("entry_", x, stride) if "entry_weight" in own else x
        x = stream + convolved("down_", f(convolved("up_", x, stride)))
    elif word.startswith("res"):
        x = linear("entry_", x) if "entry_weight" in own else x
        x = x + linear("down_", f(linear("up_", standardised(x, -1))))
    elif word == "head":
        x = linear("", normed("norm", "norm_", x) if "norm_gain" in own else x)
    elif word.endswith("norm"):
        x = normed(word, "", x)
    else:
        x = f(convolved("", x) if word.startswith("conv") else linear("", x))
    for pool in pools:
        if pool == "avgpool":
            return x.reshape(len(x), -1, x.shape[-1]).mean(1)
        cells = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1)
        x = cells.mean((2, 4)) if pool == "avgpool2" else cells.max((2, 4))
    return x


def sums_of(model, weights, x, training=True):
    network = model.description.network
    for index, layer in enumerate(network.layers):
        own = {name: weights[f"layers.{index}.{name}"] for name in layer.parameters(layer.width)}
        if index == network.last and not network.is_language:
            x = np.moveaxis(x, -1, 1).reshape(len(x), -1)
        words = "head" if index == network.last else ",".join(map(str, layer.words()))
        x = block(words, own, x, training, network.is_language)
    return x


def cross_entropy(sums, labels):
    logs = sums - np.log(np.exp(sums).sum(-1, keepdims=True))
    return -np.take_along_axis(logs, labels[..., None], -1).mean()


def random_start(flags):
    """Branches start at zero, which would hide most gradients."""
    random = np.random.default_rng(1)
    shapes = {
        name: values.shape for name, values in tensors(train_here(**flags, steps=1)).items() if "feed" not in name
    }
    start = {name: random.normal(size=shape) / np.prod(shape[1:]) ** 0.5 for name, shape in shapes.items()}
    start |= {name: np.abs(values) for name, values in start.items() if name.endswith("variance")}
    save_file(start, "start.safetensors")
    return start


def check_gradients(model, start, loss):
    random = np.random.default_rng(2)
    for name, values in start.items():
        if not name.endswith(("mean", "variance")):
            change = 1e-6 * random.normal(size=values.shape)
            slope = (loss(start | {name: values + change}) - loss(start | {name: values - change})) / 2
            assert np.vdot(values - model.tensors[name], change) == pytest.approx(slope, rel=1e-4, abs=1e-13), name


def problem(layers, rows=ROWS):
    x, y = np.random.default_rng(0).normal(size=(rows, *NETWORKS[layers])), np.arange(rows) % CLASSES
    np.savez("data.npz", x_train=x, y_train=y)
    return x, y, {"data": "data.npz", "layers": layers, "activation": "silu"}


@pytest.mark.parametrize("layers", NETWORKS)
@pytest.mark.parametrize("more", [{"device": "numpy", "bias": False}, {"device": "opencl:cpu"}], ids=["numpy", "cpu"])
def test_gradients_predictions_and_onnx(layers, more):
    x, y, flags = problem(layers)
    flags |= SGD | more | {"rule": "backprop", "lr": 1}
    start = random_start(flags | {"device": "numpy"})
    model = dfa.load(train_here(**flags, steps=1, init="start.safetensors"), more["device"])
    check_gradients(model, start, lambda weights: cross_entropy(sums_of(model, weights, x), y))
    wanted = sums_of(model, model.tensors, x, training=False)
    np.testing.assert_allclose(model.outputs(x), wanted, atol=1e-9)
    model.save("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"input": x.astype(np.float32)})
    np.testing.assert_allclose(exported, model.predict_proba(x), atol=1e-4)


@pytest.mark.slow
def test_the_gpu_kernels_normalise_a_batch(blobs):
    flags = SGD | {"data": blobs, "layers": "batchnorm", "steps": 2}
    assert_close(tensors(train_here(**flags, kernels="gpu")), tensors(train_here(**flags, device="numpy")), 1e-10)


def test_running_statistics_follow_each_micro_batch():
    x = np.random.default_rng(0).normal(3, 2, size=(9, 4))
    np.savez("data.npz", x_train=np.tile(x[:1], (9, 1)), y_train=np.arange(9) % 2)
    flags = SGD | {"data": "data.npz", "layers": "batchnorm", "batch_size": 4, "epochs": 1, "micro_batches": 2}
    model = tensors(train_here(**flags))
    np.testing.assert_allclose(model["layers.0.mean"], x[0] * (1 - 0.9**2))  # the short third batch is left out
    np.testing.assert_allclose(model["layers.0.variance"], 0.9**2)
    with pytest.raises(dfa.DfaError, match="at least 2 samples"):
        train_here(**flags | {"micro_batches": 4})


@settings(max_examples=12)
@given(
    st.integers(1, 70), st.integers(1, 3), st.integers(1, 40), st.booleans(), st.sampled_from(["float32", "float64"])
)
def test_attention_kernels_match_the_expansion(positions, heads, size, causal, dtype):
    random = np.random.default_rng(positions)
    x, weights = (random.normal(size=(2, positions, times * heads * size)).astype(dtype) for times in (3, 1))

    def both(x):
        mixed = tensor.attention(x, heads, causal)
        return mixed, tensor.grad(lambda x: (tensor.attention(x, heads, causal) * weights).sum())(x)

    ours, expanded = (dict(enumerate(tensor.jit(both, device)(x))) for device in ("opencl:cpu", "numpy"))
    np.testing.assert_allclose(ours[0], attention(x.astype(float), heads, causal), atol=1e-5)
    for key in ours:
        np.testing.assert_allclose(ours[key], expanded[key], atol=1e-4 if dtype == "float32" else 1e-11)


def test_attention_in_parts_has_second_derivatives(monkeypatch):
    monkeypatch.setattr(attention_module, "QUERIES_AT_ONCE", 2)
    x, change = np.random.default_rng(0).normal(size=(2, 5, 12))
    np.testing.assert_allclose(tensor.jit(lambda x: tensor.attention(x, 2, True), "numpy")(x), attention(x, 2, True))
    gradient = tensor.grad(lambda x: (tensor.attention(x, 2, True) ** 2).sum())
    once = tensor.jit(gradient, "numpy")
    wanted = (once(x + 1e-6 * change) - once(x - 1e-6 * change)) / 2e-6
    forward = tensor.jit(lambda x: tensor.jvp(gradient, (x,), (change,))[1], "numpy")
    backward = tensor.jit(tensor.grad(lambda x: (gradient(x) * change).sum()), "opencl:cpu")
    for second in forward, backward:
        np.testing.assert_allclose(second(x), wanted, atol=1e-7)


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
def test_a_long_context_stores_no_whole_score_matrix(device, monkeypatch):
    sizes, allocate, positions = [], Device.allocate, 4096

    def counting(self, arena):
        sizes.append(sum(matrix.slot_size for matrix in arena.matrices if matrix.rows > 1))
        allocate(self, arena)

    monkeypatch.setattr(Device, "allocate", counting)
    gradient = tensor.jit(tensor.grad(lambda x: (tensor.attention(x, 1, True) ** 2).sum()), device)
    assert np.isfinite(gradient(np.ones((positions, 12), np.float32))).all()
    assert max(sizes) < positions**2


def test_a_longer_context_takes_no_more_operations(monkeypatch):
    counts, bind = [], CpuDevice.bind

    def counting(self, todo, batch):
        counts[-1] += len(todo)
        return bind(self, todo, batch)

    monkeypatch.setattr(CpuDevice, "bind", counting)
    Path("text.txt").write_text("abcde" * 900)
    for context in 64, 1024:
        counts.append(0)
        flags = {"data": "text.txt", "task": "language", "layers": "transformer16h1", "batch_size": 2, "validation": 0}
        train_here(**flags, context=context, steps=1, device="opencl:cpu")
    assert 0 < counts[1] <= counts[0]


@pytest.mark.slow
def test_blocks_have_the_same_bits_on_any_ranks_and_threads():
    configurations = []
    for number, layers in enumerate(NETWORKS):
        _, _, flags = problem(layers, rows=30)
        Path("data.npz").rename(f"{number}.npz")
        flags |= {"data": f"{number}.npz", "batch_size": 8, "epochs": 2, "micro_batches": 2}
        configurations += [
            flags | more for more in ({"delay": 1}, {"rule": "local", "clip": 0.5}, {"rule": "backprop"})
        ]
    for flags, folder in zip(configurations, train_many(3, configurations), strict=True):
        check = assert_identical if flags.get("rule") != "backprop" else lambda a, b: assert_close(a, b, 1e-3)
        check(tensors(folder), tensors(train_here(**flags, threads=2)))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("transformer10h3", "among 3 heads"),
        ("transformer8h2", "needs a sequence"),
        ("embed8", "language model"),
        ("resconv4x3", "needs an image"),
        ("8,avgpool2", "must follow a convolution"),
        ("avgpool", "must follow"),
    ],
)
def test_a_block_that_does_not_fit_is_refused(blobs, layers, message):
    with pytest.raises(dfa.DfaError, match=message):
        dfa.fit(blobs, layers=layers)
