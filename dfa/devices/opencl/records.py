"""Operations as the kernels read them. The C declarations are generated from the classes here."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dfa.devices.base import Array
from dfa.devices.memory import Tensor, View
from dfa.devices.ops import Activate, Combine, Exchange, Gather, Matmul, Op, Optimize, Scale, Score

Kind = IntEnum("Kind", "MATMUL GATHER SCORE COMBINE TRANSPOSE MEET SEND RECEIVE")
Finish = IntEnum("Finish", "STORE ACTIVATE ACTIVATE_WITH_SLOPE SCALE OPTIMIZE COPY ADD MULTIPLY")


class Operand(NamedTuple):
    """A matrix within one block. No slots means no operand."""

    offset: int = 0
    stride: int = 0
    slots: int = 0
    slot_size: int = 0

    @staticmethod
    def of(view: View) -> Operand:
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
    """Where the offsets of `a`'s rows and columns start in the tables. They make any layout, transposed too, one case."""
    a_transposed: int = 0
    b_transposed: int = 0
    state_spacing: int = 0
    next_offset: int = 0
    next_stride: int = 0
    """What a CPU prefetches while it multiplies."""
    out: Operand = Operand()
    a: Operand = Operand()
    b: Operand = Operand()
    start: Operand = Operand()
    side: Operand = Operand()
    """The slopes, the optimizer's factors, the input scaling or the scores."""

    def flat(self) -> tuple[int, ...]:
        return (*self[:-5], *self.out, *self.a, *self.b, *self.start, *self.side)  # type: ignore[arg-type]


LAUNCH_FIELDS = (
    "first_op",
    "end_op",
    "batch",
    "samples",
    "byte_inputs",
    "first_tick",
    "end_tick",
    "first_step",
    "end_step",
)
pack_launch = struct.Struct(f"{len(LAUNCH_FIELDS)}i").pack


def declarations() -> str:
    types = {name: "Operand" if isinstance(value, Operand) else "long" for name, value in Record(0)._asdict().items()}
    return "\n".join(
        [
            "enum { " + ", ".join(f"{member.name} = {member.value}" for member in (*Kind, *Finish)) + " };",
            "typedef struct { long " + ", ".join(Operand._fields) + "; } Operand;",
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
        match op:
            case Matmul():
                return self._matmul(op)
            case Gather(out, scaling):
                return _over(out, Kind.GATHER, op.lag)._replace(
                    first_row=op.first_row + out.rows.start,
                    a=Operand(scaling.columns.start, len(scaling.tensor.whole.columns)),
                    side=Operand.of(scaling),
                )
            case Score(outputs, error, scores):
                return _over(error, Kind.SCORE, op.lag)._replace(a=Operand.of(outputs), side=Operand.of(scores))
            case Combine(out, source, how):
                return _over(out, Kind.COMBINE, op.lag)._replace(a=Operand.of(source), finish=Finish[how.upper()])
            case Exchange(place, ring, reader, crowded):
                return Record(
                    Kind.SEND if reader is None else Kind.RECEIVE,
                    op.lag,
                    rows=ring.readers,
                    columns=ring.size,
                    depth=crowded,
                    first_row=0 if reader is None else 1 + reader,
                    out=Operand.of(place),
                    start=Operand(ring.counters),
                    side=Operand(ring.messages, 0, ring.slots, ring.size),
                )

    def _matmul(self, op: Matmul) -> Record:
        out, start, side, activation, spacing = Operand.of(op.out), Operand(), None, 0, 0
        if op.start:
            start = Operand.of(op.start)
            start = start._replace(stride=0) if len(op.start.rows) == 1 else start
        match op.finish:
            case None:
                finish = Finish.STORE
            case Activate(name, side):
                finish = Finish.ACTIVATE_WITH_SLOPE if side else Finish.ACTIVATE
                activation = self._activations.index(name)
            case Scale():
                finish = Finish.SCALE
            case Optimize(state, side):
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
            side=Operand.of(side) if side else Operand(),
        )

    def _table(self, tensor: Tensor) -> int:
        """The offset of each row, then of each column. The tensor's blocks must share a stride."""
        if tensor not in self._starts:
            first = tensor.blocks[0]
            self._starts[tensor] = self._length
            self._tables.append(np.arange(tensor.rows) * first.stride)
            self._tables += [block.offset - first.offset + np.arange(len(block.columns)) for block in tensor.blocks]
            self._length += tensor.rows + len(tensor.whole.columns)
        return self._starts[tensor]


def _over(out: View, kind: Kind, lag: int) -> Record:
    return Record(
        kind, lag, rows=len(out.rows), columns=len(out.columns), first_row=out.rows.start, out=Operand.of(out)
    )
