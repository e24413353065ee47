"""A graph of tensors, and the few primitives that it is made of. Nothing here checks a user's shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dfa.formulas import expr
from dfa.formulas.expr import Expr

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor of real numbers. Truth values and indices are real numbers too."""

    primitive: str
    shape: Shape
    inputs: tuple[Node, ...] = ()
    detail: Any = None
    """What else the primitive needs. The function below that makes it says what."""
    serial: int = field(default_factory=count().__next__, init=False)
    """A node is always made after its inputs."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def argument(shape: Shape) -> Node:
    return Node("argument", shape)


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


def reduce(how: str, x: Node, axes: Iterable[int]) -> Node:
    """The "sum" or "max" over some axes, which keep a length of 1. Each primitive takes one axis."""
    todo = {axis for axis in axes if x.shape[axis] > 1}
    for axis in sorted(todo, reverse=True):
        x = Node("reduce", (*x.shape[:axis], 1, *x.shape[axis + 1 :]), (x,), (how, axis))
    return x


def contract(a: Node, b: Node) -> Node:
    """[batch, rows, terms] @ [batch, terms, columns]. A pass may add a bias as a third input."""
    return Node("contract", (*a.shape[:2], b.shape[2]), (a, b))


def take(table: Node, indices: Node) -> Node:
    """Rows of a matrix. An index past either end takes the row at that end."""
    return Node("take", (indices.size, table.shape[1]), (table, reshape(indices, (indices.size,))))


def scatter_add(rows: Node, indices: Node, height: int) -> Node:
    """Adds each row into a matrix of zeros, at its index."""
    return Node("scatter_add", (height, rows.shape[1]), (rows, reshape(indices, (indices.size,))))


def dropout_mask(seed: Node, shape: Shape, share: float) -> Node:
    """0 in that share of the places, and 1 / (1 - share) in the others."""
    return Node("dropout_mask", shape, (seed,), share)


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
        elif node.detail is not None:
            words.insert(0, str(node.detail))
        lines.append(f"{name}{list(node.shape)} = {node.primitive} {' '.join(words)}".rstrip())
    return "\n".join([*lines, "return " + ", ".join(names[node] for node in outputs)])
