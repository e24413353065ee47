"""The shape of a network, and the slices that ranks own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple


@dataclass(frozen=True)
class Layer:
    inputs: int
    width: int
    activation: str | None
    """None for the output layer."""


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]

    @staticmethod
    def dense(inputs: int, hidden: Sequence[int], outputs: int, activations: Sequence[str]) -> Network:
        """`activations` has one name for all hidden layers, or one for each."""
        sizes = [inputs, *hidden, outputs]
        names = [*activations] * len(hidden) if len(activations) == 1 else activations
        return Network(tuple(map(Layer, sizes, sizes[1:], [*names, None])))

    @property
    def inputs(self) -> int:
        return self.layers[0].inputs

    @property
    def outputs(self) -> int:
        return self.layers[-1].width

    @property
    def last(self) -> int:
        return len(self.layers) - 1

    @property
    def parameters(self) -> int:
        return sum((layer.inputs + 1) * layer.width for layer in self.layers)

    def step_work(self, batch: int, trains: bool) -> float:
        """Multiply-adds in an average stage of a step, with moving a weight counted as four."""
        return self.parameters * (batch + 4) * (2 if trains else 1) / (len(self.layers) + 2)

    def tensor_shape(self, name: str, index: int) -> tuple[int, ...] | None:
        """As a model file has it, or None if the layer has no such tensor."""
        layer = self.layers[index]
        if name == "feedback":
            return (layer.width, self.outputs) if index < self.last else None
        return (layer.width, layer.inputs) if name == "weight" else (layer.width,)

    def __str__(self) -> str:
        """Such as 784-7×240-10."""
        runs = [(width, len(list(same))) for width, same in groupby(layer.width for layer in self.layers[:-1])]
        hidden = [f"{count}×{width}" if count > 3 else "-".join([str(width)] * count) for width, count in runs]
        return "-".join([str(self.inputs), *hidden, str(self.outputs)])


class Slice(NamedTuple):
    """Neurons start to stop - 1 of one layer."""

    layer: int
    start: int
    stop: int

    @property
    def neurons(self) -> range:
        return range(self.start, self.stop)

    @property
    def width(self) -> int:
        return self.stop - self.start
