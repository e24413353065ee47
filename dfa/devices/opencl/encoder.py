"""Turns operations into records, and collects what those refer to: offset tables, and formulas to compile."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dfa.basics.parts import LINE
from dfa.devices import ops
from dfa.devices.memory import View
from dfa.devices.opencl import records
from dfa.devices.opencl.offsets import Tables, offsets, runs
from dfa.devices.opencl.records import Ending, Finish, Input, Operand, Picture, Record
from dfa.formulas.activations import BUILT_IN, NEVER_FALLING
from dfa.formulas.stored import Formula
from dfa.formulas.traced import Formulas
from dfa.graph.images import Frame, Pooling

FUNCTION_NAMES = list(ops.ELEMENTWISE_FUNCTIONS)
BASIC_FUNCTIONS = "copy", "add", "multiply"
"""Those that the built-in blocks use. The rest, and the other tensor operations, are compiled only if wanted."""
of = Operand.of


class Wants(NamedTuple):
    """What a program must be compiled with, besides the dense matmuls."""

    activations: tuple[Formula, ...] = ()
    """Records number them in this order. The first has the fastest epilogue."""
    images: bool = False
    tensors: bool = False
    trains: bool = False
    """Whether it scores, or steps weights."""


class Encoder:
    def __init__(self, formulas: Formulas, dtype: DTypeLike) -> None:
        activations = [*formulas.activations, BUILT_IN["identity"]] if formulas.images else formulas.activations
        self.wants = Wants(tuple(dict.fromkeys(activations)), formulas.images, formulas.for_tensors, formulas.trains)
        """Records may add to these."""
        self.tables = Tables()
        self._smoothing = np.array(formulas.smoothing, dtype).view(f"i{np.dtype(dtype).itemsize}").tolist()

    def encode(self, op: ops.Op) -> Record:
        if isinstance(op, ops.Pool | ops.Unpool | ops.AddWinners | ops.Permute):
            self.wants = self.wants._replace(images=True)
        match op:
            case ops.Matmul():
                return self.matmul(op)
            case ops.Gather():
                return self.gather(op)
            case ops.GatherImages(out, scaling, image, frame, moves):
                images, channels = len(op.samples), len(scaling.columns) // math.prod(image)
                size, picture = len(out.rows) // images * of(out).stride, Picture.of(Pooling(image, (1, 1), frame))
                return records.GatherImages(
                    images, channels, op.samples.start, size, picture, of(out), of(scaling), of(moves)
                )
            case ops.Score(outputs, error, scores, positions):
                self.wants = self.wants._replace(trains=True)
                (kept, spread), views = self._smoothing, (of(outputs), of(error), of(scores))
                layout = *outputs.shape, len(error.columns), op.samples.start, positions
                return records.Score(*layout, kept, spread, *views)
            case ops.Dropout(out, slope, key, _, first_unit):
                return records.Dropout(*out.shape, op.first_row, first_unit, op.dropped, of(out), of(slope), of(key))
            case ops.Pool(sums, out, slopes, winners, pooling):
                activation, rises = self._activation(pooling.activation), pooling.activation in NEVER_FALLING
                operands = of(out), of(sums), of(slopes), of(winners)
                return records.Pool(
                    len(op.samples), len(out.columns), activation, rises, op.only_frames, Picture.of(pooling), *operands
                )
            case ops.Unpool(out, delta, winners, pooling):
                operands_ = of(out), of(delta), of(winners)
                return records.Unpool(len(op.samples), len(out.columns), Picture.of(pooling), *operands_)
            case ops.AddWinners():
                return self._add_winners(op)
            case ops.FinishWinners(out, sums, patches, finish):
                places = self.tables.find(runs, patches)[1] + out.rows.start
                return records.FinishWinners(*out.shape, places, self.ending(out, finish), of(sums))
            case ops.SpreadWinners(out, room, delta, winners, weights, window, pooling):
                picture = Picture.of(pooling._replace(frame=Frame(window.padded, step=window.stride)))
                sizes = len(op.samples), len(delta.columns), *window.kernel, *window.padding
                return records.SpreadWinners(*sizes, picture, of(out), of(room), of(delta), of(winners), of(weights))
            case ops.Permute(out, source, taps, first, tap_step, column_step):
                return records.Permute(*source.shape, taps, first, tap_step, column_step, of(out), of(source))
            case ops.Exchange(place, ring, reader, ranks_a_core):
                party = 0 if reader is None else 1 + reader
                return records.Exchange(
                    party, ring.readers, ranks_a_core, ring.counters, ring.messages, ring.slots, ring.size, of(place)
                )
            case ops.Elementwise():
                return self._elementwise(op)
        self.wants = self.wants._replace(tensors=True)
        return _tensor_record(op)

    def matmul(self, op: ops.Matmul) -> records.Matmul:
        a, a_rows, a_depths = self.left(op.a)
        last_a, last_b = (of(view).offset for view in op.last_term or (None, None))
        return records.Matmul(
            *op.out.shape,
            depth=op.a.shape[1],
            ending=self.ending(op.out, op.finish),
            a=a,
            a_rows=a_rows,
            a_depths=a_depths,
            b=of(op.b),
            start=of(op.start)._replace(stride=0) if op.start and len(op.start.rows) == 1 else of(op.start),
            paired=op.rounded,
            has_last_term=op.last_term is not None,
            last_a=last_a,
            last_b=last_b,
        )

    def left(self, a: View) -> tuple[Operand, int, int]:
        """A left-hand matrix, with where the offsets of its rows and of its terms start in the tables."""
        first_row, first_column = self.tables.find(offsets, a.matrix)
        rows, columns = first_row + a.rows.start, first_column + a.columns.start
        return (_through_tables(a), columns, rows) if a.transposed else (_through_tables(a), rows, columns)

    def gather(self, op: ops.Gather) -> records.Gather:
        first, length = op.scaling.columns.start, len(op.scaling.matrix.whole.columns)
        return records.Gather(*op.out.shape, op.samples.start, first, length, of(op.out), of(op.scaling))

    def ending(self, out: View, finish: ops.Epilogue | None) -> Ending:
        match finish:
            case ops.Activate(formula, slope):
                how = Finish.ACTIVATE_WITH_SLOPE if slope else Finish.ACTIVATE
                return Ending(of(out), how, self._activation(formula), of(slope))
            case ops.Scale():
                return Ending(of(out), Finish.SCALE)
            case ops.Optimize(state, factors):
                self.wants = self.wants._replace(trains=True)
                spacing = of(state[0]).offset - of(out).offset if state else 0
                return Ending(of(out), Finish.OPTIMIZE, side=of(factors), state_spacing=spacing)
        return Ending(of(out))

    def _activation(self, formula: Formula) -> int:
        if formula not in self.wants.activations:
            self.wants = self.wants._replace(activations=(*self.wants.activations, formula))
        return self.wants.activations.index(formula)

    def _add_winners(self, op: ops.AddWinners) -> records.AddWinners:
        starts, places = self.tables.find(runs, op.patches.matrix)
        return records.AddWinners(
            *op.delta.shape,
            depth=(places - starts) * LINE,
            fresh=op.fresh,
            image_cells=math.prod(op.pooling.cells),
            image_places=math.prod(op.pooling.grid),
            corners=self.tables.find(offsets, op.patches.matrix)[0] + op.patches.rows.start,
            starts=starts,
            sums=of(op.sums),
            images=_through_tables(op.patches),
            delta=of(op.delta),
            winners=of(op.winners),
        )

    def _elementwise(self, op: ops.Elementwise) -> records.Elementwise:
        if op.function not in BASIC_FUNCTIONS:
            self.wants = self.wants._replace(tensors=True)
        # The kernel reads three inputs, so the last stands in for any that the function lacks.
        a, b, c = (_input(view, op) for view in (*op.inputs, op.inputs[-1], op.inputs[-1])[:3])
        function = FUNCTION_NAMES.index(op.function)
        return records.Elementwise(
            *op.out.shape, op.height(op.out), function, op.out.has_spare_lanes, of(op.out), a, b, c
        )


def _tensor_record(op: ops.Op) -> Record:
    match op:
        case ops.Attention(out, packed, cotangent, (_, causal), some):
            shape = len(op.samples), op.height(out), op.width, op.head_size
            return records.Attention(*shape, some.start, some.stop, causal, of(out), of(packed), of(cotangent))
        case ops.Reduce(out, source, how, along_rows):
            depth = len(source.columns) if along_rows else len(source.rows) // len(out.rows)
            return records.Reduce(*out.shape, depth, how == "sum", along_rows, of(out), of(source))
        case ops.Take(out, source, rows, columns):
            inputs = _input(source, op), _input(rows, op), _input(columns, op) if columns else Input()
            return records.Take(*out.shape, op.height(out), op.height(source), of(out), *inputs)
        case ops.ScatterAdd(out, source, rows):
            sizes = len(op.samples), len(out.columns), op.height(source), op.height(out)
            return records.ScatterAdd(*sizes, of(out), of(source), _input(rows, op))
    raise AssertionError(op)


def _input(view: View, op: ops.RowOp) -> Input:
    return Input(of(view), 0 if view.shared else op.height(view), op.height(view) > 1, len(view.columns) > 1)


def _through_tables(view: View) -> Operand:
    matrix = view.matrix
    return Operand(matrix.strips[0].offset, 0, matrix.slots, matrix.slot_size)
