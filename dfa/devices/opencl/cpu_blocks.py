"""Cuts a thread's work into blocks that fit a CPU's caches, as the records that the kernel walks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up, row_stride
from dfa.devices.memory import Arena, View
from dfa.devices.opencl import cpu_winograd, records
from dfa.devices.opencl.cpu_pairs import paired_left, paired_right
from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.records import Entry, Operand, Record
from dfa.devices.ops import Gather, Matmul, Op, Optimize, Role

TILE_ROWS = 48
"""A multiple of every tile's height, and of the cache line."""
_GATHERED_BLOCKS = 20
"""Room for a block of `a`, in left blocks. Padding can make its rows sixteen times as long."""
_L3_LEFT_BLOCKS = 64
"""That a thread can count on in the L3 cache. On 2,048-wide layers at batch 4,096, this saved 13% on a Zen 3."""


class Chunk(NamedTuple):
    order: tuple[int, int, int]
    """How many rows of the weights it gets through (-1 if it makes δ), its block of the batch, and its panel."""
    records: list[Record]


class _Turn(NamedTuple):
    op: Op
    chunk: Chunk


class Blocker:
    def __init__(self, shape: CpuShape, encoder: Encoder, arena: Arena, rounds: bool) -> None:
        self._shape, self._encoder, self._profile = shape, encoder, shape.profile
        left_block = shape.profile.left_block
        # Each thread's room for transposing. Its pages cost nothing until they are touched.
        widest = max((len(matrix.whole.columns) for matrix in arena.matrices), default=0)
        size = max(4 * left_block, arena.room, (widest + LINE) * shape.panel * shape.width)
        self._scratch = [arena.matrix(1, [size]) for _ in range(shape.threads)]
        self._gathering = {
            (thread, turned): arena.matrix(1, [_GATHERED_BLOCKS * left_block])
            for thread in range(shape.threads)
            for turned in (False, True)
        }
        self._winograd = [
            cpu_winograd.Winograd(arena.matrix(1, [cpu_winograd.ROOM]), encoder, shape) for _ in self._scratch
        ]
        # For bf16: the same for a left-hand matrix in pairs, and room for a right-hand one.
        words = max(_GATHERED_BLOCKS * left_block, TILE_ROWS * (widest + 8 * LINE))
        self._paired_left = {key: arena.matrix(1, [words]) for key in self._gathering if rounds}
        self._paired_right = [arena.matrix(1, [size]) for _ in self._scratch if rounds]

    def entries(self, ops: Sequence[Op], thread: int) -> list[Entry]:
        """Several matmuls go through their weights once: all are done on a block before any on the next."""
        turns = [_Turn(op, chunk) for op in ops for chunk in self._chunks(op, thread) if chunk.records]
        turns.sort(key=lambda turn: turn.chunk.order)
        for turn, following in pairwise(turns):
            if _shifts_same_weights(turn, following):
                turn.chunk.records[0] = records.Sparse(len(turn.chunk.records) - 1, fuses_next=True)
        return [Entry(record, op.lag) for op, chunk in turns for record in chunk.records]

    def _chunks(self, op: Op, thread: int) -> Iterator[Chunk]:
        if not isinstance(op, Matmul):
            record = self._encoder.encode(op)
            if isinstance(record, records.Score | records.Attention):
                record = record._replace(room=Operand.of(self._scratch[thread]))
            yield Chunk((0, 0, 0), [record])
            return
        if cpu_winograd.suits(op, self._shape):
            yield Chunk((0, 0, 0), list(self._winograd[thread].encode(op)))
            return
        panels = [strip.columns for strip in op.panelled.strips()]
        only_sums = op.role == Role.GRADIENT and not op.finish and not op.last_term
        takes_any_width = (op.role >= Role.SHIFT or only_sums) and op.a.shape[0] == 1 and not op.rounded
        if not takes_any_width:
            panels = [tile for columns in panels for tile in self._shape.tiles(columns)]
        method = {Role.BACKWARD: self._backward, Role.GRADIENT: self._gradient}.get(op.role, self._forward)
        yield from method(op, thread, panels)

    def _forward(self, op: Matmul, thread: int, panels: list[range]) -> Iterator[Chunk]:
        height, depth = op.a.shape
        for terms in [range(depth)] if op.a.matrix.window and height > depth else self._depth_blocks(depth):
            start = op.start if terms.start == 0 else op.out
            finish = op.finish if terms.stop == depth else None
            deep = replace(op, a=op.a.cut(None, terms), b=op.b.cut(terms), start=start, finish=finish)
            is_tall = len(panels) > 1 and height > self._profile.blocked_above and not op.a.matrix.window
            blocked = op.scaling or op.rounded or is_tall
            for rows in self._row_blocks(height, len(terms), op) if blocked else [range(height)]:
                block = deep.cut(rows, None)
                gathered, gathering = self._gathered(block.a, op, thread)
                block, pairing = self._left_paired(replace(block, a=gathered), op, thread)
                yield Chunk((terms.stop, rows.start, -1), [*gathering, *pairing])
                fetches = self._shape.threads > 1 and op.a.matrix.copies == 1 and len(terms) == depth
                for group, made in self._by_panels(block, thread, panels, fetches):
                    yield Chunk((terms.stop, rows.start, group[-1].start), made)  # after its panels' update

    def _gradient(self, op: Matmul, thread: int, panels: list[range]) -> Iterator[Chunk]:
        """A very tall batch is added up in parts that fit the caches. The order of the sum is the same."""
        batch, room = op.a.shape[1], op.finish.room if isinstance(op.finish, Optimize) else op.out
        most = self._profile.pixel_block if op.a.matrix.window else self._profile.batch_block
        parts = even_parts(range(batch), ceil_div(batch, most) if room else 1)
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
            and block_depth > self._profile.packed_above
            and block_depth * op.out.shape[1] > self._profile.packed_vectors * self._shape.width
            and not op.a.matrix.window
        )
        for outer in self._depth_blocks(height):
            for part in self._row_blocks(len(outer), block_depth, op) if packs or op.scaling else [range(len(outer))]:
                rows = outer[part.start : part.stop]
                block = op.cut(rows, None)
                inputs, gathering = self._gathered(block.a.T, op, thread)
                preparing: list[Record] = [*gathering]
                block = replace(block, a=inputs.T)
                if packs:
                    block = replace(block, a=Arena.overlay(self._scratch[thread], len(rows), batch, row_stride(batch)))
                    preparing = [each._replace(turned=True, out=Operand.of(block.a)) for each in gathering]
                    preparing = preparing or _transposes(inputs, block.a)
                reached = rows.stop if height > 1 else 0
                block, pairing = self._left_paired(block, op, thread)
                yield Chunk((reached, turn, -1), preparing + pairing)
                for group, made in self._by_panels(block, thread, panels):
                    yield Chunk((reached, turn, group[0].start), made)

    def _by_panels(
        self, op: Matmul, thread: int, panels: list[range], fetches: bool = False
    ) -> Iterator[tuple[list[range], list[Record]]]:
        """A record for each panel. Where the sparse matmul could do several at once, one more heads them."""
        if op.rounded:
            yield from (([panel], self._with_right_paired(op.cut(None, panel), thread)) for panel in panels)
            return
        matmuls = [self._encoder.matmul(op.cut(None, panel)) for panel in panels]
        matmuls[0] = matmuls[0]._replace(prefetches_a=fetches)
        full, left = self._shape.panel * self._shape.width, op.a.matrix
        skips = (
            self._shape.skips_zeros
            and len(left.strips) == 1
            and not left.window
            and op.a.shape[1] >= self._profile.fewest_sparse_terms
            and all(each.columns <= full for each in matmuls)
        )
        # Of the panels under one head, only the last may be narrow.
        ends = [i + 1 for i, each in enumerate(matmuls) if not each.columns == each.b.stride == full]
        runs = [range(start, stop) for start, stop in pairwise(sorted({0, *ends, len(panels)}))]
        most = self._shape.sparse_panels if skips else 1
        for part in [part for run in runs for part in even_parts(run, ceil_div(len(run), most))]:
            wide = sum(len(panels[index]) for index in part) > 2 * self._shape.width
            head = [records.Sparse(len(part))] if skips and wide else []
            yield panels[part.start : part.stop], [*head, *matmuls[part.start : part.stop]]

    def _gathered(self, samples: View, op: Matmul, thread: int) -> tuple[View, list[records.Gather]]:
        """Where a block of a matmul's `a` can be read, and what puts it there."""
        if not op.scaling:
            return samples, []
        room = Arena.overlay(self._gathering[thread, op.a.transposed], *samples.shape, row_stride(samples.shape[1]))
        rows = range(op.first_sample + samples.rows.start, op.first_sample + samples.rows.stop)
        return room, [self._encoder.gather(Gather(room, op.scaling.cut(None, samples.columns), samples=rows))]

    def _backward(self, op: Matmul, thread: int, panels: list[range]) -> Iterator[Chunk]:
        """Each block of rows transposes `b` again, so the blocks are large: they fit the L3 cache, or bf16's room."""
        height, depth = op.a.shape
        share = 8 if op.rounded else _L3_LEFT_BLOCKS
        for rows in (
            self._row_blocks(height, depth // share + LINE, op) if op.rounded or len(panels) > 1 else [range(height)]
        ):
            block, pairing = self._left_paired(op.cut(rows, None), op, thread)
            yield Chunk((-1, rows.start, -1), pairing)
            for panel in panels:
                part, packing = block.cut(None, panel), []
                if part.b.transposed:
                    stride = round_up(len(panel), self._shape.width)
                    packed = Arena.overlay(self._scratch[thread], *part.b.shape, stride)
                    packing = _transposes(part.b.T, packed)
                    part = replace(part, b=packed)
                yield Chunk((-1, rows.start, panel.start), packing + self._with_right_paired(part, thread))

    def _left_paired(self, block: Matmul, op: Matmul, thread: int) -> tuple[Matmul, list[Record]]:
        """A block of `op` with its `a` ready for bf16, if it is rounded, and what makes that."""
        if not op.rounded:
            return block, []
        words, pairing = paired_left(block.a, self._paired_left[thread, op.a.transposed])
        return replace(block, a=words), pairing

    def _with_right_paired(self, panel: Matmul, thread: int) -> list[Record]:
        words, pairing = paired_right(panel.b, self._paired_right[thread]) if panel.rounded else (panel.b, [])
        return [*pairing, self._encoder.matmul(replace(panel, b=words))]

    def _depth_blocks(self, rows: int) -> list[range]:
        return even_parts(range(rows), ceil_div(rows, self._profile.depth_block), TILE_ROWS)

    def _row_blocks(self, rows: int, depth: int, op: Matmul) -> list[range]:
        block = self._profile.left_block * (2 if op.rounded else 1)  # bf16 takes half the room
        return even_parts(range(rows), ceil_div(rows * depth, block), TILE_ROWS)


def _shifts_same_weights(gradient: _Turn, shift: _Turn) -> bool:
    """Whether a sparse gradient can do the shift too, while the weights that it has stepped are in its registers."""
    if not (isinstance(shift.op, Matmul) and shift.op.role == Role.SHIFT):
        return False
    stepping, shifting = (_under_sparse_head(turn.chunk) for turn in (gradient, shift))
    stepped = [(each.ending.out.offset, each.rows) for each in stepping if each.has_last_term]
    read = [(each.b.offset, each.depth) for each in shifting if each.start.slots]
    return bool(stepped) and stepped == read


def _under_sparse_head(chunk: Chunk) -> list[records.Matmul]:
    head, *rest = chunk.records
    return [each for each in rest if isinstance(each, records.Matmul)] if isinstance(head, records.Sparse) else []


def _transposes(source: View, out: View) -> list[Record]:
    parts = [(out.cut(strip.columns), source.cut(None, strip.columns)) for strip in source.strips()]
    return [records.Transpose(len(to.rows), len(part.rows), Operand.of(to), Operand.of(part)) for to, part in parts]
