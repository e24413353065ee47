"""Spares a loop such as `weights = step(weights, batch)` from copying its weights in and out.

A large result shares memory with an argument of its shape. There are several places for it, and the caller gets the
array that lies in one of them. If that comes back as the argument, the next result goes to the opposite place.
A place is used again only once the caller has let go of all that lies there.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import LINE, round_up
from dfa.devices.memory import Arena, Matrix, Strip, View
from dfa.graph import Node, Shape

_FEWEST_NUMBERS = 256
"""A smaller array is copied as quickly."""
_PLACES = 6
"""The program, run as step t, reads place t and writes place 5 - t."""
_COPYING = _PLACES // 2
"""This place and its opposite are never lent, so a call can always go ahead by copying."""


class Pair(NamedTuple):
    argument: int
    result: int
    shape: Shape
    offset: int
    """Of place 0 in the arena."""
    spacing: int


class Carried:
    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node], arena: Arena) -> None:
        """Arguments and results of one shape are paired in their order."""
        self.pairs: list[Pair] = []
        unpaired = list(range(len(arguments)))
        for result, node in enumerate(outputs):
            argument = next((place for place in unpaired if arguments[place].shape == node.shape), None)
            if argument is not None and node.size >= _FEWEST_NUMBERS:
                unpaired.remove(argument)
                spacing = round_up(node.size, LINE) + LINE
                first = arena.matrix(1, [_PLACES * spacing]).span().start
                self.pairs.append(Pair(argument, result, node.shape, first, spacing))
        self._latest = 0
        self._lent: list[list[weakref.ref[Array]]] = [[] for _ in range(_PLACES)]
        """For each place: the array that all others there are views of, and then the results."""

    @staticmethod
    def view(pair: Pair, node: Node, is_result: bool) -> View:
        """Its rows have no padding, so that the caller's array is contiguous."""
        rows, columns = node.matrix_shape
        last = pair.offset + _opposite(0) * pair.spacing
        offset, spacing = (last, -pair.spacing) if is_result else (pair.offset, pair.spacing)
        return Matrix((Strip(range(columns), offset, columns),), rows, _PLACES, spacing).whole

    def take_in(self, arrays: Sequence[Array], host: Array) -> int:
        """Returns the step to run the program as."""
        lent, given = self._lent[self._latest], [arrays[pair.argument] for pair in self.pairs]
        came_back = lent and all(map(operator.is_, given, map(operator.call, lent[1:])))
        if came_back and self._is_free(_opposite(self._latest)):
            return self._latest
        free = (place for place in range(_COPYING - 1) if self._is_free(place) and self._is_free(_opposite(place)))
        step = next(free, _COPYING)
        for pair, array in zip(self.pairs, given, strict=True):
            _at(host, pair, step)[...] = array
        return step

    def give_out(self, step: int, host: Array) -> list[Array]:
        """A result for each pair."""
        place = _opposite(step)
        if step == _COPYING:
            return [_at(host, pair, place).copy() for pair in self.pairs]
        base = np.frombuffer(host.data, host.dtype)  # NumPy keeps it alive for as long as any view of a result
        results = [_at(base, pair, place) for pair in self.pairs]
        self._latest, self._lent[place] = place, list(map(weakref.ref, [base, *results]))
        return results

    def _is_free(self, place: int) -> bool:
        return not self._lent[place] or self._lent[place][0]() is None


def _opposite(place: int) -> int:
    return _PLACES - 1 - place


def _at(host: Array, pair: Pair, place: int) -> Array:
    return np.ndarray(pair.shape, host.dtype, host, (pair.offset + place * pair.spacing) * host.itemsize)
