"""Derives the bundled mnist14 set from a folder of MNIST's IDX files.

Usage: python scripts/make_mnist14.py MNIST_FOLDER
"""

import sys

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.sources import BUNDLED, read_arrays


def pooled(images: Array) -> Array:
    """The mean of each 2×2 square, rounded."""
    return np.asarray((images.reshape(-1, 14, 2, 14, 2).sum(axis=(2, 4)) + 2) // 4, np.uint8)


train, test = read_arrays(sys.argv[1])
assert test and train.targets is not None and test.targets is not None
np.savez_compressed(
    BUNDLED,
    x_train=pooled(train.inputs[:10_000]),
    y_train=train.targets[:10_000],
    x_test=pooled(test.inputs),
    y_test=test.targets,
)
