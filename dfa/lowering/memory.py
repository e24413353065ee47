"""Hands out matrices in an arena, and uses those that are no longer needed again."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import LINE, round_up, row_stride
from dfa.devices.base import Device
from dfa.devices.memory import Arena, Panel, View

REUSES = True
"""A test switches this off, as it does a pass."""


def padded(columns: int) -> list[Panel]:
    """The usual layout."""
    return [Panel(columns, row_stride(columns))]


def packed(columns: int) -> list[Panel]:
    """For an image that may also be read as one row."""
    return [Panel(columns, round_up(columns, LINE))]


class Memory:
    def __init__(self, arena: Arena, spare: int = 0) -> None:
        """Nothing is used again until temporaries have taken `spare` numbers."""
        self.arena, self._spare = arena, spare
        self.constants: dict[View, Array] = {}
        self._free: dict[tuple[int, int], list[View]] = defaultdict(list)
        self._known: dict[Hashable, View] = {}
        self._ones: dict[int, View] = {}

    def temporary(self, rows: int, columns: int) -> View:
        """It may hold anything at first."""
        free = self._free[rows, columns]
        if free and REUSES and self._spare < rows * columns:
            return free.pop()
        self._spare -= rows * row_stride(columns)
        return self.arena.panelled(rows, padded(columns), temporary=True)

    def release(self, temporary: View) -> None:
        self._free[temporary.shape].append(temporary)

    def lasting(self, rows: int, panels: Sequence[Panel], slots: int = 1) -> View:
        """It starts as zeros."""
        return self.arena.panelled(rows, panels, slots)

    def constant(self, matrix: Array) -> View:
        """Equal ones are stored once."""
        key = matrix.shape, hashlib.sha256(np.ascontiguousarray(matrix, float).data).digest()
        if key not in self._known:
            self._known[key] = self.lasting(len(matrix), padded(matrix.shape[1]))
            self.constants[self._known[key]] = matrix
        return self._known[key]

    def ones(self, rows: int) -> View:
        """A column."""
        if rows not in self._ones:
            self._ones[rows] = self.lasting(rows, [Panel(1, 1)])
            self.constants[self._ones[rows]] = np.ones((1, 1))
        return self._ones[rows]

    def write_constants(self, device: Device) -> None:
        """Once the device has allocated the arena."""
        for view, values in self.constants.items():
            device.write(view, values)
