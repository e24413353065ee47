"""Operations as the kernels read them. The C declarations are generated from the classes here."""

from __future__ import annotations

import math
import struct
from enum import IntEnum
from typing import NamedTuple

from dfa.basics.parts import LINE
from dfa.devices import ops
from dfa.devices.memory import View
from dfa.devices.opencl.offsets import Tables, offsets, runs
from dfa.devices.ops import Frame, Matmul, Op
from dfa.network import Pair

Kind = IntEnum(
    "Kind",
    "MATMUL SPARSE GATHER GATHER_TURNED GATHER_IMAGES SCORE COMBINE DROPOUT POOL UNPOOL ADD_WINNERS SETTLE "
    "PERMUTE TRANSPOSE PAIR_DOWN PAIR_ALONG BARRIER SEND RECEIVE ELEMENTWISE REDUCE_DOWN REDUCE_ALONG TAKE SCATTER_ADD",
)
Finish = IntEnum("Finish", "STORE ACTIVATE ACTIVATE_WITH_SLOPE SCALE OPTIMIZE COPY ADD MULTIPLY")

FUNCTION_NAMES = list(ops.ELEMENTWISE_FUNCTIONS)


class Picture(NamedTuple):
    """An image, its pooling cells, and the frame that its output lies in."""

    height: int = 0
    width: int = 0
    cell_height: int = 0
    cell_width: int = 0
    cells_down: int = 0
    cells_across: int = 0
    frame_height: int = 0
    frame_width: int = 0
    top: int = 0
    left: int = 0
    step_down: int = 0
    step_across: int = 0

    @staticmethod
    def of(grid: Pair, cell: Pair, frame: Frame) -> Picture:
        cells = grid[0] // cell[0], grid[1] // cell[1]
        return Picture(*grid, *cell, *cells, *frame.size, *frame.corner, *frame.step)


class Operand(NamedTuple):
    """A matrix within one strip. No slots means no operand."""

    offset: int = 0
    stride: int = 0
    slots: int = 0
    slot_size: int = 0

    @staticmethod
    def of(view: View | None) -> Operand:
        if view is None:
            return Operand()
        (strip,) = view.strips()
        return Operand(strip.offset, strip.stride, view.matrix.slots, view.matrix.slot_size)


class Record(NamedTuple):
    kind: int
    lag: int = 0
    thread: int = 0
    """Which thread runs it, on a CPU."""
    rows: int = 0
    columns: int = 0
    depth: int = 0
    """The terms of each sum, in a matmul or a gradient."""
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
    paired: int = 0
    """Whether `a` and `b` hold pairs of bf16 numbers."""
    last_a: int = 0
    last_b: int = 0
    """Where the column and the row of a matmul's last term start, if it has one."""
    state_spacing: int = 0
    next_offset: int = 0
    next_stride: int = 0
    """What a CPU prefetches while it multiplies."""
    fuses_next: int = 0
    """SPARSE: whether it also does the next head's matmuls, while their weights are in its registers."""
    first_unit: int = 0
    """DROPOUT and PAIR_ALONG: the first column's place in its whole."""
    dropped: int = 0
    """DROPOUT: how many of every 2²⁴ draws."""
    error_width: int = 0
    """SCORE: the outputs, or twice as many if the rule has a signal of its own."""
    image_size: int = 0
    """GATHER_IMAGES: numbers from one framed image to the next."""
    taps: int = 0
    """PERMUTE: a kernel's height times its width."""
    crowded: int = 0
    """SEND and RECEIVE: whether ranks share cores."""
    function: int = 0
    """ELEMENTWISE and the reductions: its place in `FUNCTION_NAMES`."""
    repeats: int = 0
    """ELEMENTWISE and TAKE: a bit for each of `a`, `b` and `start` that has one column."""
    height: int = 0
    """TAKE and SCATTER_ADD: the rows that an index chooses among."""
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
    "only_tick",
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
        self.tables = Tables()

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
                    image_size=len(out.rows) // len(op.samples) * of(out).stride,
                    picture=Picture.of(image, (1, 1), frame),
                    a=_sample_columns(scaling),
                    b=of(moves),
                    side=of(scaling),
                )
            case ops.Score(outputs, error, scores):
                return _over(op, Kind.SCORE, error)._replace(
                    columns=len(outputs.columns), error_width=len(error.columns), a=of(outputs), side=of(scores)
                )
            case ops.Combine(out, source, how):
                return _over(op, Kind.COMBINE, out)._replace(a=of(source), finish=Finish[how.upper()])
            case ops.Dropout(out, slope, key, share, first_unit):
                return _over(op, Kind.DROPOUT, out)._replace(
                    dropped=int(share * 2**24), first_unit=first_unit, b=of(key), side=of(slope)
                )
            case ops.Pool(sums, out, kept, slopes, winners, activation, grid, cell, frame):
                return _over(op, Kind.POOL, out, len(op.samples))._replace(
                    activation=self._activations.index(activation),
                    picture=Picture.of(grid, cell, frame),
                    a=of(sums),
                    b=of(winners),
                    start=of(slopes),
                    side=of(kept),
                )
            case ops.Unpool(out, delta, winners, grid, cell, frame):
                return _over(op, Kind.UNPOOL, out, len(op.samples))._replace(
                    picture=Picture.of(grid, cell, frame), a=of(delta), b=of(winners)
                )
            case ops.AddWinners():
                return self._add_winners(op)
            case ops.Settle(out, sums, patches, finish):
                places = self.tables.find(runs, patches)[1] + out.rows.start
                return self._finished(Kind.SETTLE, op.lag, out, finish)._replace(a=of(sums), a_rows=places)
            case ops.Permute(out, source, taps, first, (_, tap_step, column_step)):
                steps = Operand(first, tap_step, 0, column_step)
                return Record(Kind.PERMUTE, op.lag, 0, *source.shape, taps=taps, out=of(out), a=of(source), b=steps)
            case ops.Exchange(place, ring, reader, crowded):
                return Record(
                    Kind.SEND if reader is None else Kind.RECEIVE,
                    op.lag,
                    rows=ring.readers,
                    columns=ring.size,
                    crowded=crowded,
                    first_row=0 if reader is None else 1 + reader,
                    out=of(place),
                    start=Operand(ring.counters),
                    side=Operand(ring.messages, 0, ring.slots, ring.size),
                )
            case ops.Elementwise(out, function, inputs):
                # The kernel reads three inputs, so the last stands in for any that the function lacks.
                a, b, third = (*inputs, inputs[-1], inputs[-1])[:3]
                record = _with_repeating(_over(op, Kind.ELEMENTWISE, out), a, b, third)
                return record._replace(function=FUNCTION_NAMES.index(function))
            case ops.Reduce(out, source, how, along_rows):
                return _over(op, Kind.REDUCE_ALONG if along_rows else Kind.REDUCE_DOWN, out)._replace(
                    depth=len(source.columns) if along_rows else len(source.rows) // len(out.rows),
                    function=FUNCTION_NAMES.index("add" if how == "sum" else "maximum"),
                    a=of(source),
                )
            case ops.Take(out, source, rows, columns):
                record = _with_repeating(_over(op, Kind.TAKE, out), None, rows, columns)
                return record._replace(a=of(source), height=len(source.rows))
            case ops.ScatterAdd(out, source, rows):
                record = Record(Kind.SCATTER_ADD, op.lag, rows=1, columns=len(out.columns), depth=len(source.rows))
                return record._replace(height=len(out.rows), out=of(out), a=of(source), b=of(rows))
        raise AssertionError(op)

    def _matmul(self, op: Matmul) -> Record:
        start = Operand.of(op.start)
        first_row, first_column = self.tables.find(offsets, op.a.matrix)
        rows, columns = first_row + op.a.rows.start, first_column + op.a.columns.start
        last_a, last_b = (Operand.of(view).offset for view in op.last_term or (None, None))
        return self._finished(Kind.MATMUL, op.lag, op.out, op.finish)._replace(
            depth=op.a.shape[1],
            a_rows=columns if op.a.transposed else rows,
            a_depths=rows if op.a.transposed else columns,
            a_transposed=op.a.transposed,
            b_transposed=op.b.transposed,
            paired=op.rounded,
            last_a=last_a,
            last_b=last_b,
            a=_through_tables(op.a),
            b=Operand.of(op.b),
            start=start._replace(stride=0) if op.start and len(op.start.rows) == 1 else start,
        )

    def _finished(self, kind: Kind, lag: int, out: View, finish: ops.Epilogue | None) -> Record:
        """A record with its output and epilogue."""
        record = Record(kind, lag, 0, *out.shape, finish=Finish.STORE, out=Operand.of(out))
        match finish:
            case ops.Activate(name, slope):
                how = Finish.ACTIVATE_WITH_SLOPE if slope else Finish.ACTIVATE
                return record._replace(finish=how, activation=self._activations.index(name), side=Operand.of(slope))
            case ops.Scale():
                return record._replace(finish=Finish.SCALE)
            case ops.Optimize(state, factors):
                spacing = Operand.of(state[0]).offset - record.out.offset if state else 0
                return record._replace(finish=Finish.OPTIMIZE, state_spacing=spacing, side=Operand.of(factors))
        return record

    def _add_winners(self, op: ops.AddWinners) -> Record:
        patches = op.patches.matrix
        assert patches.window
        starts, places = self.tables.find(runs, patches)
        return Record(
            Kind.ADD_WINNERS,
            op.lag,
            rows=len(op.delta.rows),
            columns=len(op.delta.columns),
            depth=(places - starts) * LINE,
            finish=Finish.STORE if op.fresh else Finish.ADD,
            a_rows=self.tables.find(offsets, patches)[0] + op.patches.rows.start,
            a_depths=starts,
            picture=Picture.of(patches.window.grid, patches.window.pool, Frame((0, 0))),
            out=Operand.of(op.sums),
            a=_through_tables(op.patches),
            b=Operand.of(op.delta),
            side=Operand.of(op.winners),
        )


def _with_repeating(record: Record, *views: View | None) -> Record:
    """With these as `a`, `b` and `start`. One that has a single row, or a single column, repeats it."""
    a, b, start = (
        Operand.of(view)._replace(stride=0) if view and len(view.rows) == 1 else Operand.of(view) for view in views
    )
    repeats = sum(1 << place for place, view in enumerate(views) if view and len(view.columns) == 1)
    return record._replace(a=a, b=b, start=start, repeats=repeats)


def _through_tables(view: View) -> Operand:
    matrix = view.matrix
    return Operand(matrix.strips[0].offset, 0, matrix.slots, matrix.slot_size)


def _sample_columns(scaling: View) -> Operand:
    """The first column to take from a sample, and a sample's length."""
    return Operand(scaling.columns.start, len(scaling.matrix.whole.columns))


def _over(op: ops.RowOp, kind: Kind, out: View, rows: int | None = None) -> Record:
    return Record(
        kind,
        op.lag,
        rows=rows or len(out.rows),
        columns=len(out.columns),
        first_row=op.samples.start,
        out=Operand.of(out),
    )
