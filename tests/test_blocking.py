"""The CPU cuts matmuls into blocks, reorders them and skips zeros. None of that may change a result."""

import numpy as np
import pytest
from blocking import SMALL_CACHES, save_samples, use_profile
from helpers import assert_close, assert_identical, tensors, train_here, train_many
from hypothesis import given, settings
from hypothesis import strategies as st

from dfa.data.preparation import load
from dfa.training.precedent import starting_settings


@settings(max_examples=80)
@given(
    inputs=st.integers(1, 260),
    filled=st.sampled_from([0.1, 0.3, 1]),
    layers=st.lists(st.sampled_from([1, 20, 33, 64, 100, 170]), min_size=1, max_size=3),
    batch=st.integers(1, 170),
    rule=st.sampled_from(["dfa", "dkp", "backprop"]),
    micro_batches=st.integers(1, 3),
    delay=st.integers(0, 1),
    small_caches=st.booleans(),
    vectors=st.sampled_from(["32", "64"]),
)
@pytest.mark.slow
def test_any_blocking_matches_numpy(inputs, filled, layers, batch, rule, micro_batches, delay, small_caches, vectors):
    flags = save_samples(2 * batch + 9, inputs, filled) | {"layers": layers, "batch_size": batch, "rule": rule}
    flags |= {"optimizer": "momentum", "precision": "float64", "micro_batches": min(micro_batches, batch)}
    flags |= {"delay": delay * (rule == "dfa")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DFA_VECTOR_BYTES", vectors)
        if small_caches:
            use_profile(patch, **SMALL_CACHES)
        one, two = (tensors(train_here(**flags, threads=threads)) for threads in (1, 2))
    assert_identical(one, two)
    assert_close(one, tensors(train_here(**flags, device="numpy")), 1e-9)


def test_a_tall_batch_on_wide_layers():
    flags = save_samples(2600, 600, 1) | {"layers": [1400], "batch_size": 1300, "optimizer": "sgd"}
    expected = tensors(train_here(**flags, device="numpy"))
    for threads in 1, 2:
        assert_close(tensors(train_here(**flags, threads=threads)), expected, 1e-3)


def test_blank_pixels_into_weights_too_large_for_the_cache():
    flags = save_samples(100, 1100, 0.1) | {"layers": [300], "precision": "float64"}
    assert_close(tensors(train_here(**flags, threads=2)), tensors(train_here(**flags, device="numpy")), 1e-9)


@pytest.mark.parametrize("vectors", ["32", "64"])
@pytest.mark.slow
def test_skipping_zeros_keeps_every_bit(monkeypatch, vectors):
    monkeypatch.setenv("DFA_VECTOR_BYTES", vectors)
    flags = save_samples(300, 200, 0.15) | {"layers": [150, 70], "batch_size": 70}
    skipping = tensors(train_here(**flags))
    for folder in train_many(7, [flags, flags | {"micro_batches": 3}]):
        assert_identical(tensors(folder), skipping)
    use_profile(monkeypatch, fewest_sparse_terms=10**9)
    assert_identical(tensors(train_here(**flags)), skipping)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"rule": "dkp", "dropout": 0.2},
        {"diagnostics": True, "validation": 0.2},
        {"flip": True, "crop": 1},
        {"layers": [12, 16, 16], "batch_size": 520},  # too tall to gather at once
    ],
)
def test_handing_the_batch_on_in_parts_keeps_every_bit(extra):
    flags = save_samples(1100, (8, 8), 0.35) | {"layers": [64, 40], "batch_size": 33} | extra
    assert_identical(*(tensors(train_here(**flags, threads=threads)) for threads in (1, 2)))


def test_only_inputs_that_are_often_zero_get_their_offsets_late():
    def late_offsets(x):
        np.savez("data.npz", x_train=x, y_train=np.arange(len(x)) % 2)
        return load(starting_settings({"data": "data.npz"})).zeros().late_offsets

    x = np.random.default_rng(0).integers(1, 256, (200, 10), np.uint8)
    assert late_offsets(x) is None
    x[20:, 1:] = 0
    assert (late_offsets(x) != 0).tolist() == [False] + [True] * 9
