"""Every device and rule against the float64 reference, and backprop against finite differences."""

import numpy as np
import pytest
import reference
from helpers import assert_close, assert_identical, tensors, train_here
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from dfa.basics.seeds import SHUFFLE, generator

DEVICES = {
    "numpy": {"device": "numpy"},
    "cpu": {"threads": 1},
    "cpu-threads": {"threads": 2},
    "gpu-kernels": {"kernels": "gpu"},
}
EVERY_DEVICE = ["numpy", "cpu", "cpu-threads", pytest.param("gpu-kernels", marks=pytest.mark.slow)]


def compare(sizes, activations, batch, rows, rule, optimizer, tolerance=2e-4, **flags):
    random, model = np.random.default_rng(0), reference.random_model(sizes)
    x, labels = random.normal(size=(rows, sizes[0])).astype(np.float32), np.arange(rows) % sizes[-1]
    np.savez("data.npz", x_train=x, y_train=labels)
    save_file(model, "init.safetensors")
    rate = {"sgd": 0.05, "adam": 0.002}[optimizer]
    folder = train_here(
        data="data.npz", init="init.safetensors", layers=sizes[1:-1], activation=activations or None, batch_size=batch,
        rule=rule, optimizer=optimizer, lr=rate, lr_schedule="constant", epochs=2, validation=0, scale="none", **flags,
    )  # fmt: skip
    orders = [generator(SHUFFLE, 0, epoch).permutation(rows) for epoch in (1, 2)]
    epochs = [
        [(x[o[i : i + batch]].astype(float), labels[o[i : i + batch]]) for i in range(0, rows, batch)] for o in orders
    ]
    expected = reference.train(
        model, activations, epochs, rule, getattr(reference, optimizer), rate, flags.get("delay", 0)
    )
    assert_close(tensors(folder), expected, tolerance)
    assert np.abs(expected["layers.0.weight"] - model["layers.0.weight"]).max() > 20 * tolerance * rate
    return tensors(folder)


@pytest.mark.parametrize("device", EVERY_DEVICE)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("rule", ["dfa", "backprop"])
def test_odd_shapes_and_a_short_last_batch(device, rule, optimizer):
    compare([37, 83, 7, 33, 5], ["relu", "tanh", "sigmoid"], 13, 45, rule, optimizer, **DEVICES[device])


@pytest.mark.parametrize("device", ["numpy", "cpu", "gpu-kernels"])
def test_float64(device):
    compare([37, 83, 7, 5], ["tanh", "relu"], 13, 45, "dfa", "adam", 1e-10, precision="float64", **DEVICES[device])


@pytest.mark.parametrize("device", EVERY_DEVICE)
@pytest.mark.parametrize("flags", [{"delay": 1}, {"delay": 4}, {"micro_batches": 3}, {"micro_batches": 2, "delay": 2}])
def test_schedules(device, flags):
    compare([21, 18, 40, 9, 4], ["tanh"] * 3, 7, 66, "dfa", "adam", **flags, **DEVICES[device])


@pytest.mark.parametrize("rule", ["dfa", "backprop"])
@pytest.mark.parametrize(
    ("sizes", "batch", "rows"),
    [
        ([1100, 530, 70, 3], 70, 150),  # blocks of weights, packed inputs, fused groups
        ([700, 600, 130, 3], 9, 20),  # each thread gathers its own copy
        ([300, 40, 600, 150], 1300, 2000),  # threads share rows, and the gradient is summed in parts
    ],
)
def test_large_shapes_on_any_thread_count(rule, sizes, batch, rows):
    one, two = (compare(sizes, ["tanh", "sigmoid"], batch, rows, rule, "sgd", threads=threads) for threads in (1, 2))
    assert_identical(one, two)


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    outputs=st.integers(2, 35),
    batch=st.integers(1, 70),
    rule=st.sampled_from(["dfa", "backprop"]),
    micro_batches=st.integers(1, 3),
)
def test_any_shape(sizes, outputs, batch, rule, micro_batches):
    activations = ["tanh"] * (len(sizes) - 1)
    compare([*sizes, outputs], activations, batch, 75, rule, "sgd", 1e-3, threads=2, micro_batches=micro_batches)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_backprop_matches_finite_differences(device):
    sizes, activations = [4, 5, 3, 3], ["tanh", "sigmoid"]
    model, x = reference.random_model(sizes), np.random.default_rng(0).normal(size=(9, 4))
    labels = np.arange(9) % 3
    np.savez("data.npz", x_train=x, y_train=labels)
    save_file(model, "init.safetensors")
    folder = train_here(
        data="data.npz",
        init="init.safetensors",
        layers=sizes[1:-1],
        activation=activations,
        batch_size="full",
        rule="backprop",
        optimizer="sgd",
        lr=1,
        lr_schedule="constant",
        epochs=1,
        validation=0,
        scale="none",
        precision="float64",
        **DEVICES[device],
    )
    for name, stepped in tensors(folder).items():
        for index in np.ndindex(stepped.shape):
            nudge = np.zeros(stepped.shape)
            nudge[index] = 1e-6
            up, down = (
                reference.loss(model | {name: model[name] + n}, activations, x, labels) for n in (nudge, -nudge)
            )
            assert model[name][index] - stepped[index] == pytest.approx((up - down) / 2e-6, abs=1e-8)
