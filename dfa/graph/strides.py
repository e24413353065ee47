"""Which of a tensor's entries a view of it shows, worked out without listing them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.graph import Node, Shape

VIEWS = "reshape", "permute", "broadcast", "held_constant"
"""The primitives that only look at their input in another way."""


class Loop(NamedTuple):
    length: int
    stride: int


Strides = tuple[Loop, ...]
"""Nested loops, the outermost first, that visit a view's entries in order. Equal views have equal strides."""


def in_order(size: int) -> Strides:
    return merged([Loop(size, 1)])


def transposing(rows: int, columns: int, matrices: int = 1) -> Strides:
    """For matrices that are each stored as [columns, rows]."""
    return merged([Loop(matrices, rows * columns), Loop(rows, 1), Loop(columns, rows)])


def merged(loops: Iterable[Loop]) -> Strides:
    result: list[Loop] = []
    for loop in loops:
        if result and result[-1].stride == loop.length * loop.stride:
            result[-1] = Loop(result[-1].length * loop.length, loop.stride)
        elif loop.length > 1:
            result.append(loop)
    return tuple(result)


def by_axis(strides: Strides, shape: Shape) -> list[list[Loop]] | None:
    """The loops of each axis. None if some loop cannot be cut where an axis ends."""
    left, axes = list(strides), []
    for wanted in reversed(shape):
        own: list[Loop] = []
        while wanted > 1:
            length, stride = left.pop()
            taken = min(length, wanted)
            if length % taken or wanted % taken:
                return None
            if length > taken:
                left.append(Loop(length // taken, stride * taken))
            own.insert(0, Loop(taken, stride))
            wanted //= taken
        axes.append(own)
    return axes[::-1]


def after(view: Node, strides: Strides) -> Strides | None:
    """The view's strides, from its input's. None if its input must be copied first."""
    if view.primitive in ("reshape", "held_constant"):
        return strides
    axes = by_axis(strides, view.inputs[0].shape)
    if axes is None:
        return None
    if view.primitive == "permute":
        return merged(loop for axis in view.detail for loop in axes[axis])
    return merged(loop for own, length in zip(axes, view.shape, strict=True) for loop in own or [Loop(length, 0)])


def viewed(node: Node) -> tuple[Node, Strides]:
    """The node that this one is a view of, and how."""
    if node.primitive in VIEWS:
        base, strides = viewed(node.inputs[0])
        if (found := after(node, strides)) is not None:
            return base, found
    return node, in_order(node.size)


def entries(strides: Strides) -> Array:
    """The number of each entry that is visited."""
    result = np.zeros(1, np.int64)
    for length, stride in strides:
        result = np.add.outer(result, np.arange(length) * stride).ravel()
    return result
