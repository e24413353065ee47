"""Where each matrix lies in a rank's arena. Plain arithmetic: nothing here holds data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from dfa.basics.parts import LINE, round_up, row_stride
from dfa.network import Window


class Block(NamedTuple):
    """Some neighbouring columns of a tensor, stored row by row."""

    columns: range
    offset: int
    stride: int
    thread: int = 0


class Panel(NamedTuple):
    """A block of a layer's columns as a device wants it, and the thread that works on it."""

    width: int
    stride: int
    thread: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A matrix stored as blocks of columns: the slices of a layer's output, or the panels of its weights.

    A tensor with several slots is a ring. Step t uses slot t mod slots, so earlier steps stay in flight.
    """

    blocks: tuple[Block, ...]
    rows: int
    slots: int
    slot_size: int
    copies: int = 1
    """Above 1, each thread keeps a copy of its own, one after another. With 0, it is never stored."""
    base: Tensor | None = None
    """The tensor whose memory this one shows in another shape."""
    window: Window | None = None
    """If given, a row is one place of this window on the images in `base`."""

    @property
    def whole(self) -> View:
        return View(self, range(self.rows), range(self.blocks[-1].columns.stop))


class View(NamedTuple):
    """A rectangle of a tensor. `rows` and `columns` are as stored, also when the view is transposed."""

    tensor: Tensor
    rows: range
    columns: range
    transposed: bool = False

    @property
    def T(self) -> View:
        return View(self.tensor, self.rows, self.columns, not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        height, width = len(self.rows), len(self.columns)
        return (width, height) if self.transposed else (height, width)

    def cut(self, rows: range | None = None, columns: range | None = None) -> View:
        """A part of this view, counted from its own corner."""
        if self.transposed:
            rows, columns = columns, rows
        return View(
            self.tensor,
            self.rows if rows is None else self.rows[rows.start : rows.stop],
            self.columns if columns is None else self.columns[columns.start : columns.stop],
            self.transposed,
        )

    def overlaps(self, other: View) -> bool:
        """For views of one tensor."""
        pairs = (self.rows, other.rows), (self.columns, other.columns)
        return all(one.start < two.stop and two.start < one.stop for one, two in pairs)

    def blocks(self) -> Iterator[Block]:
        """The view's share of each block: its columns within the view, and its first number in slot 0."""
        first = self.columns.start
        for block in self.tensor.blocks:
            start, stop = max(block.columns.start, first), min(block.columns.stop, self.columns.stop)
            if start < stop:
                offset = block.offset + self.rows.start * block.stride + start - block.columns.start
                yield Block(range(start - first, stop - first), offset, block.stride, block.thread)

    def span(self, slot: int = 0) -> slice:
        """The stretch of the arena that holds this view in one slot."""
        blocks = list(self.blocks())
        base = slot * self.tensor.slot_size
        last = blocks[-1]
        return slice(
            base + blocks[0].offset, base + last.offset + (len(self.rows) - 1) * last.stride + len(last.columns)
        )


class Arena:
    """Hands out places for tensors. The device then allocates `size` numbers at once."""

    def __init__(self) -> None:
        self.size = 0
        self.tensors: list[Tensor] = []

    def tensor(self, rows: int, widths: Sequence[int], slots: int = 1) -> View:
        """Blocks with one padded stride."""
        return self.panelled(rows, [Panel(width, row_stride(max(widths))) for width in widths], slots)

    def panelled(self, rows: int, panels: Sequence[Panel], slots: int = 1, copies: int = 1) -> View:
        blocks, column, offset = [], 0, self.size
        for width, stride, thread in panels:
            blocks.append(Block(range(column, column + width), offset, stride, thread))
            column += width
            offset += rows * stride
        tensor = Tensor(tuple(blocks), rows, slots, offset - self.size, copies)
        # The spare line lets a kernel read a whole vector at the end of any row.
        self.size += round_up(copies * slots * tensor.slot_size, LINE) + LINE
        self.tensors.append(tensor)
        return tensor.whole

    @staticmethod
    @lru_cache(256)
    def overlay(room: View, rows: int, width: int, stride: int) -> View:
        """A tensor laid over room that is already reserved."""
        return Tensor((Block(range(width), room.span().start, stride),), rows, 1, 0).whole

    @staticmethod
    def patches(images: View, window: Window) -> View:
        base = images.tensor
        rows = base.rows // math.prod(window.padded) * math.prod(window.grid)
        block = Block(range(len(images.columns) * math.prod(window.kernel)), base.blocks[0].offset, 0)
        return Tensor((block,), rows, base.slots, base.slot_size, base=base, window=window).whole

    @staticmethod
    def flattened(images: View, rows: int) -> View:
        base = images.tensor
        width = base.slot_size // rows
        return Tensor(
            (Block(range(width), base.blocks[0].offset, width),), rows, base.slots, base.slot_size, base=base
        ).whole

    @staticmethod
    def copy_of(view: View, thread: int) -> View:
        """The same view in one thread's copy of its tensor."""
        return view._replace(tensor=_shifted(view.tensor, thread)) if view.tensor.copies > 1 else view


@lru_cache(256)
def _shifted(tensor: Tensor, copy: int) -> Tensor:
    shift = copy * tensor.slots * tensor.slot_size
    return replace(tensor, blocks=tuple(block._replace(offset=block.offset + shift) for block in tensor.blocks))
