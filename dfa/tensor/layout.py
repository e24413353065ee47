"""Where a graph's tensors lie in a device's arena, as padded matrices."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.devices.memory import Arena, View
from dfa.tensor.graph import Shape


class Place(NamedTuple):
    """A tensor, as a way of looking at a stored matrix. Reshaping, permuting and broadcasting change only `entries`."""

    stored: View
    entries: Array
    """In the tensor's shape: which of the matrix's entries each is, counted row by row."""

    @staticmethod
    def of(stored: View, shape: Shape) -> Place:
        return Place(stored, np.arange(math.prod(shape), dtype=np.int32).reshape(shape))

    def is_stored_as(self, entries: Array) -> bool:
        """Whether this matrix of entries is just the stored one."""
        return entries.shape == self.stored.shape and np.array_equal(entries.ravel(), np.arange(entries.size))


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """The last axis gives the columns."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def without_repeats(matrix: Array) -> Array:
    """One row if all are the same, and one column likewise."""
    if (matrix[-1] == matrix[0]).all() and (matrix == matrix[:1]).all():
        matrix = matrix[:1]
    if (matrix[:, -1] == matrix[:, 0]).all() and (matrix == matrix[:, :1]).all():
        matrix = matrix[:, :1]
    return matrix


class Memory:
    """Hands out matrices, and uses those that are no longer needed again."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.constants: dict[View, Array] = {}
        self._free: dict[tuple[int, int], list[View]] = defaultdict(list)
        self._lasting: set[View] = set()

    def temporary(self, shape: tuple[int, int]) -> View:
        return self._free[shape].pop() if self._free[shape] else self.arena.matrix(shape[0], [shape[1]])

    def lasting(self, shape: tuple[int, int]) -> View:
        """For what the host writes."""
        view = self.arena.matrix(shape[0], [shape[1]])
        self._lasting.add(view)
        return view

    def constant(self, matrix: Array) -> View:
        view = self.lasting((matrix.shape[0], matrix.shape[1]))
        self.constants[view] = matrix
        return view

    def release(self, view: View) -> None:
        if view not in self._lasting:
            self._free[view.shape].append(view)
