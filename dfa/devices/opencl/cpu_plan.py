"""Cuts each thread's work into blocks that fit a CPU's caches, as the records that the kernel walks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up, row_stride
from dfa.devices.memory import Arena, View
from dfa.devices.opencl.cpu_pairs import paired_left, paired_right
from dfa.devices.opencl.cpu_threads import CpuShape, Share, gathers_own_batch, shares, stages
from dfa.devices.opencl.records import Encoder, Finish, Kind, Operand, Record
from dfa.devices.ops import Gather, Matmul, Op, Optimize, Score

DEPTH_BLOCK = 512
"""Rows of a weight panel that are updated and then used for the next batch while they are in the L2 cache."""
LEFT_BLOCK = 1 << 16
"""Numbers of a matmul's `a` that stay in the L2 cache while they meet every panel."""
BATCH_BLOCK, PIXEL_BLOCK = 1024, 256
"""The most terms of a gradient that are added at one go, in a dense layer and in a convolution."""
PACK_ABOVE = 48
"""The tallest batch whose gradient always reads its inputs in place."""
FETCH_A = -1
"""In place of the next panel, a matmul prefetches the rows of `a`: another core has just made some of them."""
FEWEST_SPARSE_TERMS = 8
TILE_ROWS = 48
"""A multiple of every tile's height, and of the cache line."""


class Chunk(NamedTuple):
    order: tuple[int, int, int]
    """How many rows of the weights it gets through (-1 for feedback), its block of the batch, and its panel."""
    records: list[Record]


class Planner:
    def __init__(self, shape: CpuShape, encoder: Encoder, arena: Arena, rounds: bool) -> None:
        self._shape, self._encoder = shape, encoder
        # Each thread's room for transposing. Its pages cost nothing until they are touched.
        widest = max((len(matrix.whole.columns) for matrix in arena.matrices), default=0)
        size = max(4 * LEFT_BLOCK, (widest + LINE) * shape.panel * shape.width)
        self._scratch = [arena.matrix(1, [size]) for _ in range(shape.threads)]
        self._gathering = {
            (thread, turned): arena.matrix(1, [20 * LEFT_BLOCK])
            for thread in range(shape.threads)
            for turned in (False, True)
        }
        # For bf16: the same for a left-hand matrix in pairs, and room for a right-hand one.
        words = max(20 * LEFT_BLOCK, TILE_ROWS * (widest + 8 * LINE))
        self._paired_left = {key: arena.matrix(1, [words]) for key in self._gathering if rounds}
        self._paired_right = [arena.matrix(1, [size]) for _ in self._scratch if rounds]

    def plan(self, ops: Sequence[Op]) -> list[Record]:
        """A thread gathers its own copy of the next batch without waiting for the others to end the last step."""
        own = [op for op in ops if gathers_own_batch(op)]
        records = [record for op in own for record in self._records(shares(op, self._shape))]
        for stage in stages([op for op in ops if op not in own], self._shape):
            records += [Record(Kind.BARRIER), *(record for group in stage for record in self._records(group))]
        if not any(record.thread for record in records):
            records = [record for record in records if record.kind != Kind.BARRIER]
        return self._with_prefetches(records)

    def _records(self, group: list[Share]) -> list[Record]:
        chunks = sorted(
            ((thread, chunk) for thread, op in group for chunk in self._chunks(op, thread)),
            key=lambda p: (p[0], p[1].order),
        )
        runs = [
            [record._replace(thread=thread) for record in chunk.records] for thread, chunk in chunks if chunk.records
        ]
        for run, following in pairwise(runs):
            if _can_fuse(run, following):
                run[0] = run[0]._replace(fuses_next=True)
        return [record for run in runs for record in run]

    def _chunks(self, op: Op, thread: int) -> Iterator[Chunk]:
        if isinstance(op, Matmul):
            op = replace(op, a=Arena.copy_of(op.a, thread))
            panels = [strip.columns for strip in op.panelled.strips()]
            # A lone sample takes any width at once.
            if op.a.shape[0] > 1 or op.a.transposed or op.rounded or not op.start:
                panels = [tile for columns in panels for tile in self._shape.tiles(columns)]
            yield from (self._gradient if op.a.transposed else self._forward if op.start else self._feedback)(
                op, thread, panels
            )
        else:
            record = self._encoder.encode(
                replace(op, out=Arena.copy_of(op.out, thread)) if isinstance(op, Gather) else op
            )
            yield Chunk(
                (0, 0, 0), [record._replace(b=Operand.of(self._scratch[thread])) if isinstance(op, Score) else record]
            )

    def _forward(self, op: Matmul, thread: int, panels: list[range]) -> Iterator[Chunk]:
        height, depth = op.a.shape
        for terms in [range(depth)] if op.a.matrix.window and height > depth else _depth_blocks(depth):
            start = op.start if terms.start == 0 else op.out
            finish = op.finish if terms.stop == depth else None
            deep = replace(op, a=op.a.cut(None, terms), b=op.b.cut(terms), start=start, finish=finish)
            blocked = op.scaling or op.rounded or (len(panels) > 1 and height > 128 and not op.a.matrix.window)
            for rows in _row_blocks(height, len(terms), op) if blocked else [range(height)]:
                block = deep.cut(rows, None)
                gathered, gathering = self._gathered(block.a, op, thread)
                block, pairing = self._left_paired(replace(block, a=gathered), op, thread)
                yield Chunk((terms.stop, rows.start, -1), gathering + pairing)
                fetches = self._shape.threads > 1 and op.a.matrix.copies == 1 and len(terms) == depth
                for group, records in self._by_panels(block, thread, panels, fetches):
                    yield Chunk((terms.stop, rows.start, group[-1].start), records)  # after its panels' update

    def _gradient(self, op: Matmul, thread: int, panels: list[range]) -> Iterator[Chunk]:
        """A very tall batch is added up in parts that fit the caches. The order of the sum is the same."""
        batch, room = op.a.shape[1], op.finish.room if isinstance(op.finish, Optimize) else op.out
        parts = even_parts(
            range(batch), ceil_div(batch, PIXEL_BLOCK if op.a.matrix.window else BATCH_BLOCK) if room else 1
        )
        for turn, rows in enumerate(parts, 1 - len(parts)):
            part = replace(op, a=op.a.cut(None, rows), b=op.b.cut(rows), start=room if rows.start else op.start)
            yield from self._gradient_part(
                replace(part, out=room, finish=None, last_term=None) if turn and room else part,
                thread,
                panels,
                turn,
                len(parts[0]),
            )

    def _gradient_part(
        self, op: Matmul, thread: int, panels: list[range], turn: int, block_depth: int
    ) -> Iterator[Chunk]:
        """Reading a tall batch down its columns overflows the L1 cache, so it is transposed once for all panels."""
        height, batch = op.a.shape
        packs = (
            height > 1
            and block_depth > PACK_ABOVE
            and block_depth * op.out.shape[1] > 64 * 6 * self._shape.width
            and not op.a.matrix.window
        )
        for outer in _depth_blocks(height):
            for part in _row_blocks(len(outer), block_depth, op) if packs or op.scaling else [range(len(outer))]:
                rows = outer[part.start : part.stop]
                block = op.cut(rows, None)
                inputs, preparing = self._gathered(block.a.T, op, thread)
                block = replace(block, a=inputs.T)
                if packs:
                    block = replace(block, a=Arena.overlay(self._scratch[thread], len(rows), batch, row_stride(batch)))
                    turned = [each._replace(kind=Kind.GATHER_TURNED, out=Operand.of(block.a)) for each in preparing]
                    preparing = turned or [*_transposes(inputs, block.a, op.lag)]
                reached = rows.stop if height > 1 else 0
                block, pairing = self._left_paired(block, op, thread)
                yield Chunk((reached, turn, -1), preparing + pairing)
                for group, records in self._by_panels(block, thread, panels):
                    yield Chunk((reached, turn, group[0].start), records)

    def _by_panels(
        self, op: Matmul, thread: int, panels: list[range], fetches: bool = False
    ) -> Iterator[tuple[list[range], list[Record]]]:
        """A record for each panel. Where the sparse matmul could do several at once, one more heads them."""
        if op.rounded:
            yield from (([panel], self._with_right_paired(op.cut(None, panel), thread)) for panel in panels)
            return
        records = [self._encoder.encode(op.cut(None, panel)) for panel in panels]
        if fetches:
            records[0] = records[0]._replace(next_offset=FETCH_A)
        full, left = self._shape.panel * self._shape.width, op.a.matrix
        skips = (
            self._shape.skips_zeros
            and len(left.strips) == 1
            and not left.window
            and op.a.shape[1] >= FEWEST_SPARSE_TERMS
            and all(record.columns <= full for record in records)
        )
        # Of the panels under one head, only the last may be narrow.
        joined = next(
            (i + 1 for i, each in enumerate(records) if not each.columns == each.b.stride == full), len(panels)
        )
        parts = even_parts(range(joined), ceil_div(joined, self._shape.sparse_panels if skips else 1))
        for part in [*parts, *(range(i, i + 1) for i in range(joined, len(panels)))]:
            wide = sum(len(panels[index]) for index in part) > 2 * self._shape.width
            head = [Record(Kind.SPARSE, op.lag, columns=len(part))] if skips and wide else []
            yield panels[part.start : part.stop], head + records[part.start : part.stop]

    def _gathered(self, samples: View, op: Matmul, thread: int) -> tuple[View, list[Record]]:
        """Where a block of a matmul's `a` can be read, and what puts it there."""
        if not op.scaling:
            return samples, []
        room = Arena.overlay(self._gathering[thread, op.a.transposed], *samples.shape, row_stride(samples.shape[1]))
        return room, [
            self._encoder.encode(Gather(room, op.scaling.cut(None, samples.columns), samples=samples.rows, lag=op.lag))
        ]

    def _feedback(self, op: Matmul, thread: int, panels: list[range]) -> Iterator[Chunk]:
        """Each block of rows transposes `b` again, so there are blocks only to fit bf16's room, and they are large."""
        height, depth = op.a.shape
        for rows in _row_blocks(height, depth // 8 + LINE, op) if op.rounded else [range(height)]:
            block, pairing = self._left_paired(op.cut(rows, None), op, thread)
            yield Chunk((-1, rows.start, -1), pairing)
            for panel in panels:
                part, packing = block.cut(None, panel), []
                if part.b.transposed:
                    packed = Arena.overlay(
                        self._scratch[thread], *part.b.shape, round_up(len(panel), self._shape.width)
                    )
                    packing = list(_transposes(part.b.T, packed, op.lag))
                    part = replace(part, b=packed)
                yield Chunk((-1, rows.start, panel.start), packing + self._with_right_paired(part, thread))

    def _left_paired(self, block: Matmul, op: Matmul, thread: int) -> tuple[Matmul, list[Record]]:
        """A block of `op` with its `a` ready for bf16, if it is rounded, and what makes that."""
        if not op.rounded:
            return block, []
        words, records = paired_left(block.a, self._paired_left[thread, op.a.transposed], op.lag)
        return replace(block, a=words), records

    def _with_right_paired(self, panel: Matmul, thread: int) -> list[Record]:
        words, records = (
            paired_right(panel.b, self._paired_right[thread], panel.lag) if panel.rounded else (panel.b, [])
        )
        return [*records, self._encoder.encode(replace(panel, b=words))]

    def _with_prefetches(self, records: list[Record]) -> list[Record]:
        """While a matmul runs, it fetches the panel that its thread needs next."""
        following: dict[int, Record] = {}
        for index in [*reversed(range(len(records)))] * 2:  # twice, since a tick's last matmul precedes its first
            record = records[index]
            if record.kind != Kind.MATMUL:
                continue
            if record.thread in following and record.next_offset != FETCH_A:
                ahead = following[record.thread]
                size = ahead.depth * ahead.b.stride * 64 // self._shape.line
                turns = ceil_div(record.rows, 6) * record.depth
                records[index] = record._replace(next_offset=ahead.b.offset, next_stride=min(64, ceil_div(size, turns)))
            following[record.thread] = record
        return records


def _can_fuse(gradient: list[Record], row: list[Record]) -> bool:
    """Whether a sparse gradient can do the next matmuls too, while the weights that they read are in its registers."""
    return (
        gradient[0].kind == row[0].kind == Kind.SPARSE
        and gradient[1].last_b > 0
        and (row[1].rows, row[1].finish) == (1, Finish.STORE)
        and [(each.out.offset, each.rows) for each in gradient[1:]] == [(each.b.offset, each.depth) for each in row[1:]]
    )


def _depth_blocks(rows: int) -> list[range]:
    return even_parts(range(rows), ceil_div(rows, DEPTH_BLOCK), TILE_ROWS)


def _row_blocks(rows: int, depth: int, op: Matmul) -> list[range]:
    block = 2 * LEFT_BLOCK if op.rounded else LEFT_BLOCK  # bf16 takes half the room
    return even_parts(range(rows), ceil_div(rows * depth, block), TILE_ROWS)


def _transposes(source: View, out: View, lag: int) -> Iterator[Record]:
    for strip in source.strips():
        target = Operand.of(out.cut(strip.columns))
        origin = Operand.of(source.cut(None, strip.columns))
        yield Record(Kind.TRANSPOSE, lag, rows=len(strip.columns), columns=len(source.rows), out=target, a=origin)
