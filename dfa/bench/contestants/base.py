"""What a library must do to enter the benchmark."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from dfa.basics.arrays import Array
from dfa.bench.workloads import Workload
from dfa.formulas.rates import SCHEDULES
from dfa.network import Slice
from dfa.network.initial import Draws
from dfa.training.aligned import aligned_feedback


@dataclass(frozen=True)
class Task:
    """Every library gets the same samples, first weights, B and learning rates."""

    workload: Workload
    rule: str
    images: Array
    """Bytes or a standardised table, a row a sample. There is a whole number of batches."""
    labels: Array
    epochs: int
    rate: float

    @property
    def steps(self) -> int:
        return len(self.labels) // self.workload.batch

    def rates(self, epoch: int) -> Array:
        steps = epoch * self.steps + np.arange(self.steps)
        return (self.rate * SCHEDULES["linear"](steps, self.epochs * self.steps)).astype(np.float32)

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.images[:5000].mean(axis=0, dtype=np.float32) / 255)

    def scaled(self, images: Array) -> Array:
        if images.dtype != np.uint8:
            return images
        inputs: Array = np.multiply(images, np.float32(1 / 255), dtype=np.float32)
        inputs -= self.mean
        return inputs

    def order(self, epoch: int) -> Array:
        return np.random.default_rng(epoch).permutation(len(self.labels)).astype(np.int32)

    @property
    def draws(self) -> Draws:
        return Draws(self.workload.network)

    def weights(self) -> list[Array]:
        """As PyTorch has them, but a dense layer reads an image with its channels last."""
        layers = self.workload.network.layers
        weights = [self.draws("weight", Slice(index, 0, layer.width)) for index, layer in enumerate(layers)]
        for index, (below, layer) in enumerate(pairwise(layers), 1):
            if below.input_frame and not layer.input_frame:
                weights[index] = (
                    weights[index].reshape(layer.width, below.width, -1).swapaxes(1, 2).reshape(layer.width, -1)
                )
        return weights

    def feedback(self) -> list[Array]:
        """[features, outputs] for each hidden layer, with channels last."""
        matrices = aligned_feedback(self.workload.network, self.draws, 1.0) if self.rule == "dfa" else []
        return [np.moveaxis(matrix, 0, -2).reshape(-1, matrix.shape[-1]).astype(np.float32) for matrix in matrices][
            ::-1
        ]


class Contestant(ABC):
    @abstractmethod
    def __init__(self, task: Task, variant: str) -> None:
        """`variant` is one of the library's settings. The benchmark tries them all and keeps the best."""

    @abstractmethod
    def epoch(self, epoch: int) -> Callable[[], object]:
        """Prepares an epoch, and returns what trains it to the end. Only that is timed as steps."""

    @abstractmethod
    def predictor(self, images: Array) -> Callable[[], Array]:
        """Likewise for prediction, which gives the output layer's values as a NumPy array."""
