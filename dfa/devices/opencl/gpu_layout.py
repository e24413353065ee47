"""Describes a matmul's matrices for kernels/gpu_matrix.cl, which addresses them by arithmetic where it can."""

from __future__ import annotations

import math
from typing import NamedTuple

from dfa.basics.parts import ceil_div, round_up
from dfa.devices.memory import View
from dfa.devices.opencl import records
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.offsets import offsets
from dfa.devices.opencl.records import Finish, Operand
from dfa.devices.ops import Matmul, Optimize

RUN = 4
"""Neighbouring numbers that a work-item reads or writes at once."""
BLOCK = 64
"""The side of the squares that a copy in bf16 is stored in."""
_WIDEST_TILE = 4
"""In blocks."""


class Axis(NamedTuple):
    """Where a matrix's rows, or its columns, lie. The kernel's struct of this name explains the fields."""

    length: int = 0
    first: int = 0
    inner: int = 0
    middle: int = 0
    steps: tuple[int, int, int] = (0, 0, 0)
    table: int = 0
    ragged: bool = False

    @staticmethod
    def strided(length: int, stride: int) -> Axis:
        return Axis(length, steps=(stride, 0, 0))


class Addressing(NamedTuple):
    rows: Axis = Axis()
    columns: Axis = Axis()
    slots: int = 0
    slot_size: int = 0
    aligned: bool = False

    def covered(self, rows: int, columns: int) -> Addressing:
        """For tiles that together reach this far."""
        return self._replace(
            rows=self.rows._replace(ragged=rows > self.rows.length),
            columns=self.columns._replace(ragged=columns > self.columns.length),
        )


class Blocks(NamedTuple):
    """A matrix's copy in bf16. No slots means no copy."""

    down: int = 0
    across: int = 0
    slots: int = 0

    @staticmethod
    def of(matrix: Addressing) -> Blocks:
        """With blocks of zeros to spare, so that no tile reaches past it."""
        down, across = (round_up(ceil_div(axis.length, BLOCK), _WIDEST_TILE) for axis in (matrix.rows, matrix.columns))
        return Blocks(down, across, matrix.slots)

    @property
    def size(self) -> int:
        """In numbers of float32."""
        return self.slots * self.down * self.across * BLOCK * BLOCK // 2


class Product(NamedTuple):
    """All of a matmul but where its matrices begin. Layers of one shape have equal products."""

    rows: int
    columns: int
    depth: int
    a: Addressing
    b: Addressing
    out: Addressing
    start: Addressing
    side: Addressing
    a_along: bool
    b_along: bool
    """Whether the matrix's rows, as stored, run along the terms of the sum."""
    finish: int
    activation: int
    states: int
    state_spacing: int
    rounded: bool
    copy: Blocks = Blocks()
    """Of `out`, which its epilogue keeps in step."""

    def epilogue(self, rows: int, columns: int) -> tuple[object, ...]:
        """The fields of the kernel's struct of that name, for tiles that together reach this far."""
        matrices = (matrix.covered(rows, columns) for matrix in (self.out, self.start, self.side))
        return self.finish, self.activation, *matrices, self.state_spacing, self.copy

    @property
    def held(self) -> int:
        """The matrices that its epilogue reads."""
        return (self.start.slots > 0) + (self.finish in (Finish.SCALE, Finish.OPTIMIZE)) + self.states

    @property
    def written(self) -> int:
        return 1 + (self.finish == Finish.ACTIVATE_WITH_SLOPE) + self.states


def product_of(op: Matmul, record: records.Matmul, encoder: Encoder) -> tuple[Product, int]:
    """Also gives where `a` begins. The record says that for the other matrices."""
    rows, columns, depth = record.rows, record.columns, record.depth
    a_rows, a_columns, a_offset = _left_axes(op.a, encoder)
    a_along = not op.a.transposed
    if op.a.transposed and rows == 1 and not (a_columns.table or a_columns.inner):  # a column, read as a row
        a_rows, a_columns, a_along = Axis.strided(1, 0), a_rows, True
    # A patch's terms are taken pixel by pixel, as they lie in the image. The weights are stored channel by channel.
    window = op.a.matrix.window
    taps = math.prod(window.kernel) if window and not a_columns.table else 1
    b_shape = (columns, depth) if op.b.transposed else (depth, columns)
    out_taps, b_taps = (taps, 1) if op.a.transposed else (1, taps)
    product = Product(
        rows,
        columns,
        depth,
        addressing(a_rows, a_columns, record.a._replace(offset=a_offset)),
        _plain(record.b, *b_shape, b_taps),
        _plain(record.ending.out, rows, columns, out_taps),
        _plain(record.start, rows, columns, out_taps),
        _plain(record.ending.side, rows, columns),
        a_along,
        op.b.transposed,
        record.ending.finish,
        record.ending.activation,
        len(op.finish.state) if isinstance(op.finish, Optimize) else 0,
        record.ending.state_spacing,
        op.rounded,
    )
    return product, a_offset


def dense_addressing(rows: int, columns: int, stride: int) -> Addressing:
    return _plain(Operand(0, stride, 1), rows, columns)


def _left_axes(view: View, encoder: Encoder) -> tuple[Axis, Axis, int]:
    """Of the left-hand matrix as it is stored, with where it begins."""
    matrix, height, width = view.matrix, len(view.rows), len(view.columns)
    images, window = matrix.base, matrix.window
    strips = (images or matrix).strips
    if len(strips) > 1:  # from several ranks
        row_table, column_table = encoder.tables.find(offsets, matrix)
        rows = Axis(height, view.rows.start, table=row_table)
        return rows, Axis(width, view.columns.start, table=column_table), strips[0].offset
    if not window:
        (strip,) = view.strips()
        return Axis.strided(height, strip.stride), Axis.strided(width, 1), strip.offset
    assert view.columns == matrix.whole.columns
    pixel, channels = strips[0].stride, len(strips[0].columns)
    line = pixel * window.padded[1]
    place_steps = pixel * window.stride[1], line * window.stride[0], line * window.padded[0]
    places = Axis(height, view.rows.start, window.grid[1], window.grid[0], place_steps)
    return places, Axis(width, 0, channels, window.kernel[1], (1, pixel, line)), strips[0].offset


def _plain(operand: Operand, rows: int, columns: int, taps: int = 1) -> Addressing:
    """With `taps`, the rows are stored channel by channel but are numbered tap by tap."""
    if not operand.slots:
        return Addressing()
    row_axis = Axis.strided(rows, operand.stride)
    if taps > 1:
        row_axis = Axis(rows, 0, rows // taps, taps, (taps * operand.stride, operand.stride, 0))
    return addressing(row_axis, Axis.strided(columns, 1), operand)


def addressing(rows: Axis, columns: Axis, operand: Operand) -> Addressing:
    slot_size = operand.slot_size if operand.slots > 1 else 0
    distances = operand.offset, slot_size, *rows.steps, columns.inner, *columns.steps[1:]
    contiguous = not columns.table and columns.steps[0] == 1
    aligned = contiguous and all(distance % RUN == 0 for distance in distances)
    return Addressing(rows, columns, operand.slots, slot_size, aligned)
