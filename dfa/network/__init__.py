"""A network is a chain of blocks, and ranks own slices of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from dfa.graph import Shape
from dfa.graph.images import Window
from dfa.network.block import Block
from dfa.network.dense import Dense
from dfa.rules.local import READOUT, feature_count

__all__ = ["Layer", "Network", "Slice", "Window", "mirror_name"]
Layer = Dense
"""Its name in `dfa.extend`. Pickled models look for it here, and for `Window`."""


@dataclass(frozen=True)
class Network:
    layers: tuple[Block, ...]

    @staticmethod
    def dense(inputs: int, hidden: Sequence[int], outputs: int, activations: Sequence[str]) -> Network:
        """`activations` has one name for all hidden layers, or one for each."""
        sizes = [inputs, *hidden, outputs]
        names = [*activations] * len(hidden) if len(activations) == 1 else activations
        return Network(tuple(map(Dense, sizes, sizes[1:], [*names, None])))

    @property
    def inputs(self) -> int:
        return math.prod(self.input_shape(0))

    @property
    def outputs(self) -> int:
        return self.layers[-1].width

    @property
    def positions(self) -> int:
        """A sample's rows of outputs: a language model's context, and otherwise 1."""
        return self.layers[-1].pixels

    @property
    def is_language(self) -> bool:
        return len(self.layers[-1].shape) > 1

    @property
    def has_head(self) -> bool:
        """Whether direct rules get the error by the last layer's input, which the helper then owns."""
        return not self.layers[-1].sliceable

    @property
    def error_shape(self) -> Shape:
        """Of what direct rules get."""
        return self.input_shape(self.last) if self.has_head else (self.outputs,)

    @property
    def stream(self) -> range:
        """The layers whose outputs reach the head through residual blocks alone. Their aligned B is the identity."""
        if not self.has_head:
            return range(0)
        first = max(index for index in range(self.last) if not (index and self.layers[index].is_residual))
        return range(first, self.last)

    @property
    def mixes_samples(self) -> bool:
        return any(layer.mixes_samples for layer in self.layers if not layer.sliceable)

    def feedback_image(self, index: int) -> Shape:
        """The pixels of a layer's output that each have rows of their own in B."""
        return () if self.is_language else self.layers[index].shape[:-1]

    @property
    def last(self) -> int:
        return len(self.layers) - 1

    @property
    def parameters(self) -> int:
        return sum(layer.parameter_count for layer in self.layers)

    def input_shape(self, index: int) -> Shape:
        return self.layers[index - 1].shape if index else self.layers[0].input_shape

    def reads(self, shape: Shape, index: int = 0) -> bool:
        """Whether a layer takes inputs of this shape. An image with no channel axis has one channel."""
        layer = self.layers[index]
        if isinstance(layer, Dense):
            return layer.inputs == math.prod(shape)
        return layer.input_shape in ([shape, (*shape, 1)] if layer.input_frame and index == 0 else [shape])

    def stored_rows(self, index: int) -> int:
        """That a sample takes in a layer's stored input, with its frame. One past the last layer is the output."""
        frame = self.layers[index].input_frame if index <= self.last else None
        if frame:
            return math.prod(frame.size)
        return self.layers[index - 1].pixels if index else 1

    @property
    def sample_work(self) -> int:
        """Multiply-adds in one sample's forward pass."""
        return sum(layer.work for layer in self.layers)

    def step_work(self, batch: int, trains: bool) -> float:
        """Multiply-adds in an average stage of a step, with moving a weight counted as four."""
        work = batch * self.sample_work + 4 * self.parameters
        return work * (2 if trains else 1) / (len(self.layers) + 2)

    def parameter_names(self) -> list[str]:
        """Those that any layer has."""
        return list(dict.fromkeys(name for layer in self.layers for name in layer.parameters(layer.width)))

    def mirror_names(self) -> list[str]:
        """Of the matrices that stand in for the weights in feedback alignment."""
        weights = (name for layer in self.layers for name in layer.matrices())
        return list(dict.fromkeys(map(mirror_name, weights)))

    def tensor_shape(self, name: str, index: int) -> Shape | None:
        """As a file has it, or None if the layer has no such tensor. An optimizer's state is named like `weight.0`."""
        layer, kind = self.layers[index], name.partition(".")[0]
        shapes = layer.parameters(layer.width)
        if kind in shapes:
            return shapes[kind]
        if kind == "feedback":
            return (layer.width, *self.feedback_image(index), self.error_shape[-1]) if index < self.last else None
        if kind == READOUT:
            return (self.outputs, feature_count(layer.shape, self.is_language)) if index < self.last else None
        mirrored = self.mirrored(kind, index)
        return shapes[mirrored] if mirrored else None

    def mirrored(self, name: str, index: int) -> str | None:
        """The weights that this tensor stands in for, if any. Nothing goes back through the first layer."""
        layer = self.layers[index]
        return next((each for each in layer.matrices() if index and mirror_name(each) == name), None)

    def share(self, name: str, piece: Slice) -> Slice | None:
        """The slice's rows of a tensor, as a file has it."""
        shape = self.tensor_shape(name, piece.layer)
        if shape is None:
            return None
        return piece if self.is_by_neuron(name, piece.layer) else Slice(piece.layer, 0, shape[0])

    def is_by_neuron(self, name: str, index: int) -> bool:
        """Whether a tensor has a row for each neuron, and so can be handled in parts."""
        return self.layers[index].sliceable and not name.startswith(READOUT)

    def __str__(self) -> str:
        """Such as 784-7×240-10."""
        runs = [(name, len(list(same))) for name, same in groupby(map(str, self.layers[:-1]))]
        hidden = [f"{count}×{name}" if count > 3 else "-".join([name] * count) for name, count in runs]
        return "-".join([str(self.inputs), *hidden, str(self.outputs)])


def mirror_name(weights: str) -> str:
    return "backward" if weights == "weight" else f"{weights}_backward"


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
