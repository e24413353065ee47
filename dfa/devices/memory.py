"""Where each matrix lies in a rank's arena. Plain arithmetic: nothing here holds data."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from dfa.basics.parts import LINE, round_up, row_stride
from dfa.graph.images import Window

_END = attrgetter("columns.stop")


class Strip(NamedTuple):
    """Some neighbouring columns of a matrix, stored row by row."""

    columns: range
    offset: int
    stride: int


class Panel(NamedTuple):
    """A strip of a layer's columns as a device wants it."""

    width: int
    stride: int


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix stored as strips of columns: the slices of a layer's output, or the panels of its weights.

    A matrix with several slots is a ring. Step t uses slot t mod slots, so earlier steps stay in flight.
    """

    strips: tuple[Strip, ...]
    rows: int
    slots: int
    slot_size: int
    copies: int = 1
    """Above 1, each thread keeps a copy of its own, one after another. With 0, it is never stored."""
    base: Matrix | None = None
    """The matrix whose memory this one shows in another shape."""
    window: Window | None = None
    """If given, a row is one place of this window on the images in `base`."""
    temporary: bool = False
    """Whether only the task that writes it ever reads it."""

    @property
    def whole(self) -> View:
        return View(self, range(self.rows), range(self.strips[-1].columns.stop))


class View(NamedTuple):
    """A rectangle of a matrix. `rows` and `columns` are as stored, also when the view is transposed."""

    matrix: Matrix
    rows: range
    columns: range
    transposed: bool = False
    shared: bool = False
    """In an operation on samples: whether all of them read these same rows."""

    @property
    def T(self) -> View:
        return View(self.matrix, self.rows, self.columns, not self.transposed, self.shared)

    @property
    def shape(self) -> tuple[int, int]:
        height, width = len(self.rows), len(self.columns)
        return (width, height) if self.transposed else (height, width)

    def cut(self, rows: range | None = None, columns: range | None = None) -> View:
        """A part of this view, counted from its own corner."""
        if self.transposed:
            rows, columns = columns, rows
        return View(
            self.matrix,
            self.rows if rows is None else self.rows[rows.start : rows.stop],
            self.columns if columns is None else self.columns[columns.start : columns.stop],
            self.transposed,
            self.shared,
        )

    @property
    def has_spare_lanes(self) -> bool:
        """For a view within one strip: whether whole vectors along its rows reach nothing but padding."""
        strip = self.matrix.strips[bisect_right(self.matrix.strips, self.columns.start, key=_END)]
        reach = self.columns.start - strip.columns.start + round_up(len(self.columns), LINE)
        return reach <= strip.stride and (self.columns.stop == strip.columns.stop or len(self.columns) % LINE == 0)

    def overlaps(self, other: View) -> bool:
        """For views of one matrix."""
        pairs = (self.rows, other.rows), (self.columns, other.columns)
        return all(one.start < two.stop and two.start < one.stop for one, two in pairs)

    def strips(self) -> Iterator[Strip]:
        """The view's share of each strip: its columns within the view, and its first number in slot 0."""
        first, every = self.columns.start, self.matrix.strips
        reached = slice(bisect_right(every, first, key=_END), bisect_left(every, self.columns.stop, key=_END) + 1)
        for strip in every[reached]:
            start, stop = max(strip.columns.start, first), min(strip.columns.stop, self.columns.stop)
            if start < stop:
                offset = strip.offset + self.rows.start * strip.stride + start - strip.columns.start
                yield Strip(range(start - first, stop - first), offset, strip.stride)

    def span(self, slot: int = 0) -> slice:
        """The stretch of the arena that holds this view in one slot."""
        strips = list(self.strips())
        base = slot % self.matrix.slots * self.matrix.slot_size
        last = strips[-1]
        return slice(
            base + strips[0].offset, base + last.offset + (len(self.rows) - 1) * last.stride + len(last.columns)
        )


class Arena:
    """Hands out places for matrices. The device then allocates `size` numbers at once."""

    def __init__(self) -> None:
        self.size = 0
        self.matrices: list[Matrix] = []
        self.room = 0
        """Numbers that an operation needs for each thread, which the device adds."""

    def need_room(self, numbers: int) -> None:
        self.room = max(self.room, numbers)

    def matrix(self, rows: int, widths: Sequence[int], slots: int = 1) -> View:
        """Blocks with one padded stride."""
        return self.panelled(rows, [Panel(width, row_stride(max(widths))) for width in widths], slots)

    def panelled(
        self, rows: int, panels: Sequence[Panel], slots: int = 1, copies: int = 1, temporary: bool = False
    ) -> View:
        strips, column, offset = [], 0, self.size
        for width, stride in panels:
            strips.append(Strip(range(column, column + width), offset, stride))
            column += width
            offset += rows * stride
        matrix = Matrix(tuple(strips), rows, slots, offset - self.size, copies, temporary=temporary)
        # The spare line lets a kernel read a whole vector at the end of any row.
        self.size += round_up(copies * slots * matrix.slot_size, LINE) + LINE
        self.matrices.append(matrix)
        return matrix.whole

    @staticmethod
    @lru_cache(256)
    def overlay(room: View, rows: int, width: int, stride: int) -> View:
        """A matrix laid over room that is already reserved."""
        return Matrix((Strip(range(width), room.span().start, stride),), rows, 1, 0).whole

    @staticmethod
    def within(whole: View, offset: int, rows: int, width: int, stride: int) -> View:
        """A matrix that shows a stretch of another, which has one slot."""
        strip = Strip(range(width), whole.span().start + offset, stride)
        return Matrix((strip,), rows, 1, 0, base=whole.matrix).whole

    @staticmethod
    def patches(images: View, window: Window) -> View:
        base = images.matrix
        rows = base.rows // math.prod(window.padded) * math.prod(window.grid)
        strip = Strip(range(len(images.columns) * math.prod(window.kernel)), base.strips[0].offset, 0)
        return Matrix((strip,), rows, base.slots, base.slot_size, base=base, window=window).whole

    @staticmethod
    def flattened(images: View, rows: int) -> View:
        base = images.matrix
        width = base.slot_size // rows
        return Matrix(
            (Strip(range(width), base.strips[0].offset, width),), rows, base.slots, base.slot_size, base=base
        ).whole

    @staticmethod
    def copy_of(matrix: Matrix, thread: int) -> Matrix:
        """One thread's own."""
        shift = thread * matrix.slots * matrix.slot_size
        return replace(matrix, strips=tuple(strip._replace(offset=strip.offset + shift) for strip in matrix.strips))
