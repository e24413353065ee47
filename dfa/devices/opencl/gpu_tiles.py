"""The ways in which kernels/gpu_matmul.cl can tile a matmul on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from itertools import product as combinations
from typing import NamedTuple

from dfa.basics.parts import ceil_div, power_of_two, round_up
from dfa.devices.opencl.gpu_layout import RUN, Product

WARP = 32
_MOST_SLICES = 32
_SHORT_SUM = 16
_MOST_BUFFERS = 6
_RUNS_IN_FLIGHT = 32
"""That an item can fetch at once, and still keep in its registers."""
_RUNS_HELD = 12
"""That an item can keep in its registers for the epilogue, while it multiplies."""
_PRODUCTS_UNROLLED = 1024
"""Multiply-adds in one turn of the loop over the terms. More would crowd the instruction cache."""
_SIDES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
"""The items along a tile's side that are worth trying."""


class Gpu(NamedTuple):
    """What a plan needs to know of a device."""

    units: int
    """Multiprocessors. Each runs one work-group at a time."""
    group: int = 256
    room: int = 3 << 10
    """Runs that fit in a work-group's local memory."""
    number_bytes: int = 4
    tensor_cores: bool = False
    warpgroups: bool = False
    """Whether it has Hopper's instructions for whole blocks."""

    def rows_a_job(self, rows: int) -> int:
        """So that there are no more jobs than multiprocessors. A few rows are a power of two, as tiles need."""
        share = ceil_div(rows, self.units)
        return power_of_two(share) if share <= 8 else round_up(share, 8)


class Method(IntEnum):
    DIRECT = 1
    """Items fetch their own operands."""
    STAGED = 2
    """Operands pass through local memory."""
    TENSOR = 3
    """Staged, and multiplied on tensor cores."""
    ADD_PARTS = 4
    """Adds up the partial sums that another routine left."""


class Tile(NamedTuple):
    """The kernel's head comment explains most of these."""

    method: Method
    down: int
    across: int
    item_rows: int
    item_columns: int
    slices: int = 1
    parts: int = 1
    steps: int = 1
    """Squares of terms that an item takes in a turn."""
    turns: int = 1
    buffers: int = 2

    @property
    def rows(self) -> int:
        return self.down * self.item_rows

    @property
    def columns(self) -> int:
        return self.across * self.item_columns

    @property
    def depth(self) -> int:
        """Terms in a turn."""
        return self.steps * self.slices * (16 if self.method == Method.TENSOR else RUN)

    @property
    def items(self) -> int:
        return self.down * self.across * self.slices

    @property
    def item_runs(self) -> int:
        return self.item_rows * self.item_columns // RUN

    @property
    def is_staged(self) -> bool:
        return self.method in (Method.STAGED, Method.TENSOR)

    def jobs(self, product: Product) -> int:
        return ceil_div(product.rows, self.rows) * ceil_div(product.columns, self.columns) * self.parts

    def pass_runs(self, product: Product, gpu: Gpu) -> int:
        """How many of an item's runs are finished at once. Those of several slices meet in local memory."""
        runs = self.item_runs
        while runs > 1 and ceil_div(runs, self.slices) * product.held * gpu.number_bytes > _RUNS_HELD * 4:
            runs //= 2
        while self.slices > 1 and runs * self.items > gpu.room:
            runs //= 2
        return runs

    def staging(self, product: Product) -> tuple[Staging, Staging]:
        """Of `a` and of `b`. The pads keep the items that read together off each other's banks."""
        a_pad = 1
        if self.method == Method.TENSOR:
            a_pad = 4 if product.a_along else 2
        return (
            Staging.of(product.a_along, self.rows, self.depth, a_pad),
            Staging.of(product.b_along, self.columns, self.depth, 1),
        )

    def room(self, product: Product, gpu: Gpu) -> int:
        """The runs of local memory that it uses."""
        buffers = min(self.buffers, self.turns) if self.is_staged else 0
        meeting = self.pass_runs(product, gpu) * self.items if self.slices > 1 else 0
        return max(meeting, buffers * sum(staging.room for staging in self.staging(product)))


class Staging(NamedTuple):
    """How one buffer holds a factor's tile, in runs."""

    pitch: int
    room: int

    @staticmethod
    def of(along: bool, lines: int, depth: int, pad: int) -> Staging:
        """The pitch is the least that is `pad` times an odd number."""
        width, height = (depth // RUN, lines) if along else (lines, depth // RUN)
        pitch = (ceil_div(width, pad) | 1) * pad
        return Staging(pitch, pitch * height)


def tiles_for(product: Product, gpu: Gpu, split: bool = False) -> Iterator[Tile]:
    """Every tile that suits the product. With `split`, those that share its terms out among the multiprocessors."""
    for method, item_rows, item_columns in _items(product, gpu):
        units = (8, 4) if method == Method.TENSOR else (1, 1)
        downs = _sides(ceil_div(product.rows, item_rows), units[0])
        acrosses = _sides(ceil_div(product.columns, item_columns), units[1])
        for down, across in combinations(downs, acrosses):
            if down * across > gpu.group:
                continue
            outline = Tile(method, down, across, item_rows, item_columns)
            parts = gpu.units // outline.jobs(product) if split else 1
            if parts > 1 or not split:
                yield from (tile for tile in _sliced(outline, product, gpu, parts) if (tile.parts > 1) == split)


def row_tiles(product: Product, gpu: Gpu, rows: int) -> list[Tile]:
    """Tiles of exactly this many rows, as wide as a work-group allows.

    A short sum gets one slice. That needs no meeting, so a chain's products with B can run side by side.
    """
    runs = ceil_div(product.columns, RUN)
    across = ceil_div(runs, ceil_div(runs, gpu.group))
    tiles = list(_sliced(Tile(Method.DIRECT, 1, across, rows, RUN), product, gpu, 1))
    return tiles[:1] if product.depth <= _SHORT_SUM else tiles


def adding_tiles(product: Product, gpu: Gpu) -> Iterator[Tile]:
    """For a product whose `depth` is the number of partial sums to add."""
    runs = ceil_div(product.columns, RUN)
    acrosses = {ceil_div(runs, ceil_div(runs, most)) for most in (8, WARP, gpu.group)}
    for item_rows, down, across in combinations((1, 2, 4), (1, 2, 3, 4, 8, 16, 32), sorted(acrosses)):
        slices = min(gpu.group // (down * across), ceil_div(product.depth, 4))
        if slices and (down - 1) * item_rows < product.rows:
            yield Tile(Method.ADD_PARTS, down, across, item_rows, RUN, slices, steps=ceil_div(product.depth, slices))


def _items(product: Product, gpu: Gpu) -> list[tuple[Method, int, int]]:
    items = [(Method.DIRECT, 4, 4), (Method.STAGED, 4, 4), (Method.STAGED, 8, 4)]
    if product.a_along:
        items += [(Method.DIRECT, 1, 4), (Method.DIRECT, 2, 4)]
    if gpu.number_bytes == 4:
        items.append((Method.STAGED, 8, 8))
    if product.rounded and gpu.tensor_cores:
        items += [(Method.TENSOR, 4, 8), (Method.TENSOR, 8, 8)]
    return items


def _sides(needed: int, unit: int) -> list[int]:
    whole = round_up(needed, unit)
    return [side for side in _SIDES if side < whole and side % unit == 0] + [whole]


def _sliced(outline: Tile, product: Product, gpu: Gpu, parts: int) -> Iterator[Tile]:
    """With one slice, which needs no meeting, with as many as there are items and terms for, and with half as many."""
    squares = ceil_div(ceil_div(product.depth, parts), outline.depth)
    most = min(gpu.group // outline.items, squares, _MOST_SLICES)
    for slices in sorted({ceil_div(squares, ceil_div(squares, count)) for count in (1, ceil_div(most, 2), most)}):
        tile = _with_turns(outline._replace(slices=slices), product, gpu, ceil_div(squares, slices))
        if tile:
            yield tile._replace(parts=ceil_div(product.depth, tile.turns * tile.depth))


def _with_turns(tile: Tile, product: Product, gpu: Gpu, squares: int) -> Tile | None:
    """Takes an item's squares of terms in the fewest turns that registers and local memory allow."""
    if tile.is_staged:
        most_steps = min(8, _PRODUCTS_UNROLLED // (RUN * RUN * tile.item_runs))
    else:
        most_steps = max(1, _RUNS_IN_FLIGHT * 4 // gpu.number_bytes // (tile.item_rows + tile.item_columns))
    while most_steps:
        turns = ceil_div(squares, most_steps)
        tile = tile._replace(steps=ceil_div(squares, turns), turns=turns)
        if not tile.is_staged:
            return tile
        fitting = gpu.room // sum(staging.room for staging in tile.staging(product))
        if fitting >= turns:
            return tile._replace(buffers=turns + 1)  # all are filled at the start, so the spare one takes no room
        if fitting >= (3 if most_steps > 1 else 2):
            return tile._replace(buffers=min(fitting, _MOST_BUFFERS))
        most_steps //= 2
    return None
