"""The shape of a network, and the slices that ranks own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

Pair = tuple[int, int]
"""Down, then across."""


@dataclass(frozen=True)
class Window:
    """How a convolution slides over its input, and the max pooling that follows it."""

    image: Pair
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    pool: Pair = (1, 1)

    @property
    def padded(self) -> Pair:
        return self.image[0] + 2 * self.padding[0], self.image[1] + 2 * self.padding[1]

    @property
    def grid(self) -> Pair:
        """The output's size before pooling."""
        down, across = (
            (size - k) // step + 1 for size, k, step in zip(self.padded, self.kernel, self.stride, strict=True)
        )
        return down, across

    @property
    def pooled(self) -> Pair:
        return self.grid[0] // self.pool[0], self.grid[1] // self.pool[1]


@dataclass(frozen=True)
class Layer:
    inputs: int
    """How many each neuron has. For a convolution, in the order channel, down, across."""
    width: int
    """Neurons, or channels."""
    activation: str | None
    """None for the output layer."""
    window: Window | None = None

    @property
    def positions(self) -> int:
        """Where the weights are applied, in one sample."""
        return math.prod(self.window.grid) if self.window else 1

    @property
    def kept(self) -> int:
        """Positions left after pooling."""
        return math.prod(self.window.pooled) if self.window else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample's output, channels last."""
        return (*self.window.pooled, self.width) if self.window else (self.width,)

    def __str__(self) -> str:
        if not self.window:
            return str(self.width)
        pool = f"-pool{self.window.pool[1]}" if self.kept < self.positions else ""
        return f"conv{self.width}x{self.window.kernel[1]}{pool}"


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
        window, fan_in = self.layers[0].window, self.layers[0].inputs
        return fan_in // math.prod(window.kernel) * math.prod(window.image) if window else fan_in

    @property
    def outputs(self) -> int:
        return self.layers[-1].width

    @property
    def last(self) -> int:
        return len(self.layers) - 1

    @property
    def parameters(self) -> int:
        return sum((layer.inputs + 1) * layer.width for layer in self.layers)

    def reading(self, index: int) -> Window | None:
        """How a layer reads its input, if that is an image. A dense layer's one window covers all of it."""
        below = self.layers[index - 1].window if index else None
        return self.layers[index].window or (below and Window(below.pooled, below.pooled))

    def pixels(self, index: int) -> int:
        """Rows that a sample takes in a layer's stored input, with the border that padding adds."""
        window = self.reading(index) if index <= self.last else None
        return math.prod(window.padded) if window else 1

    @property
    def sample_work(self) -> int:
        """Multiply-adds in one sample's forward pass."""
        return sum(layer.inputs * layer.width * layer.positions for layer in self.layers)

    def step_work(self, batch: int, trains: bool) -> float:
        """Multiply-adds in an average stage of a step, with moving a weight counted as four."""
        work = batch * self.sample_work + 4 * sum(layer.inputs * layer.width for layer in self.layers)
        return work * (2 if trains else 1) / (len(self.layers) + 2)

    def tensor_shape(self, name: str, index: int) -> tuple[int, ...] | None:
        """As a file has it, or None if the layer has no such tensor. An optimizer's state is named like `weight.0`."""
        layer, kind = self.layers[index], name.partition(".")[0]
        if kind == "bias":
            return (layer.width,)
        if kind == "feedback":
            return (layer.width, *layer.shape[:-1], self.outputs) if index < self.last else None
        if kind == "backward" and not index:
            return None
        kernel = layer.window.kernel if layer.window else ()
        return layer.width, layer.inputs // math.prod(kernel), *kernel

    def __str__(self) -> str:
        """Such as 784-7×240-10."""
        runs = [(name, len(list(same))) for name, same in groupby(map(str, self.layers[:-1]))]
        hidden = [f"{count}×{name}" if count > 3 else "-".join([name] * count) for name, count in runs]
        return "-".join([str(self.inputs), *hidden, str(self.outputs)])


class Slice(NamedTuple):
    """Neurons, or channels, start to stop - 1 of one layer."""

    layer: int
    start: int
    stop: int

    @property
    def neurons(self) -> range:
        return range(self.start, self.stop)

    @property
    def width(self) -> int:
        return self.stop - self.start
