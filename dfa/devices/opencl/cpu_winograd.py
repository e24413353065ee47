"""Which convolutions a CPU does by Winograd's method, and their records. The kernels are in `cpu_winograd*.cl`."""

import math
from collections.abc import Iterator

import numpy as np

from dfa.basics.parts import ceil_div, even_parts, row_stride
from dfa.devices.memory import View
from dfa.devices.opencl import records
from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.records import Ending, Operand, Record
from dfa.devices.ops import Matmul, Role

POINTS, TAPS = 16, 9
SUMMED_ROWS = 24
"""Squares, or in a gradient channels, whose sums are made at one go: whole tiles of 6 or 8 rows."""
ROOM = 1 << 21
"""Numbers for each thread. Half is for transformed weights or for totals, and the rest for a block of squares."""
_MOST_CHANNELS = 1024
"""That fit the room."""
_GRADIENT_SQUARES, _GRADIENT_CHANNELS = 64, 96
"""The most that a gradient takes at one go."""
_FEWEST_SQUARES, _FEWEST_GRADIENT_SQUARES = 4, 12
"""Of one image, that repay transforming the weights, or transforming their gradient back."""


def suits(op: Matmul, shape: CpuShape) -> bool:
    """The method changes the rounding. So this looks at nothing that ranks, threads or micro-batches can change."""
    window, is_gradient = op.a.matrix.window, op.role == Role.GRADIENT
    if not window or (window.kernel, window.stride) != ((3, 3), (1, 1)) or any(side % 2 for side in window.grid):
        return False
    if op.rounded or op.b.transposed:
        return False
    if op.start and (len(op.start.rows) > 1) != is_gradient:  # it takes a bias, or else a gradient so far
        return False
    fewest = _FEWEST_GRADIENT_SQUARES if is_gradient else _FEWEST_SQUARES
    channels = len(op.a.matrix.whole.columns) // TAPS
    return math.prod(window.grid) >= 4 * fewest and 2 * shape.width <= channels <= _MOST_CHANNELS


def row_unit(op: Matmul, shape: CpuShape) -> int:
    """Rows of the result that are not parted: those of a row of squares, or of a vector of channels."""
    assert op.a.matrix.window
    return TAPS * shape.width if op.role == Role.GRADIENT else 2 * op.a.matrix.window.grid[1]


class Winograd:
    """For one thread."""

    def __init__(self, room: View, encoder: Encoder, shape: CpuShape) -> None:
        self._encoder, self._shape, self._two_vectors = encoder, shape, 2 * shape.width
        self._kept = Operand(room.span().start, self._two_vectors, 1)

    def encode(self, op: Matmul) -> Iterator[Record]:
        self._encoder.wants = self._encoder.wants._replace(images=True)
        if op.role != Role.GRADIENT:
            for part in self._fitting(op, POINTS * (op.a.shape[1] // TAPS + 1)):
                yield from self._convolution(part)
            return
        every = range(op.out.shape[0])
        for rows in even_parts(every, ceil_div(len(every), TAPS * _GRADIENT_CHANNELS), row_unit(op, self._shape)):
            for part in self._fitting(op.cut(rows, None), len(rows)):
                yield from self._gradient(part)

    def _fitting(self, op: Matmul, numbers_a_column: int) -> list[Matmul]:
        """As many columns at a time as the room holds."""
        columns, most = range(op.out.shape[1]), ROOM // 2 // numbers_a_column // self._two_vectors * self._two_vectors
        return [op.cut(None, some) for some in even_parts(columns, ceil_div(len(columns), most), self._two_vectors)]

    def _convolution(self, op: Matmul) -> Iterator[Record]:
        inputs = self._squares(op.a, SUMMED_ROWS)
        for panel in (strip.columns for strip in op.b.strips()):
            weights, bias = Operand.of(op.b.cut(None, panel)), Operand.of(op.start and op.start.cut(None, panel))
            yield records.WinogradWeights(inputs.channels, len(panel), panel.start, self._kept, weights, bias)
        ending, sums = self._encoder.ending(op.out, op.finish), self._after(inputs.transformed, inputs.point_rows)
        yield records.Winograd(inputs, op.out.shape[1], ending, self._kept, sums)

    def _gradient(self, op: Matmul) -> Iterator[Record]:
        assert op.a.matrix.window
        image_squares, (rows, columns) = math.prod(op.a.matrix.window.grid) // 4, op.out.shape
        inputs = self._squares(op.a.T, ceil_div(image_squares, ceil_div(image_squares, _GRADIENT_SQUARES)))
        changes = self._after(inputs.transformed, inputs.point_rows)
        sums = self._after(changes, inputs.point_rows)
        panels = [(strip.columns, op.cut(None, strip.columns)) for strip in op.out.strips()]
        for panel, own in panels:
            yield records.WinogradTotals(rows, len(panel), panel.start, True, Ending(Operand.of(own.start)), self._kept)
        yield records.WinogradGradient(inputs, columns, image_squares, Operand.of(op.b), changes, sums, self._kept)
        for panel, own in panels:
            ending = self._encoder.ending(own.out, own.finish)
            yield records.WinogradTotals(rows, len(panel), panel.start, False, ending, self._kept)

    def _squares(self, patches: View, block: int) -> records.Squares:
        images, window, width = patches.matrix.base, patches.matrix.window, self._shape.width
        assert images and window
        channels = range(patches.columns.start // TAPS, patches.columns.stop // TAPS)
        starts = [start for strip in images.whole.cut(None, channels).strips() for start in strip.columns[::width]]
        return records.Squares(
            len(patches.rows) // 4,
            len(channels),
            block,
            block | 1,
            window.grid[1],
            self._encoder.tables.add(np.array(starts)),
            len(starts),
            *self._encoder.left(patches),
            transformed=Operand(self._kept.offset + ROOM // 2, row_stride(len(channels) + width), 1),
        )

    def _after(self, earlier: Operand, rows: int) -> Operand:
        """The next part of the room, after one with so many rows for each point."""
        return Operand(earlier.offset + POINTS * rows * earlier.stride, self._two_vectors, 1)
