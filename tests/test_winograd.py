"""3×3 convolutions of many channels, which a CPU does by Winograd's method."""

import numpy as np
import pytest
from helpers import assert_close, assert_identical, tensors, train_here, train_many
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dfa.devices.opencl import cpu_winograd

FLAGS = {"data": "images.npz", "validation": 0, "epochs": 1, "batch_size": 3, "optimizer": "sgd", "activation": "tanh"}


def save_images(height, width, channels):
    images = np.random.default_rng(0).normal(size=(7, height, width, channels)).astype(np.float32)
    np.savez("images.npz", x_train=images, y_train=np.arange(7) % 3)


@settings(max_examples=6)
@given(st.integers(2, 6), st.integers(2, 6), st.integers(32, 50), st.integers(32, 70), st.integers(0, 2))
@example(3, 4, 600, 130, 1)  # the transformed weights do not fit their room at once
@example(9, 9, 32, 32, 1)  # nor do an image's squares
def test_it_trains_as_numpy_does(down, across, channels, filters, padding):
    save_images(2 * (down + 1 - padding), 2 * (across + 1 - padding), channels)
    flags = FLAGS | {"layers": f"conv{filters}x3p{padding},conv33x3,conv5x3,pool2", "rule": "backprop"}
    made, records = [], cpu_winograd.Winograd.encode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_winograd.Winograd, "encode", lambda *given: made.append(1) or records(*given))
        ours = tensors(train_here(**flags, device="opencl:cpu"))
    assert made
    assert_close(ours, tensors(train_here(**flags, device="numpy")), 2e-4)


def test_its_bits_do_not_depend_on_slices_or_micro_batches():
    save_images(8, 6, 3)
    flags = FLAGS | {"layers": "conv70x3,conv50x3,conv3x3,pool2"}
    runs = [flags | {"placement": "balanced"}, flags | {"micro_batches": 2}]
    for folder in train_many(6, runs):
        assert_identical(tensors(folder), tensors(train_here(**flags)))
