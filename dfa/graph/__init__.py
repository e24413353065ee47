"""A graph of tensors, and the few primitives that it is made of. Nothing here checks a user's shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dfa.formulas import expr
from dfa.formulas.activations import BUILT_IN
from dfa.formulas.expr import Expr
from dfa.formulas.stored import Formula

Shape = tuple[int, ...]
SUMS_OVER_SAMPLES = "sum_rows", "sum_products", "sum_winners"


@dataclass(eq=False, slots=True)
class Node:
    """A tensor of real numbers, which never changes. Truth values and indices are real numbers too."""

    primitive: str
    shape: Shape
    inputs: tuple[Node, ...] = ()
    detail: Any = None
    """What else the primitive needs. The function that makes it says what."""
    per_sample: bool = False
    """Whether each sample of a batch has one of its own. The shape is then that of one sample's."""
    serial: int = field(default_factory=count().__next__, init=False)
    """A node is always made after its inputs."""

    def __post_init__(self) -> None:
        if self.inputs and self.primitive not in SUMS_OVER_SAMPLES:
            self.per_sample = any(source.per_sample for source in self.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process must give it a serial number of its own."""
        return Node, (self.primitive, self.shape, self.inputs, self.detail, self.per_sample)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """As it is stored: the last axis gives the columns."""
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    def with_inputs(self, *inputs: Node) -> Node:
        return self if inputs == self.inputs else Node(self.primitive, self.shape, inputs, self.detail)


class Name(NamedTuple):
    """What an argument stands for, such as ("parameter", "bias")."""

    kind: str
    which: Any = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.which}".strip()


def argument(shape: Shape, name: Name | None = None, per_sample: bool = False) -> Node:
    return Node("argument", shape, (), name, per_sample)


def constant(values: ArrayLike) -> Node:
    array = np.array(values, float)
    return Node("constant", array.shape, detail=array)


def filled(value: float, shape: Shape) -> Node:
    return broadcast(constant(value), shape)


def elementwise(function: str, *inputs: Node) -> Node:
    """One of a formula's functions, on inputs of one shape."""
    return Node("elementwise", inputs[0].shape, inputs, function)


def formula(root: Expr, bound: Mapping[Expr, Node]) -> Node:
    """The elementwise nodes of a formula, whose variables are bound to nodes of one shape."""
    nodes, shape = dict(bound), next(iter(bound.values())).shape
    for each in expr.ordered([root], bound):
        if each.op == "constant":
            nodes[each] = filled(each.value, shape)
        else:
            nodes[each] = elementwise(each.op, *(nodes[arg] for arg in each.args))
    return nodes[root]


def activation(f: Formula, x: Node) -> Node:
    """A whole formula of one variable. Its derivative is one node too, the `slope`."""
    return Node("activation", x.shape, (x,), f)


def extra(node: Node, what: str, shape: Shape) -> Node:
    """A further result of a node, such as the "winners" of its pooling."""
    return Node("extra", shape, (node,), what)


def held_constant(x: Node) -> Node:
    """The same values, with no derivative."""
    return Node("held_constant", x.shape, (x,))


def reshape(x: Node, shape: Shape) -> Node:
    return x if shape == x.shape else Node("reshape", shape, (x,))


def permute(x: Node, axes: Sequence[int]) -> Node:
    return Node("permute", tuple(x.shape[axis] for axis in axes), (x,), tuple(axes))


def broadcast(x: Node, shape: Shape) -> Node:
    if shape == x.shape:
        return x
    return Node("broadcast", shape, (reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape),))


def columns(x: Node, some: range) -> Node:
    """A part of the last axis. It has no derivative, so it comes after autodiff."""
    return x if len(some) == x.shape[-1] else Node("columns", (*x.shape[:-1], len(some)), (x,), some)


def reduce(how: str, x: Node, axes: Iterable[int]) -> Node:
    """The "sum" or "max" over some axes, which keep a length of 1. Each primitive takes one axis."""
    todo = {axis for axis in axes if x.shape[axis] > 1}
    for axis in sorted(todo, reverse=True):
        x = Node("reduce", (*x.shape[:axis], 1, *x.shape[axis + 1 :]), (x,), (how, axis))
    return x


class Product(NamedTuple):
    """What passes may decide about a contraction."""

    rounded: bool = False
    """Whether its operands are rounded to bf16."""
    shifts_bias: bool = False
    """Whether it makes the bias of the next one."""

    def __str__(self) -> str:
        return " ".join(name for name, chosen in self._asdict().items() if chosen)


def contract(a: Node, b: Node) -> Node:
    """[batch, rows, terms] @ [batch, terms, columns]. A pass may add a bias as a third input."""
    return Node("contract", (*a.shape[:2], b.shape[2]), (a, b), Product())


def take(table: Node, indices: Node) -> Node:
    """Rows of a matrix. An index past either end takes the row at that end."""
    return Node("take", (indices.size, table.shape[1]), (table, reshape(indices, (indices.size,))))


def scatter_add(rows: Node, indices: Node, height: int) -> Node:
    """Adds each row into a matrix of zeros, at its index."""
    return Node("scatter_add", (height, rows.shape[1]), (rows, reshape(indices, (indices.size,))))


class Dropping(NamedTuple):
    share: float
    first_unit: int = 0
    """The number of column 0, so that masks with one seed differ."""


def dropout_mask(seed: Node, shape: Shape, dropping: Dropping) -> Node:
    """0 in that share of the places, and 1 / (1 - share) in the others."""
    return Node("dropout_mask", shape, (seed,), dropping)


def ordered(roots: Iterable[Node]) -> list[Node]:
    """Every node that these need, each after its inputs."""
    found, todo = set(), list(roots)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += node.inputs
    return sorted(found, key=lambda node: node.serial)


def as_text(outputs: Sequence[Node]) -> str:
    """A line for each node."""
    names = {node: f"t{number}" for number, node in enumerate(ordered(outputs))}
    lines = []
    for node, name in names.items():
        words = [names[each] for each in node.inputs]
        if node.primitive == "constant":
            words.append(f"{node.detail.item():g}" if node.size == 1 else "…")
        elif node.primitive in ("activation", "slope"):
            words.insert(0, formula_name(node.detail))
        elif node.detail is not None:
            words.insert(0, str(node.detail))
        shape = ", ".join(map(str, ("samples", *node.shape) if node.per_sample else node.shape))
        lines.append(" ".join(filter(None, [f"{name}[{shape}] = {node.primitive}", *words])))
    return "\n".join([*lines, "return " + ", ".join(names[node] for node in outputs)])


def formula_name(f: Formula) -> str:
    return next((name for name, known in BUILT_IN.items() if known == f), f"of {len(f) - 1} operations")
