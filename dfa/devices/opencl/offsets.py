"""Tables of offsets, through which kernels read a left-hand matrix in any layout."""

from collections.abc import Callable

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import LINE
from dfa.devices.memory import Tensor
from dfa.devices.ops import RUN_GROUP


def offsets(tensor: Tensor) -> tuple[Array, Array]:
    """Of each row and each column, from the tensor's first number. Its blocks must share a stride."""
    first, window = tensor.blocks[0], tensor.window
    if not (window and tensor.base):
        columns = [block.offset - first.offset + np.arange(len(block.columns)) for block in tensor.blocks]
        return np.arange(tensor.rows) * first.stride, np.concatenate(columns)
    rows, channels = offsets(tensor.base)
    pixels = rows.reshape(-1, *window.padded)
    corners = pixels[:, :: window.stride[0], :: window.stride[1]][:, : window.grid[0], : window.grid[1]]
    return corners.ravel(), np.add.outer(channels, pixels[0, : window.kernel[0], : window.kernel[1]]).ravel()


def runs(patches: Tensor) -> tuple[Array, Array]:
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
        self._known: dict[tuple[object, Tensor], tuple[int, int]] = {}

    def joined(self) -> Array:
        return np.concatenate(self._arrays, dtype=np.int32)

    def find(self, make: Callable[[Tensor], tuple[Array, Array]], tensor: Tensor) -> tuple[int, int]:
        """Where the two tables of `offsets` or `runs` start."""
        if (make, tensor) not in self._known:
            first, second = make(tensor)
            self._known[make, tensor] = self._length, self._length + len(first)
            self._arrays += first, second
            self._length += len(first) + len(second)
        return self._known[make, tensor]
