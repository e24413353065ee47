"""Cuts operations into pieces that suit a CPU's caches and threads, and orders them.

A thread, or lane, owns some panels of each weight matrix, so those weights stay in its own cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from dfa.devices.memory import LINE, Arena, View, ceil_div, even_parts, round_up, row_stride
from dfa.devices.opencl.records import Encoder, Kind, Operand, Record
from dfa.devices.ops import Activate, Combine, Exchange, Gather, Matmul, Op, Optimize, Scale, Score

DEPTH_BLOCK = 512
"""Rows of a weight panel that are updated and then used for the next batch while they are in the L2 cache."""
PACK_ABOVE = 48
"""The tallest batch whose gradient reads its inputs in place."""
PACKED_NUMBERS = 1 << 16
ROW_TILE = 8
WORTH_SHARING = 40_000
"""Multiply-adds that take about as long as a meeting of the threads."""


@dataclass(frozen=True)
class CpuShape:
    width: int
    """Lanes in a vector."""
    panel: int
    """Vectors across a register tile."""
    itemsize: int
    lanes: int

    @staticmethod
    def of(vector_bytes: int, itemsize: int, lanes: int) -> CpuShape:
        vector_bytes = min(max(vector_bytes, 16), 64)
        # AVX2 has 16 registers. AVX-512 and NEON have 32.
        return CpuShape(vector_bytes // itemsize, 2 if vector_bytes == 32 else 4, itemsize, lanes)

    @cache  # noqa: B019 (a process has a handful of shapes)
    def panels(self, columns: int) -> list[tuple[int, range]]:
        """Each panel's lane and columns. Lanes are cut on cache lines, so that no two write to one."""
        shares = even_parts(range(columns), self.lanes, max(self.width, 64 // self.itemsize))
        return [
            (lane, panel)
            for lane, share in enumerate(shares)
            for panel in even_parts(share, ceil_div(len(share), self.panel * self.width), self.width)
        ]


class Piece(NamedTuple):
    order: tuple[int, int, int]
    """The lane, how many rows of the weights it gets through, and the panel."""
    records: list[Record]


class Planner:
    def __init__(self, shape: CpuShape, encoder: Encoder, arena: Arena) -> None:
        self._shape, self._encoder, self._arena = shape, encoder, arena
        # Each lane's room for transposing. Its pages cost nothing until they are touched.
        widest = max((len(tensor.whole.columns) for tensor in arena.tensors), default=0)
        size = max(4 * PACKED_NUMBERS, (widest + LINE) * shape.panel * shape.width)
        self._scratch = [arena.tensor(1, [size]) for _ in range(shape.lanes)]

    def plan(self, ops: Sequence[Op]) -> list[Record]:
        """Threads meet between groups, unless the first lane has both to itself."""
        groups = [self._records(group) for group in self._groups(ops)]
        shared = [any(record.lane for record in group) for group in groups]
        records = []
        for index, group in enumerate(groups):
            records += group
            if shared[index] or shared[(index + 1) % len(groups)]:
                records.append(Record(Kind.MEET))
        return self._with_prefetches(records)

    def _groups(self, ops: Sequence[Op]) -> list[list[Op]]:
        """Runs of matmuls in which each panel depends only on itself, so that a panel can go through them all."""
        groups: list[list[Op]] = []
        for op in ops:
            if groups and all(self._panelwise(earlier, op) for earlier in groups[-1]):
                groups[-1].append(op)
            else:
                groups.append([op])
        return groups

    def _panelwise(self, first: Op, second: Op) -> bool:
        if not (isinstance(first, Matmul) and isinstance(second, Matmul)) or first.out.shape[1] != second.out.shape[1]:
            return False
        for one, other in (first, second), (second, first):
            read_whole = [other.a, other.b] if other.b.transposed else [other.a]
            if self._row_shares(one) > 1 or any(view.tensor is one.out.tensor for view in read_whole):
                return False
        # A feedback matmul opens a layer's work. Its δ must be whole before the first block of weights needs it.
        return second.a.transposed or second.start is not None

    def _row_shares(self, op: Matmul) -> int:
        """A layer with too few panels for the lanes is also shared out by rows."""
        rows, columns = op.out.shape
        lanes_used = self._shape.panels(columns)[-1][0] + 1
        return self._sharers(rows * op.a.shape[1] * round_up(columns, LINE) // lanes_used, self._shape.lanes // lanes_used)

    @staticmethod
    def _sharers(work: int, lanes: int) -> int:
        return max(1, min(lanes, work // WORTH_SHARING))

    def _records(self, group: list[Op]) -> list[Record]:
        pieces: list[Piece] = []
        for op in group:
            if isinstance(op, Exchange):
                return [self._encoder.encode(op)]
            pieces += self._panels(op) if isinstance(op, Matmul) else self._rows(op)
        pieces.sort(key=lambda piece: piece.order)
        return [record._replace(lane=piece.order[0]) for piece in pieces for record in piece.records]

    def _rows(self, op: Gather | Score | Combine) -> Iterator[Piece]:
        rows, columns = (op.error if isinstance(op, Score) else op.out).shape
        work = rows * round_up(columns, LINE) * (150 if isinstance(op, Score) else 8)
        for lane, share in enumerate(even_parts(range(rows), self._sharers(work, self._shape.lanes))):
            parts: list[Op]
            match op:
                case Gather():
                    parts = [replace(op, out=op.out.cut(share))]
                case Score():
                    parts = [Score(op.outputs.cut(share), op.error.cut(share), op.scores.cut(share), op.lag)]
                case Combine():
                    parts = [
                        replace(op, out=op.out.cut(share, block.columns), source=op.source.cut(share, block.columns))
                        for block in op.out.blocks()
                    ]
            yield Piece((lane, 0, 0), list(map(self._encoder.encode, parts)))

    def _panels(self, op: Matmul) -> Iterator[Piece]:
        rows, columns = op.out.shape
        shares = even_parts(range(rows), self._row_shares(op), ROW_TILE)
        owned: dict[int, list[range]] = {}
        for owner, panel in self._shape.panels(columns):
            owned.setdefault(owner, []).append(panel)
        cut = self._gradient if op.a.transposed else self._forward if op.start else self._feedback
        for owner, panels in owned.items():
            for turn, share in enumerate(shares):
                yield from cut(_cut(op, share, None), owner * len(shares) + turn, panels)

    def _forward(self, op: Matmul, lane: int, panels: list[range]) -> Iterator[Piece]:
        depth = op.a.shape[1]
        for rows in _depth_blocks(depth):
            start = op.start if rows.start == 0 else op.out
            finish = op.finish if rows.stop == depth else None
            block = Matmul(op.out, op.a.cut(None, rows), op.b.cut(rows), start, finish, op.lag)
            for panel in panels:
                yield Piece((lane, rows.stop, panel.start), [self._encoder.encode(_cut(block, None, panel))])

    def _gradient(self, op: Matmul, lane: int, panels: list[range]) -> Iterator[Piece]:
        """Reading a tall batch down its columns overflows the L1 cache, so it is transposed once for all panels."""
        height, batch = op.a.shape
        packs = batch > PACK_ABOVE and len(panels) > 1 and height > 1
        for outer in _depth_blocks(height):
            for rows in even_parts(outer, ceil_div(len(outer) * batch, PACKED_NUMBERS) if packs else 1, 24):
                block = _cut(op, rows, None)
                if packs:
                    packed = self._arena.overlay(self._scratch[lane], len(rows), batch, row_stride(batch))
                    yield Piece((lane, rows.stop, -1), list(_transposes(block.a.T, packed, op.lag)))
                    block = replace(block, a=packed)
                for panel in panels:
                    order = lane, rows.stop if height > 1 else 0, panel.start
                    yield Piece(order, [self._encoder.encode(_cut(block, None, panel))])

    def _feedback(self, op: Matmul, lane: int, panels: list[range]) -> Iterator[Piece]:
        for panel in panels:
            part, packing = _cut(op, None, panel), []
            if part.b.transposed:
                packed = self._arena.overlay(self._scratch[lane], *part.b.shape, round_up(len(panel), self._shape.width))
                packing = list(_transposes(part.b.T, packed, op.lag))
                part = replace(part, b=packed)
            yield Piece((lane, 0, panel.start), [*packing, self._encoder.encode(part)])

    def _with_prefetches(self, records: list[Record]) -> list[Record]:
        """While a matmul runs, it fetches the panel that its lane needs next."""
        following: dict[int, Record] = {}
        for index in [*reversed(range(len(records)))] * 2:
            record = records[index]
            if record.kind != Kind.MATMUL:
                continue
            if record.lane in following:
                ahead = following[record.lane]
                size = ahead.depth * ahead.b.stride * self._shape.itemsize
                turns = ceil_div(record.rows, ROW_TILE) * record.depth
                records[index] = record._replace(next_offset=ahead.b.offset, next_stride=min(64, ceil_div(size, turns)))
            following[record.lane] = record
        return records


def _depth_blocks(rows: int) -> list[range]:
    return even_parts(range(rows), ceil_div(rows, DEPTH_BLOCK), 24)


def _cut(op: Matmul, rows: range | None, columns: range | None) -> Matmul:
    """The matmul that makes one rectangle of the output."""
    finish = op.finish
    match finish:
        case Activate(activation, View() as slope):
            finish = Activate(activation, slope.cut(rows, columns))
        case Scale(by):
            finish = Scale(by.cut(rows, columns))
        case Optimize(state, factors):
            finish = Optimize(tuple(view.cut(rows, columns) for view in state), factors)
    start = op.start and op.start.cut(rows if len(op.start.rows) > 1 else None, columns)
    return Matmul(op.out.cut(rows, columns), op.a.cut(rows), op.b.cut(None, columns), start, finish, op.lag)


def _transposes(source: View, out: View, lag: int) -> Iterator[Record]:
    for block in source.blocks():
        target = Operand.of(out.cut(block.columns))
        origin = Operand.of(source.cut(None, block.columns))
        yield Record(Kind.TRANSPOSE, lag, rows=len(block.columns), columns=len(source.rows), out=target, a=origin)
