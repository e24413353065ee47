"""Which convolutions a CPU does by Winograd's method, and their records. The kernel is in `cpu_winograd.cl`."""

from collections.abc import Iterator

import numpy as np

from dfa.basics.parts import ceil_div, even_parts, row_stride
from dfa.devices.memory import View
from dfa.devices.opencl import records
from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.records import Operand, Record
from dfa.devices.ops import Matmul

POINTS, TAPS = 16, 9
SQUARES = 24
"""That are transformed at one go: whole tiles of 6 or 8 rows."""
ROOM = 1 << 21
"""Numbers for each thread: half for transformed weights, and half for inputs and sums."""
_MOST_CHANNELS = 1024
"""That fit the room."""
_SMALLEST_SIDE = 4
"""Below it, one image does not repay transforming the weights."""


def suits(op: Matmul, shape: CpuShape) -> bool:
    """The method changes the rounding. So this looks at nothing that ranks, threads or micro-batches can change."""
    window = op.a.matrix.window
    if not window or op.a.transposed or op.b.transposed or op.rounded:
        return False
    has_squares = all(side % 2 == 0 and side >= _SMALLEST_SIDE for side in window.grid)
    repays = 2 * shape.width <= op.a.shape[1] // TAPS <= _MOST_CHANNELS
    has_at_most_a_bias = not op.start or len(op.start.rows) == 1
    return window.kernel == (3, 3) and window.stride == (1, 1) and has_squares and repays and has_at_most_a_bias


def row_unit(op: Matmul) -> int:
    """The outputs of one row of squares, which cannot be parted."""
    assert op.a.matrix.window
    return 2 * op.a.matrix.window.grid[1]


def winograd_records(op: Matmul, room: View, encoder: Encoder, shape: CpuShape) -> Iterator[Record]:
    encoder.wants = encoder.wants._replace(images=True)
    channels, two_vectors, first = op.a.shape[1] // TAPS, 2 * shape.width, room.span().start
    weights, inputs = Operand(first, two_vectors, 1), Operand(first + ROOM // 2, row_stride(channels + shape.width), 1)
    sums = Operand(inputs.offset + POINTS * SQUARES * inputs.stride, two_vectors, 1)
    assert op.a.matrix.base
    starts = [start for strip in op.a.matrix.base.strips for start in strip.columns[:: shape.width]]
    vectors = encoder.tables.add(np.array(starts)), len(starts)

    columns = range(op.out.shape[1])
    strips_that_fit = ROOM // 2 // (POINTS * (channels + 1) * two_vectors)
    for some in even_parts(columns, ceil_div(len(columns), strips_that_fit * two_vectors), two_vectors):
        part = op.cut(None, some)
        for panel in (strip.columns for strip in part.b.strips()):
            own = part.cut(None, panel)
            yield records.WinogradWeights(
                channels, len(panel), panel.start, weights, Operand.of(own.b), Operand.of(own.start)
            )
        sizes = op.out.shape[0] // 4, len(some), channels, row_unit(op) // 2
        ending = encoder.ending(part.out, part.finish)
        yield records.Winograd(*sizes, *vectors, ending, *encoder.left(op.a), weights, inputs, sums)
