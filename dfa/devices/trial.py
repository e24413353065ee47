"""A first piece of work for a device, which shows whether its runtime can be trusted."""

from collections.abc import Sequence

import numpy as np

from dfa.basics.arrays import Array
from dfa.devices.base import Device
from dfa.devices.memory import Arena, View
from dfa.devices.ops import Matmul
from dfa.errors import DfaError

_SHAPES = (5, 7, 9), (601, 130, 502)
"""Rows, terms and columns. A GPU has different kernels for small and large matmuls."""
_ROUNDED_SHAPES = (1700, 601, 1000), (1700, 601, 2000)
"""With 112 to 132 multiprocessors, as Hopper's cards have, these get one width of tile each."""


def try_matmuls(device: Device) -> None:
    arena, todo = Arena(), []
    for rows, terms, columns in _SHAPES:
        b = arena.panelled(terms, device.panels(terms, columns, rows))
        todo.append(Matmul(arena.matrix(rows, [columns]), arena.matrix(rows, [terms]), b))
    _compare(device, arena, todo)


def try_rounded_matmuls(device: Device) -> None:
    """A large forward pass, backward pass and gradient in bf16, which each read their operands another way round."""
    arena, todo = Arena(), []
    for rows, terms, columns in _ROUNDED_SHAPES:
        a, turned_a = arena.matrix(rows, [terms]), arena.matrix(terms, [rows]).T
        b, turned_b = arena.matrix(terms, [columns]), arena.matrix(columns, [terms]).T
        operands = (a, b), (a, turned_b), (turned_a, b)
        todo += [Matmul(arena.matrix(rows, [columns]), *pair, rounded=True) for pair in operands]
    _compare(device, arena, todo)


def _compare(device: Device, arena: Arena, todo: Sequence[Matmul]) -> None:
    """Multiplies matrices of small whole numbers, whose sums are exact, with the real kernels."""
    random = np.random.default_rng(0)

    def values(view: View) -> Array:
        return device.read(view.T).T if view.transposed else device.read(view)

    device.allocate(arena)
    for op in todo:
        for view in op.a, op.b:
            stored = view.T if view.transposed else view
            device.write(stored, random.integers(-9, 10, stored.shape))
    device.bind(todo, 1)(0, 1, 0, 1)
    if not all(np.array_equal(values(op.out), values(op.a) @ values(op.b)) for op in todo):
        raise DfaError(f"{device.name} multiplies wrongly")
