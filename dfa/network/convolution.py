"""The convolution, with the max pooling that follows it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dfa import graph
from dfa.formulas.stored import Formula
from dfa.graph import Shape
from dfa.graph.images import Frame, Pair, Window
from dfa.network.block import Block
from dfa.tracing import Tensor
from dfa.tracing.networks import conv2d, max_pool


@dataclass(frozen=True)
class Convolution(Block):
    inputs: int
    """Channels times taps."""
    width: int
    activation: str
    formula: Formula
    window: Window
    pool: Pair = (1, 1)
    bias: bool = True

    def __post_init__(self) -> None:
        window = self.window
        if min(self.width, *window.image, *window.kernel, *window.stride, *self.pool) < 1 or min(self.shape) < 1:
            raise ValueError(f"does not fit its input of {window.image[0]}×{window.image[1]}")
        if any(not 0 <= pad < size for pad, size in zip(window.padding, window.kernel, strict=True)):
            raise ValueError("has padding as large as its kernel")

    @property
    def input_shape(self) -> Shape:
        return *self.window.image, self.inputs // self.window.taps

    @property
    def shape(self) -> Shape:
        height, width = self.window.grid
        return height // self.pool[0], width // self.pool[1], self.width

    @property
    def input_frame(self) -> Frame:
        return self.window.frame

    @property
    def positions(self) -> int:
        return math.prod(self.window.grid)

    def parameters(self, width: int) -> dict[str, Shape]:
        weight: dict[str, Shape] = {"weight": (width, self.input_shape[2], *self.window.kernel)}
        return weight | ({"bias": (width,)} if self.bias else {})

    def apply(self, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
        a = conv2d(x, parameters["weight"], self.window.stride, self.window.padding)
        if self.bias:
            a += parameters["bias"]
        h = Tensor(graph.activation(self.formula, a.node))
        return h if self.pool == (1, 1) else max_pool(h, self.pool)

    def as_json(self) -> dict[str, Any]:
        window = asdict(self.window) | {"pool": self.pool}
        fields = {"inputs": self.inputs, "width": self.width, "activation": self.activation, "window": window}
        return fields | {"bias": self.bias}

    def words(self) -> list[int | str]:
        """Right for square kernels."""
        window = self.window
        word = f"conv{self.width}x{window.kernel[0]}s{window.stride[0]}p{window.padding[0]}"
        return [word] if self.pool == (1, 1) else [word, f"pool{self.pool[0]}"]

    def __str__(self) -> str:
        pool = "" if self.pool == (1, 1) else f"-pool{self.pool[1]}"
        return f"conv{self.width}x{self.window.kernel[1]}{pool}"
