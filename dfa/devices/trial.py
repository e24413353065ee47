"""A first piece of work for a device, which shows whether its runtime can be trusted."""

import numpy as np

from dfa.devices.base import Device
from dfa.devices.memory import Arena
from dfa.devices.ops import Matmul
from dfa.errors import DfaError

_SHAPES = (5, 7, 9), (601, 130, 502)
"""Rows, terms and columns. A GPU has different kernels for small and large matmuls."""


def try_matmuls(device: Device) -> None:
    """Multiplies matrices of small whole numbers, whose sums are exact, with the real kernels."""
    arena, random = Arena(), np.random.default_rng(0)
    todo = []
    for rows, terms, columns in _SHAPES:
        b = arena.panelled(terms, device.panels(terms, columns, rows))
        todo.append(Matmul(arena.matrix(rows, [columns]), arena.matrix(rows, [terms]), b))
    device.allocate(arena)
    for op in todo:
        for view in op.a, op.b:
            device.write(view, random.integers(-9, 10, view.shape))
    device.bind(todo, 1)(0, 1, 0, 1)
    if not all(np.array_equal(device.read(op.out), device.read(op.a) @ device.read(op.b)) for op in todo):
        raise DfaError(f"{device.name} multiplies wrongly")
