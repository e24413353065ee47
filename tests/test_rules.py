"""Local losses, tracking feedback, a rule for each layer, clipping, and a length in steps."""

import numpy as np
import pytest
import reference
from helpers import assert_close, assert_identical, summary, tensors, train_here, train_many

import dfa


@pytest.fixture
def flags(blobs):
    sgd = {"optimizer": "sgd", "lr": 1, "lr_schedule": "constant", "precision": "float64", "batch_size": "full"}
    return sgd | {"data": blobs, "layers": "17,9,8", "activation": "tanh", "validation": 0, "scale": "none"}


def forward(model, blobs):
    data = np.load(blobs)
    hs = [data["x_train"].astype(float)]
    for i in range(4):
        a = hs[-1] @ model[f"layers.{i}.weight"].T + model[f"layers.{i}.bias"]
        hs.append(np.tanh(a) if i < 3 else a)
    return hs, lambda sums: (reference.softmax(sums) - np.eye(5)[data["y_train"]]) / len(sums)


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
@pytest.mark.parametrize("clip", [None, 0.2])
@pytest.mark.parametrize("rule", ["local", "backprop,local,dfa", "frozen,backprop,drtp", "fa,dfa,backprop"])
def test_a_step_follows_each_layers_rule(flags, blobs, rule, clip, device):
    flags |= {"rule": rule, "steps": 1, "device": device, "clip": clip}
    start = tensors(train_here(**flags | {"lr": 0}))
    (hs, error_of), rules, wanted = forward(start, blobs), (rule.split(",") * 3)[:3], dict(start)
    delta = error = error_of(hs[-1])
    for i in reversed(range(4)):
        gradients, own = {}, rules[i] if i < 3 else None
        if own == "local":
            local = error_of(hs[i + 1] @ start[f"layers.{i}._readout"].T)
            delta, gradients["_readout"] = local @ start[f"layers.{i}._readout"], local.T @ hs[i + 1]
        elif own in ("dfa", "drtp"):
            signal = error if own == "dfa" else -np.eye(5)[np.load(blobs)["y_train"]] / len(error)
            delta = signal @ start[f"layers.{i}.feedback"].T
        elif own in ("fa", "backprop"):
            delta = delta @ start[f"layers.{i + 1}.{'backward' if own == 'fa' else 'weight'}"]
        if own != "frozen":
            delta = delta * (1 - hs[i + 1] ** 2) if own else delta
            gradients |= {"weight": delta.T @ hs[i], "bias": delta.sum(0)}
            norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
            for name, gradient in gradients.items():
                wanted[f"layers.{i}.{name}"] = start[f"layers.{i}.{name}"] - gradient * min(1, (clip or np.inf) / norm)
    assert_close(tensors(train_here(**flags)), wanted, 1e-10)


def test_tracking_takes_the_jacobian_every_50_steps(flags):
    flags |= {"activation": "identity", "lr": 0.01, "feedback": "tracking", "batch_size": 16}
    before, refreshed, later = (tensors(train_here(**flags, steps=steps)) for steps in (50, 51, 100))
    product = np.eye(5)
    for i in reversed(range(3)):
        product = product @ before[f"layers.{i + 1}.weight"]
        np.testing.assert_allclose(refreshed[f"layers.{i}.feedback"], product.T, atol=1e-12)
        assert np.array_equal(refreshed[f"layers.{i}.feedback"], later[f"layers.{i}.feedback"])
    before, refreshed = (tensors(train_here(**flags, rule="fa", steps=steps)) for steps in (50, 51))
    assert np.array_equal(refreshed["layers.2.backward"], before["layers.2.weight"])


def test_tracking_averages_the_slopes(flags, blobs):
    model = tensors(train_here(**flags | {"lr": 0, "feedback": "tracking", "steps": 1, "weight_scale": 2}))
    slopes = (1 - forward(model, blobs)[0][3] ** 2).mean(0)
    wanted = (model["layers.3.weight"] * slopes) @ model["layers.2.weight"]
    assert_close(model, {"layers.1.feedback": wanted.T}, 0.3)


def test_ranks_and_resuming(blobs):
    flags = {"data": blobs, "layers": "40,33,20", "epochs": 6, "batch_size": 8}
    exact = [{"rule": "local"}, {"rule": "local,frozen,dfa", "delay": 2}, {"clip": 0.3}]
    exact += [{"feedback": "tracking", "layers": "3xres20"}]
    close = [{"feedback": "tracking", "delay": 1}, {"rule": "backprop,dfa,fa"}]
    variants = [flags | more | {"precision": "float64"} for more in exact + close]
    alone = [tensors(train_here(**each)) for each in variants]
    for transport in "auto", "messages":
        folders = train_many(6, [each | {"transport": transport, "micro_batches": 2} for each in variants])
        for number, (folder, wanted) in enumerate(zip(folders, alone, strict=True)):
            assert_close(tensors(folder), wanted, 0 if number < len(exact) - 1 else 1e-8)
    for number, (each, wanted) in enumerate(zip(variants, alone, strict=True)):
        dfa.fit(**each, out=f"run{number}", callback=lambda epoch: True)
        assert_identical(dfa.fit(resume=f"run{number}").tensors, wanted)


def test_local_losses_read_a_mapped_file(blobs):
    data = np.load(blobs)
    np.save("x.npy", data["x_train"]), np.save("y.npy", data["y_train"])
    flags = {"rule": "local", "epochs": 2, "layers": "20,20"}
    (folder,) = train_many(3, [flags | {"data": "x.npy"}])
    assert_identical(tensors(folder), dfa.fit(data["x_train"], data["y_train"], **flags).tensors)


def test_a_residual_stream_gets_the_error_from_before_the_head():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 8))
    y = np.abs(x) @ random.normal(size=(8, 40))
    model = dfa.fit(x, y, layers="3xres48", epochs=60)
    assert np.array_equal(model.tensors["layers.0.feedback"], np.eye(48)) and model.score(x, y) > 0.95
    assert dfa.fit(x, y, layers="res48,2xres48", rule="frozen", epochs=60).score(x, y) < 0.1


def test_steps_set_the_length(blobs):
    flags = {"data": blobs, "batch_size": 20, "validation": 0}
    assert_identical(tensors(train_here(**flags, steps=33)), tensors(train_here(**flags, epochs=3)))
    folder = train_here(**flags, steps=14)
    assert (summary(folder)["steps"], summary(folder)["epochs"]) == (14, 2)
    assert dfa.fit(resume=folder, steps=30).summary["steps"] == 30
    assert dfa.fit(resume=folder, epochs=5).summary["steps"] == 41
    with pytest.raises(dfa.DfaError, match="already trained more than 7 steps"):
        dfa.fit(resume=folder, steps=7)
    assert dfa.fit(preset="mnist14-100-50-30", steps=3).summary["steps"] == 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"rule": "dfa,dfa"}, "2 names for 3"),
        ({"rule": "backprop,frozen,dfa"}, "passes nothing back"),
        ({"rule": "dfa,dfx,dfa"}, "must be one of"),
        ({"rule": "backprop,dfa,dfa", "delay": 1}, "--delay"),
        ({"rule": "local", "feedback": "tracking"}, "no effect"),
        ({"context": 8}, "no effect"),
    ],
)
def test_refusals(blobs, more, message):
    with pytest.raises(dfa.DfaError, match=message):
        dfa.fit(blobs, **more)
