"""A block that is a Python function: a user's, or one of `standard_blocks.py`.

The function is traced once, and from then on the block is only data.
"""

from __future__ import annotations

import json
import math
import operator
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from dfa import graph
from dfa.errors import DfaError
from dfa.formulas.activations import formula_of
from dfa.graph import Name, Node, Shape, stored
from dfa.graph.modes import at_rest
from dfa.graph.rewriting import substituted
from dfa.graph.weights import weights_of
from dfa.network.block import Block
from dfa.tracing import (
    Operand,
    Tensor,
    as_tensor,
    attention,  # noqa: F401 (a stored graph needs its derivatives)
    is_ours,
    tracing,
)

_NAME = re.compile(r"(?!(feedback|backward|.*_backward)$)[a-z][a-z0-9_]{0,63}")


class Parameter(NamedTuple):
    name: str
    shape: Shape
    mean: float
    deviation: float | None
    """Of its first values. None suits the number of terms that it multiplies."""


class Style(NamedTuple):
    """What a run's settings say about all of its blocks."""

    bias: bool = True
    dropout: float = 0.0
    vocabulary: int = 0
    """A language model's tokens."""
    has_positions: bool = False
    """Whether an earlier block has told the tokens where they stand."""


class Parts:
    """What a block's function is given, besides its input."""

    def __init__(self, activation: str, style: Style) -> None:
        self._activation, self.style = activation, style
        self.declared: list[Parameter] = []

    def parameter(
        self, name: str, shape: int | Sequence[int], mean: float | None = None, deviation: float | None = None
    ) -> Tensor:
        """By default a matrix starts at random, and a vector at zero. With only a `mean`, each entry starts at that."""
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if deviation is None and (mean is not None or len(lengths) == 1):
            deviation = 0.0
        self.declared.append(Parameter(name, lengths, float(mean or 0), deviation and float(deviation)))
        _check_parameters(self.declared)
        return Tensor(graph.argument(lengths, Name("parameter", name)))

    def activation(self, a: Operand) -> Tensor:
        """The one that --activation names for this layer."""
        return Tensor(graph.activation(formula_of(self._activation), as_tensor(a).node))


class _Contents(NamedTuple):
    output: Node
    arguments: dict[Name, Node]
    inputs: int
    work: int
    numbers: int


@dataclass(frozen=True)
class OwnBlock(Block):
    word: str
    activation: str | None
    declared: tuple[Parameter, ...]
    text: str
    """The stored graph, as JSON."""
    original: Node | None = None
    """The graph as it was traced, if it has primitives that a file holds only as their expansions.

    Training needs their own derivatives.
    """
    bias: bool = True
    sliceable = False

    def __post_init__(self) -> None:
        """Raises ValueError if the graph is no block's."""
        _check_parameters(self.declared)
        contents = _contents(self.text)
        used = {name.which: node.shape for name, node in contents.arguments.items() if name.kind == "parameter"}
        if unused := [each.name for each in self.declared if used.get(each.name) != each.shape]:
            raise ValueError(f"never uses its parameter {unused[0]}")
        if len(used) != len(self.declared):
            raise ValueError("uses a parameter of another block")
        if not contents.output.per_sample or not contents.output.shape:
            raise ValueError("must return a tensor that has an axis, and depends on its input")
        object.__setattr__(self, "width", contents.output.shape[-1])
        object.__setattr__(self, "inputs", contents.inputs)

    @staticmethod
    def trace(function: Callable[..., Any], word: str, shape: Shape, activation: str | None, style: Style) -> OwnBlock:
        x, parts = graph.argument(shape, Name("input"), per_sample=True), Parts(activation or "identity", style)
        try:
            with tracing():
                output = function(Tensor(x), parts)
        except (ValueError, DfaError) as error:
            raise ValueError(f"on one sample of shape {shape}: {error}") from error
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((frame for frame in frames if not is_ours(frame.filename)), frames[-1])
            where = f"{line.filename}, line {line.lineno}"
            raise ValueError(f"on one sample of shape {shape}: {where}: {type(error).__name__}: {error}") from error
        if not isinstance(output, Tensor):
            raise ValueError(f"must return one tensor, and not a {type(output).__name__}")
        original = None if all(map(stored.can_hold, graph.ordered([output.node]))) else output.node
        text = json.dumps(stored.store(output.node))
        return OwnBlock(word, activation, tuple(parts.declared), text, original, style.bias)

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> OwnBlock:
        declared = (Parameter(name, tuple(shape), *start) for name, shape, *start in fields["parameters"])
        activation, text = fields["activation"] and str(fields["activation"]), json.dumps(fields["graph"])
        return OwnBlock(str(fields["word"]), activation, tuple(declared), text, bias=bool(fields.get("bias", True)))

    @property
    def input_shape(self) -> Shape:
        return _contents(self.text).arguments[Name("input")].shape

    @property
    def shape(self) -> Shape:
        return _contents(self.text).output.shape

    @property
    def work(self) -> int:
        return _contents(self.text).work

    @property
    def numbers(self) -> int:
        return _contents(self.text).numbers

    def parameters(self, width: int) -> dict[str, Shape]:
        return {each.name: each.shape for each in self.declared}

    def apply(self, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
        output = self.original or _contents(self.text).output
        arguments = (node for node in graph.ordered([output]) if node.primitive == "argument")
        given = {node: (x if node.per_sample else parameters[node.detail.which]).node for node in arguments}
        return Tensor(substituted([output], given)[0])

    def as_json(self) -> dict[str, Any]:
        fields = {"word": self.word, "activation": self.activation, "bias": self.bias}
        return fields | {"parameters": self.declared, "graph": json.loads(self.text)}

    def words(self) -> list[int | str]:
        return [*self.word.split(",")]

    def __str__(self) -> str:
        return self.word.replace(",", "-")


def _check_parameters(declared: Sequence[Parameter]) -> None:
    names = [each.name for each in declared]
    for name, shape, _, _ in declared:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"a parameter cannot be called {name!r}. Use a-z, digits and _, and neither feedback nor backward"
            )
        if names.count(name) > 1:
            raise ValueError(f"there are two parameters called {name}. To use one twice, keep it in a variable")
        if not shape or min(shape) < 1:
            raise ValueError(f"{name} has the shape {shape}. A single number has shape 1")


@lru_cache(256)
def _contents(text: str) -> _Contents:
    output = stored.restore(json.loads(text))
    nodes = graph.ordered([output])
    arguments = [node for node in nodes if node.primitive == "argument"]
    named = {node.detail: node for node in arguments}
    if len(named) < len(arguments) or any(name.kind == "input" and name.which for name in named):
        raise ValueError("uses a tensor that was kept from another block")
    own = [node for node in nodes if node.per_sample and node.primitive not in ("reshape", "permute", "patches")]
    products = sum(node.size * node.inputs[0].shape[2] for node in own if node.primitive == "contract")
    products += sum(2 * node.size * node.shape[1] for node in own if node.primitive == "attention")
    numbers = sum(math.prod(node.shape) for node in own)
    inputs = max((weights.terms for weights in weights_of(output).values()), default=1)
    if any(node.primitive == "batch_mean" for node in graph.ordered([at_rest(output)])):
        raise ValueError("would need a whole batch to predict")
    return _Contents(output, named, inputs, max(products, numbers), numbers)
