"""Fuses operations on rows, such as a normalisation's, into one routine that keeps each row in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dfa.basics.parts import ceil_div, power_of_two
from dfa.devices import ops
from dfa.devices.memory import View
from dfa.devices.opencl.encoder import FUNCTION_NAMES
from dfa.devices.opencl.gpu_costs import ENTRIES, NANOSECONDS_A_BYTE
from dfa.devices.opencl.gpu_layout import RUN, Addressing, Axis, addressing
from dfa.devices.opencl.gpu_routines import offset_parameters
from dfa.devices.opencl.gpu_stages import Node
from dfa.devices.opencl.gpu_tiles import WARP, Gpu
from dfa.devices.opencl.gpu_work import Call, Work
from dfa.devices.opencl.records import Operand
from dfa.devices.opencl.source import kernel_text
from dfa.graph.images import Pooling

_USUAL_RUNS, _MOST_RUNS = 4, 8
"""Of one value, that an item holds."""
_RUNS_IN_FLIGHT = 24
"""Of all the values that an item reads, as its registers allow."""


class RowsRoutine(NamedTuple):
    """The head comment of gpu_rows.cl explains these."""

    rows: int
    columns: int
    job_size: int
    lanes: int
    runs_each: int
    at_once: int
    matrices: tuple[Addressing, ...]
    steps: tuple[str, ...]

    def template(self) -> str:
        return kernel_text("gpu_rows.cl")

    def room(self, gpu: Gpu) -> int:
        return gpu.group // RUN

    def constants(self, gpu: Gpu) -> dict[str, object]:
        own = {name.upper(): value for name, value in self._asdict().items()}
        return own | {"STEPS": " ".join(self.steps), "OFFSETS": offset_parameters(len(self.matrices))}


class _Input(NamedTuple):
    view: View
    sample_rows: int
    """Of the operation's output. It is 0 if each row reads the row of the same number."""
    height: int = 0
    """The rows that one sample sees."""


def fusable_rows(op: ops.Op, gpu: Gpu) -> int:
    """Its rows, if it can be part of such a routine. Otherwise 0."""
    along_rows = isinstance(op, ops.Reduce) and op.along_rows
    if not (isinstance(op, ops.Elementwise) or along_rows or (isinstance(op, ops.Pool) and op.only_frames)):
        return 0
    rows, columns = _shape(op)
    return rows if columns <= gpu.group * _MOST_RUNS * RUN else 0


def fused_runs(nodes: Sequence[Node], gpu: Gpu) -> Iterator[list[Node]]:
    """Cuts some neighbouring links of a chain into those that can share a routine."""
    run: list[Node] = []
    for node in nodes:
        if run and not _may_join(run, node, gpu):
            yield run
            run = []
        run.append(node)
    yield run


def rows_work(nodes: Sequence[Node], rows_a_job: int, gpu: Gpu) -> Work:
    rows, columns = max(_shape(node.op) for node in nodes)
    program = _Program(nodes, rows, columns)
    lanes, runs = _lanes_and_runs(columns, gpu)
    passes = ceil_div(rows_a_job, gpu.group // lanes)
    at_once = max(1, min(passes, _USUAL_RUNS * 2 // runs, _RUNS_IN_FLIGHT // (runs * len(program.reads))))
    matrices = tuple(matrix.covered(0, lanes * runs * RUN) for matrix, _ in program.matrices)
    routine = RowsRoutine(rows, columns, rows_a_job, lanes, runs, at_once, matrices, tuple(program.steps))
    call = Call(routine, tuple(nodes), tuple(offset for _, offset in program.matrices))
    moved = rows_a_job * columns * len(matrices) * gpu.number_bytes
    return Work(
        [call], ceil_div(rows, rows_a_job), 2 * ENTRIES * ceil_div(passes, at_once) + moved * NANOSECONDS_A_BYTE
    )


def _shape(op: ops.Op) -> tuple[int, int]:
    return op.out.shape if isinstance(op, ops.Elementwise) else op.reads()[0].shape


def _lanes_and_runs(columns: int, gpu: Gpu) -> tuple[int, int]:
    """A row stays within a warp if it can, since a warp adds up without a barrier."""
    runs = ceil_div(columns, RUN)
    lanes = min(power_of_two(runs), gpu.group, max(WARP, power_of_two(ceil_div(runs, _USUAL_RUNS))))
    return lanes, ceil_div(runs, lanes)


def _inputs(op: ops.Op) -> list[_Input]:
    if not isinstance(op, ops.Elementwise):
        return [_Input(op.reads()[0], 0)]
    return [
        _Input(view._replace(shared=False), 0)
        if len(view.rows) == len(op.out.rows)
        else _Input(view, op.height(op.out), op.height(view))
        for view in op.inputs
    ]


def _output(op: ops.Op) -> View:
    return op.writes()[0]._replace(shared=False)


def _may_join(run: Sequence[Node], node: Node, gpu: Gpu) -> bool:
    """An item must own the same entries throughout. So views that overlap must be equal, if one is written."""
    if (node.op.lag, node.ahead) != (run[0].op.lag, run[0].ahead):
        return False
    every = [each.op for each in (*run, node)]
    widths = {_shape(op)[1] for op in every}
    if len(widths - {1}) > 1 or any(isinstance(op, ops.Reduce) and _shape(op)[1] < max(widths) for op in every):
        return False
    read = {source for op in every for source in _inputs(op)}
    written = {_output(op) for op in every}
    fetched = [source for source in read if source.view not in written and len(source.view.columns) > 1]
    if len(fetched) * _lanes_and_runs(max(widths), gpu)[1] > _RUNS_IN_FLIGHT:
        return False
    touched = written | {source.view for source in read}
    return not any(
        view != out and view.matrix is out.matrix and view.overlaps(out) for view in touched for out in written
    )


class _Program:
    """All reads come first, so that their waits overlap. Only results that others need are written."""

    def __init__(self, nodes: Sequence[Node], rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        self.matrices: list[tuple[Addressing, int]] = []
        """Each with where it begins."""
        self.reads: dict[_Input, str] = {}
        self._values: dict[_Input, str] = {}
        self.steps: list[str] = []
        work = [self._work(node.op, f"made_{place}") for place, node in enumerate(nodes)]
        results = {_output(node.op): node for node in nodes}
        numbers = {node.number for node in nodes}
        kept = {view: node for view, node in results.items() if node.readers is None or node.readers - numbers}
        if any(_Input(view, 0) in self.reads and len(view.columns) < columns for view in kept):
            self.steps.append("sync_group();")  # one lane will overwrite what all of the row's lanes read
        self.steps += work
        for view, node in kept.items():
            pooling = node.op.pooling if isinstance(node.op, ops.Pool) else None
            self.steps.append(f"WRITE({self._values[_Input(view, 0)]}, {self._written(view, pooling)})")

    def _work(self, op: ops.Op, name: str) -> str:
        inputs = [self._values.get(source) or self._read(source) for source in _inputs(op)]
        self._values[_Input(_output(op), 0)] = name
        if isinstance(op, ops.Reduce):
            return f"TOTAL({name}, {op.how == 'sum':d}, {inputs[0]})"
        function = FUNCTION_NAMES.index(op.function if isinstance(op, ops.Elementwise) else "copy")
        return f"APPLY({name}, {function}, {', '.join((inputs * 3)[:3])})"

    def _read(self, source: _Input) -> str:
        (view, sample_rows, height), operand = source, Operand.of(source.view)
        rows = Axis.strided(self._rows, operand.stride)
        if sample_rows:
            steps = operand.stride if height > 1 else 0, 0 if view.shared else height * operand.stride, 0
            rows = Axis(self._rows, 0, sample_rows, self._rows, steps)
        columns = Axis.strided(self._columns, int(len(view.columns) == self._columns))
        name = self._values[source] = self.reads[source] = f"read_{len(self.reads)}"
        self.steps.append(f"READ({name}, {self._added(rows, columns, operand)})")
        return name

    def _written(self, view: View, pooling: Pooling | None) -> int:
        operand = Operand.of(view)
        rows = Axis.strided(self._rows, operand.stride)
        if pooling:
            (height, width), frame = pooling.grid, pooling.frame
            pixel, line = operand.stride, operand.stride * frame.size[1]
            rows = Axis(
                self._rows, 0, width, height, (pixel * frame.step[1], line * frame.step[0], line * frame.size[0])
            )
            operand = operand._replace(offset=operand.offset + frame.corner[0] * line + frame.corner[1] * pixel)
        return self._added(rows, Axis.strided(len(view.columns), 1), operand)

    def _added(self, rows: Axis, columns: Axis, operand: Operand) -> int:
        self.matrices.append((addressing(rows, columns, operand), operand.offset))
        return len(self.matrices) - 1
