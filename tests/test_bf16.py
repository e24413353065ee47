"""--precision bf16 rounds the operands of training's large matmuls, and nothing else."""

import numpy as np
import pytest
from blocking import SMALL_CACHES, save_samples, use_profile
from helpers import assert_close, assert_identical, succeed, summary, tensors, train_here, train_many
from hypothesis import given, settings
from hypothesis import strategies as st

import dfa
from dfa.devices.numpy_device import to_bf16

BF16 = {"precision": "bf16", "optimizer": "momentum", "activation": "tanh"}


def distance(one, other):
    return sum(np.square(one[name] - other[name], dtype=float).sum() for name in one) ** 0.5


def test_rounding_keeps_eight_bits_with_ties_to_even():
    exact = np.array([0, 1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8 + 2**-20), 2 - 2**-9, 3e-20], np.float32)
    bits = to_bf16(exact).view(np.uint32)
    assert (bits & 0xFFFF).tolist() == [0] * 6
    assert to_bf16(exact)[:5].tolist() == [0, 1, 1 + 2**-6, -(1 + 2**-7), 2]


@settings(max_examples=25)
@given(
    inputs=st.integers(128, 300),
    layers=st.lists(st.sampled_from([20, 128, 131, 200]), min_size=1, max_size=3).map(lambda rest: [129, *rest]),
    batch=st.integers(32, 300),
    rule=st.sampled_from(["dfa", "dkp", "backprop"]),
    micro_batches=st.integers(1, 3),
    small_caches=st.booleans(),
)
@pytest.mark.slow
def test_any_blocking_rounds_as_numpy_does(inputs, layers, batch, rule, micro_batches, small_caches):
    flags = save_samples(2 * batch, inputs, 1) | BF16 | {"layers": layers, "batch_size": batch, "rule": rule}
    flags |= {"micro_batches": micro_batches, "epochs": 1}
    with pytest.MonkeyPatch.context() as patch:
        if small_caches:
            use_profile(patch, **SMALL_CACHES)
        one, two = (tensors(train_here(**flags, threads=threads)) for threads in (1, 2))
    assert_identical(one, two)
    rounded, exact = (
        tensors(train_here(**flags | {"precision": name}, device="numpy")) for name in ("bf16", "float32")
    )
    assert distance(one, rounded) < 0.25 * distance(exact, rounded)
    assert_close(one, exact, 0.05)


@pytest.mark.slow
def test_ranks_micro_batches_and_emulation_keep_every_bit(monkeypatch):
    flags = save_samples(210, 131, 1) | BF16 | {"layers": [131, 133], "batch_size": 69}
    expected = tensors(train_here(**flags))
    # So many ranks cut the layers at odd neurons.
    for folder in train_many(23, [flags, flags | {"micro_batches": 3}]):
        assert_identical(tensors(folder), expected)
    monkeypatch.setenv("DFA_VECTOR_BYTES", "32")
    assert_identical(tensors(train_here(**flags)), expected)


def test_small_layers_and_convolutions_stay_exact():
    flags = save_samples(100, (8, 8), 1) | BF16 | {"layers": ["conv16x3", 130, 20], "batch_size": 32}
    assert_identical(tensors(train_here(**flags)), tensors(train_here(**flags | {"precision": "float32"})))


@pytest.mark.parametrize("extra", [{}, {"scale": "none", "lr": 1e-4}, {"device": "numpy"}])
def test_a_first_layer_with_many_zeros_stays_exact(extra):
    flags = save_samples(100, 200, 0.15) | BF16 | {"layers": [150], "batch_size": 40} | extra
    assert_identical(tensors(train_here(**flags)), tensors(train_here(**flags | {"precision": "float32"})))


def test_the_model_is_float32_and_scores_as_the_run_said():
    flags = save_samples(200, 140, 0.2) | BF16 | {"layers": [130, 130], "batch_size": 40, "test_data": "data.npz"}
    folder = train_here(**flags)
    assert {values.dtype for values in tensors(folder).values()} == {np.dtype(np.float32)}
    data = np.load("data.npz")
    chances = dfa.load(folder).predict_proba(data["x_train"])[np.arange(200), data["y_train"]]
    assert -np.log(chances).mean() == pytest.approx(summary(folder)["test_loss"], rel=1e-5)


def test_a_run_says_what_bf16_can_do(blobs):
    words = "dfa.train", "--data", blobs, "--precision", "bf16", "--device", "numpy", "--epochs", 1, "--batch-size", 32
    assert "in no layer" in succeed(*words)
    assert "in 1 of 3 layers. This device has no bf16 instructions" in succeed(*words, "--layers", "2x128")
