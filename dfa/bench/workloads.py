"""The work that every library is timed on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.sources import read_arrays
from dfa.data.targets import class_labels
from dfa.network import Network
from dfa.network.layers import build_network

RULES = ("dfa", "backprop")


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...]
    """The inputs, the dense hidden layers and the outputs."""
    batch: int
    optimizer: str
    data: str = "random"
    convolutions: tuple[str, ...] = ()
    """Layers ahead of the dense ones, on 32×32 colour images."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (32, 32, 3) if self.convolutions else self.sizes[:1]

    @property
    def layers(self) -> tuple[int | str, ...]:
        return *self.convolutions, *self.sizes[1:-1]

    @property
    def network(self) -> Network:
        return build_network(self.shape, self.layers, self.sizes[-1], ["relu"])

    @property
    def rate(self) -> float:
        return 0.02 if self.optimizer == "sgd" and self.data != "random" else 1e-3

    def flop(self, rule: str) -> int:
        """In the matmuls of one step."""
        products = [layer.work for layer in self.network.layers]
        return 2 * self.batch * (2 * sum(products) + (sum(products[1:]) if rule == "backprop" else self._feedback))

    def moved_bytes(self) -> int:
        """The least that a step reads and writes: each weight and its state once each way, and B once."""
        return 4 * (2 * self.network.parameters * (3 if self.optimizer == "adam" else 1) + self._feedback)

    @property
    def _feedback(self) -> int:
        return sum(layer.width * layer.pixels for layer in self.network.layers[:-1]) * self.sizes[-1]

    def __str__(self) -> str:
        return f"{self.network}, {self.batch}, {self.optimizer}"


CONVOLUTIONAL = Workload(
    (3072, 64, 10), 64, "adam", "cifar10", ("conv32x5", "pool2", "conv32x5", "pool2", "conv64x5", "pool2")
)
STANDARD = (
    Workload((196, 100, 50, 30, 10), 32, "sgd", "mnist14"),
    Workload((784, 128, 64, 10), 32, "adam", "mnist"),
    Workload((784, 100, 100, 100, 10), 16, "sgd", "mnist"),
    Workload((784, 800, 800, 10), 64, "adam", "mnist"),
    Workload((784, *[240] * 7, 10), 64, "adam", "mnist"),
    Workload((3072, 1500, 1000, 10), 128, "sgd", "cifar10"),
)

DENSE = (
    Workload((784, 256, 128, 10), 64, "adam", "fashion-mnist"),
    Workload((784, 300, 100, 10), 50, "sgd", "fashion-mnist"),
    Workload((784, 500, 500, 10), 128, "adam", "fashion-mnist"),
    Workload((784, 1200, 10), 256, "sgd", "fashion-mnist"),
    Workload((13, 100, 50, 30, 2), 32, "adam", "table"),
    Workload((54, 256, 128, 7), 256, "adam", "table"),
    Workload((28, 300, 300, 300, 2), 128, "adam", "table"),
    Workload((561, 200, 6), 200, "adam", "table"),
)
"""Half of Fashion-MNIST's pixels are not zero, and all of a table's numbers."""
UNSEEN_SEED = 1
"""The kernels and the planner are tuned on the shapes that seed 0 draws, and judged on these."""


def drawn(count: int = 12, seed: int = 0) -> list[Workload]:
    """Shapes that nobody chose: 1 to 4 hidden layers, with sizes uniform on a log scale."""
    random = np.random.default_rng(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    return [
        Workload(
            (*(between(7, 3000) for _ in range(random.integers(2, 6))), between(2, 1000)),
            between(1, 1024),
            str(random.choice(["sgd", "adam"])),
        )
        for _ in range(count)
    ]


def samples_for(workload: Workload, sources: Mapping[str, str]) -> tuple[Array, Array]:
    """Images and labels. `sources` may say where a data set is."""
    if workload.data in ("random", "table"):
        return _random(workload)
    return real_data(sources.get(workload.data.replace("-", "_"), workload.data))


@cache
def real_data(source: str) -> tuple[Array, Array]:
    """A data set's training images and labels, shuffled."""
    train = read_arrays(source)[0]
    order = np.random.default_rng(0).permutation(len(train))
    labels = np.unique(class_labels(train), return_inverse=True)[1]
    return train.inputs.reshape(len(train), -1)[order], labels[order]


def _random(workload: Workload) -> tuple[Array, Array]:
    random, rows = np.random.default_rng(0), min(4000 * workload.batch, 50_000_000 // workload.sizes[0], 100_000)
    if workload.data == "table":  # standardised already, with classes that a network can learn
        inputs = random.standard_normal((rows, workload.sizes[0]), np.float32)
        return inputs, (inputs @ random.standard_normal((workload.sizes[0], workload.sizes[-1]))).argmax(axis=1)
    return random.integers(0, 256, (rows, workload.sizes[0]), np.uint8), random.integers(0, workload.sizes[-1], rows)
