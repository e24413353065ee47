"""Operations as the kernels read them. The C declarations are generated from the classes here."""

from __future__ import annotations

import math
import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dfa.devices import ops
from dfa.devices.base import Array
from dfa.devices.memory import Tensor, View, ceil_div
from dfa.devices.ops import Frame, Matmul, Op
from dfa.network import Pair

Kind = IntEnum(
    "Kind", "MATMUL GATHER GATHER_IMAGES SCORE COMBINE DROPOUT POOL UNPOOL PERMUTE TRANSPOSE MEET SEND RECEIVE"
)
Finish = IntEnum("Finish", "STORE ACTIVATE ACTIVATE_WITH_SLOPE SCALE OPTIMIZE COPY ADD MULTIPLY")


class Picture(NamedTuple):
    """An image, its pooling cells, the places that an operation visits, and the frame that its output lies in."""

    height: int = 0
    width: int = 0
    cell_height: int = 0
    cell_width: int = 0
    cells_down: int = 0
    cells_across: int = 0
    places_down: int = 0
    places_across: int = 0
    frame_height: int = 0
    frame_width: int = 0
    top: int = 0
    left: int = 0
    step_down: int = 0
    step_across: int = 0

    @staticmethod
    def of(grid: Pair, cell: Pair, frame: Frame, overhang: bool = False) -> Picture:
        cells = grid[0] // cell[0], grid[1] // cell[1]
        places = (ceil_div(grid[0], cell[0]), ceil_div(grid[1], cell[1])) if overhang else cells
        return Picture(*grid, *cell, *cells, *places, *frame.size, *frame.corner, *frame.step)


class Operand(NamedTuple):
    """A matrix within one block. No slots means no operand."""

    offset: int = 0
    stride: int = 0
    slots: int = 0
    slot_size: int = 0

    @staticmethod
    def of(view: View | None) -> Operand:
        if view is None:
            return Operand()
        (block,) = view.blocks()
        return Operand(block.offset, block.stride, view.tensor.slots, view.tensor.slot_size)


class Record(NamedTuple):
    kind: int
    lag: int = 0
    lane: int = 0
    """Which thread runs it, on a CPU."""
    rows: int = 0
    columns: int = 0
    depth: int = 0
    first_row: int = 0
    """Where the rows start within the batch."""
    finish: int = 0
    activation: int = 0
    a_rows: int = 0
    a_depths: int = 0
    """Where the offsets of `a`'s rows and columns start in the tables.

    They make any layout, transposed too, one case.
    """
    a_transposed: int = 0
    b_transposed: int = 0
    state_spacing: int = 0
    next_offset: int = 0
    next_stride: int = 0
    """What a CPU prefetches while it multiplies."""
    first_unit: int = 0
    picture: Picture = Picture()
    out: Operand = Operand()
    a: Operand = Operand()
    b: Operand = Operand()
    start: Operand = Operand()
    side: Operand = Operand()
    """The slopes, the optimizer's factors, the input scaling or the scores."""

    def flat(self) -> tuple[int, ...]:
        return (*self[:-6], *self.picture, *self.out, *self.a, *self.b, *self.start, *self.side)


LAUNCH_FIELDS = (
    "first_op",
    "end_op",
    "batch",
    "first_position",
    "samples",
    "end_position",
    "byte_inputs",
    "first_tick",
    "end_tick",
    "first_step",
    "end_step",
)
pack_launch = struct.Struct(f"{len(LAUNCH_FIELDS)}i").pack


def declarations() -> str:
    types = {
        name: type(value).__name__ if isinstance(value, tuple) else "long"
        for name, value in Record(0)._asdict().items()
    }
    return "\n".join(
        [
            "enum { " + ", ".join(f"{member.name} = {member.value}" for member in (*Kind, *Finish)) + " };",
            *(f"typedef struct {{ long {', '.join(part._fields)}; }} {part.__name__};" for part in (Operand, Picture)),
            "typedef struct { " + " ".join(f"{c_type} {name};" for name, c_type in types.items()) + " } Op;",
            "typedef struct { int " + ", ".join(LAUNCH_FIELDS) + "; } Launch;",
        ]
    )


class Encoder:
    """Turns operations into records, and collects the offset tables that they refer to."""

    def __init__(self, activations: list[str]) -> None:
        self._activations = activations
        self.forget()

    def forget(self) -> None:
        self._tables: list[Array] = [np.zeros(1, np.int32)]
        self._length = 1
        self._starts: dict[Tensor, int] = {}

    def tables(self) -> Array:
        return np.concatenate(self._tables, dtype=np.int32)

    def encode(self, op: Op) -> Record:
        """Kernels say what they read from each field."""
        of = Operand.of
        match op:
            case Matmul():
                return self._matmul(op)
            case ops.Gather(out, scaling):
                return _over(op, Kind.GATHER, out)._replace(a=_sample_columns(scaling), side=of(scaling))
            case ops.GatherImages(out, scaling, image, frame, moves):
                return _over(op, Kind.GATHER_IMAGES, out, len(op.samples))._replace(
                    columns=len(scaling.columns) // math.prod(image),
                    depth=len(out.rows) // len(op.samples) * of(out).stride,
                    picture=Picture.of(image, (1, 1), frame),
                    a=_sample_columns(scaling),
                    b=of(moves),
                    side=of(scaling),
                )
            case ops.Score(outputs, error, scores):
                return _over(op, Kind.SCORE, error)._replace(
                    columns=len(outputs.columns), depth=len(error.columns), a=of(outputs), side=of(scores)
                )
            case ops.Combine(out, source, how):
                return _over(op, Kind.COMBINE, out)._replace(a=of(source), finish=Finish[how.upper()])
            case ops.Dropout(out, slope, key, share, first_unit):
                return _over(op, Kind.DROPOUT, out)._replace(
                    depth=int(share * 2**24), first_unit=first_unit, b=of(key), side=of(slope)
                )
            case ops.Pool(sums, out, kept, activation, trains, grid, cell, frame):
                return _over(op, Kind.POOL, out, len(op.samples))._replace(
                    finish=Finish.ACTIVATE_WITH_SLOPE if trains else Finish.ACTIVATE,
                    activation=self._activations.index(activation),
                    picture=Picture.of(grid, cell, frame),
                    a=of(sums),
                    side=of(kept),
                )
            case ops.Unpool(delta, signal, spread, grid, cell, frame):
                picture = Picture.of(grid, cell, frame, overhang=True)
                return _over(op, Kind.UNPOOL, delta, len(op.samples))._replace(
                    picture=picture, a=of(signal), side=of(spread)
                )
            case ops.Permute(out, source, taps, first, (_, tap_step, column_step)):
                steps = Operand(first, tap_step, 0, column_step)
                return Record(Kind.PERMUTE, op.lag, 0, *source.shape, taps, out=of(out), a=of(source), b=steps)
            case ops.Exchange(place, ring, reader, crowded):
                return Record(
                    Kind.SEND if reader is None else Kind.RECEIVE,
                    op.lag,
                    rows=ring.readers,
                    columns=ring.size,
                    depth=crowded,
                    first_row=0 if reader is None else 1 + reader,
                    out=of(place),
                    start=Operand(ring.counters),
                    side=Operand(ring.messages, 0, ring.slots, ring.size),
                )
        raise AssertionError(op)

    def _matmul(self, op: Matmul) -> Record:
        side: View | None = None
        out, start, activation, spacing = Operand.of(op.out), Operand(), 0, 0
        if op.start:
            start = Operand.of(op.start)
            start = start._replace(stride=0) if len(op.start.rows) == 1 else start
        match op.finish:
            case None:
                finish = Finish.STORE
            case ops.Activate(name, side):
                finish = Finish.ACTIVATE_WITH_SLOPE if side else Finish.ACTIVATE
                activation = self._activations.index(name)
            case ops.Scale():
                finish = Finish.SCALE
            case ops.Optimize(state, side):
                finish = Finish.OPTIMIZE
                spacing = Operand.of(state[0]).offset - out.offset if state else 0
        tensor = op.a.tensor
        table = self._table(tensor)
        rows, columns = table + op.a.rows.start, table + tensor.rows + op.a.columns.start
        return Record(
            Kind.MATMUL,
            op.lag,
            rows=len(op.out.rows),
            columns=len(op.out.columns),
            depth=op.a.shape[1],
            finish=finish,
            activation=activation,
            a_rows=columns if op.a.transposed else rows,
            a_depths=rows if op.a.transposed else columns,
            a_transposed=op.a.transposed,
            b_transposed=op.b.transposed,
            state_spacing=spacing,
            out=out,
            a=Operand(tensor.blocks[0].offset, 0, tensor.slots, tensor.slot_size),
            b=Operand.of(op.b),
            start=start,
            side=Operand.of(side),
        )

    def _table(self, tensor: Tensor) -> int:
        if tensor not in self._starts:
            self._starts[tensor] = self._length
            self._tables += _offsets(tensor)
            self._length += tensor.rows + len(tensor.whole.columns)
        return self._starts[tensor]


def _offsets(tensor: Tensor) -> tuple[Array, Array]:
    """Of each row and each column, from the tensor's first number. Its blocks must share a stride."""
    first, window = tensor.blocks[0], tensor.window
    if not (window and tensor.base):
        columns = [block.offset - first.offset + np.arange(len(block.columns)) for block in tensor.blocks]
        return np.arange(tensor.rows) * first.stride, np.concatenate(columns)
    rows, channels = _offsets(tensor.base)
    pixels = rows.reshape(-1, *window.padded)
    corners = pixels[:, :: window.stride[0], :: window.stride[1]][:, : window.grid[0], : window.grid[1]]
    return corners.ravel(), np.add.outer(channels, pixels[0, : window.kernel[0], : window.kernel[1]]).ravel()


def _sample_columns(scaling: View) -> Operand:
    """The first column to take from a sample, and a sample's length."""
    return Operand(scaling.columns.start, len(scaling.tensor.whole.columns))


def _over(op: ops.RowOp, kind: Kind, out: View, rows: int | None = None) -> Record:
    return Record(
        kind,
        op.lag,
        rows=rows or len(out.rows),
        columns=len(out.columns),
        first_row=op.samples.start,
        out=Operand.of(out),
    )
