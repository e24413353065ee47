"""Tables of offsets, through which kernels read a left-hand matrix in any layout."""

from collections.abc import Callable

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import LINE
from dfa.devices.memory import Matrix
from dfa.devices.ops import RUN_GROUP


def offsets(matrix: Matrix) -> tuple[Array, Array]:
    """Of each row and each column, from the matrix's first number. Its strips must share a stride."""
    first, window = matrix.strips[0], matrix.window
    if not (window and matrix.base):
        columns = [strip.offset - first.offset + np.arange(len(strip.columns)) for strip in matrix.strips]
        return np.arange(matrix.rows) * first.stride, np.concatenate(columns)
    rows, channels = offsets(matrix.base)
    pixels = rows.reshape(-1, *window.padded)
    corners = pixels[:, :: window.stride[0], :: window.stride[1]][:, : window.grid[0], : window.grid[1]]
    return corners.ravel(), np.add.outer(channels, pixels[0, : window.kernel[0], : window.kernel[1]]).ravel()


def runs(patches: Matrix) -> tuple[Array, Array]:
    """Covers a patch with runs of LINE neighbours. Gives each run's offset, and each input's place among the runs."""
    columns, starts = offsets(patches)[1], [0]
    for column in np.sort(columns).tolist():
        if column >= starts[-1] + LINE:
            starts.append(column)
    run = np.searchsorted(starts, columns, "right") - 1
    return np.pad(starts, (0, -len(starts) % RUN_GROUP)), run * LINE + columns - np.take(starts, run)


class Tables:
    def __init__(self) -> None:
        self._arrays: list[Array] = [np.zeros(1, np.int32)]
        self._length = 1
        self._known: dict[tuple[object, Matrix], tuple[int, int]] = {}

    def joined(self) -> Array:
        return np.concatenate(self._arrays, dtype=np.int32)

    def find(self, make: Callable[[Matrix], tuple[Array, Array]], matrix: Matrix) -> tuple[int, int]:
        """Where the two tables of `offsets` or `runs` start."""
        if (make, matrix) not in self._known:
            first, second = make(matrix)
            self._known[make, matrix] = self.add(first), self.add(second)
        return self._known[make, matrix]

    def add(self, numbers: Array) -> int:
        """Returns where they start."""
        self._arrays.append(numbers)
        self._length += len(numbers)
        return self._length - len(numbers)
