"""The dense layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dfa import graph
from dfa.formulas.activations import formula_of
from dfa.formulas.stored import Formula
from dfa.graph import Shape, images
from dfa.network.block import Block
from dfa.tracing import Tensor


@dataclass(frozen=True)
class Dense(Block):
    inputs: int
    width: int
    activation: str | None
    formula: Formula | None = None
    """The activation's, by default the one that is registered under its name."""
    bias: bool = True

    def __post_init__(self) -> None:
        if self.activation and not self.formula:
            object.__setattr__(self, "formula", formula_of(self.activation))

    @property
    def input_shape(self) -> Shape:
        return (self.inputs,)

    @property
    def shape(self) -> Shape:
        return (self.width,)

    def parameters(self, width: int) -> dict[str, Shape]:
        return {"weight": (width, self.inputs)} | ({"bias": (width,)} if self.bias else {})

    def apply(self, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
        a = _channel_first(x) @ parameters["weight"].T
        if self.bias:
            a += parameters["bias"]
        return Tensor(graph.activation(self.formula, a.node)) if self.formula else a

    def as_json(self) -> dict[str, Any]:
        fields = {"inputs": self.inputs, "width": self.width, "activation": self.activation, "window": None}
        return fields | {"bias": self.bias}

    def words(self) -> list[int | str]:
        return [self.width]

    def __str__(self) -> str:
        return str(self.width)


def _channel_first(x: Tensor) -> Tensor:
    """Flat, with the last axis outermost, as PyTorch flattens an image. That is one patch, which needs no copy."""
    if x.size == x.shape[-1]:
        return x.reshape(-1)
    image = x.reshape(1, -1, *x.shape[-2:])
    size = image.shape[1], image.shape[2]
    return Tensor(images.patches(image.node, images.Window(size, kernel=size))).reshape(-1)
