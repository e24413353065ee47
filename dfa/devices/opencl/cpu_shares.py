"""Shares a tick's operations among a CPU's threads, as tasks.

All matmuls on some weights go to the same threads, so that the weights stay in those threads' caches. A layer too
small for all threads gets some of them, and the next such layer gets others. Since DFA's updates wait for nothing but
the error, those then run side by side.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from dfa.basics.parts import LINE, even_parts, round_up
from dfa.devices.memory import Arena, Matrix, View
from dfa.devices.opencl import cpu_winograd
from dfa.devices.opencl.cpu_crews import ROW_UNIT, Crew, Left, best_crews, loads_of, members_of
from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.ops import (
    AddWinners,
    Attention,
    Exchange,
    FinishWinners,
    Gather,
    GatherImages,
    Matmul,
    Op,
    Optimize,
    Role,
    RowOp,
    Score,
    SpreadWinners,
)

_SPARSE_WORK = 0.5
"""Of a layer whose inputs are mostly zero, against a dense one: between 0.4 and 0.6 on MNIST."""
_SHARES_IN_A_THREADS_WORK = 4
"""Threads that already hold the weights share a matmul on this much less work than would call for another thread."""
_MOST_PARTS = 4
"""That a batch is handed on in."""


@dataclass
class Task:
    """What one thread does without waiting for another."""

    thread: int
    ops: list[tuple[int, Op]]
    """Each with its place in the tick."""


@dataclass
class _Layer:
    """Some weights, and the threads that work on them."""

    weights: Matrix
    number: int
    rows: int = 0
    """That they multiply in a tick."""
    is_sparse: bool = False
    crews: list[Crew] = field(default_factory=list)
    first_thread: int = 0

    @property
    def size(self) -> float:
        numbers = self.weights.rows * round_up(len(self.weights.whole.columns), LINE)
        return numbers * _SPARSE_WORK if self.is_sparse else numbers

    def work(self, shape: CpuShape) -> float:
        return self.size * (self.rows + shape.profile.weight_work)


def layer_sharers(size: float, rows: int, shape: CpuShape) -> int:
    """The most threads that weights of this many numbers may get."""
    work = size * (rows + shape.profile.weight_work)
    return shape.sharers(work * _SHARES_IN_A_THREADS_WORK if shape.threads >= _SHARES_IN_A_THREADS_WORK else work)


class Sharing:
    def __init__(self, ops: Sequence[Op], shape: CpuShape) -> None:
        self._shape, self._layers = shape, _layers_of(ops)
        self._deal_layers()
        stepped = [op for op in ops if isinstance(op, Matmul) and isinstance(op.finish, Optimize)]
        numbers = sum(math.prod(view.shape) for op in stepped for view in op.writes())
        self._overflows = numbers > shape.profile.cached_weights * shape.threads
        self._first_thread, self._crew, self._layer_number = 0, 1, 0
        """Of the latest layer. Other operations follow it there."""
        self._open: dict[range, Task] = {}
        """By their columns: the tasks that the next matmul might join."""
        self._copies: dict[tuple[Matrix, int], Matrix] = {}
        self.tasks: list[Task] = []
        own_gathers = [op for op in ops if isinstance(op, Gather) and op.out.matrix.copies > 1]
        others = [op for op in ops if not any(op is gather for gather in own_gathers)]
        others.sort(key=lambda op: not isinstance(op, Gather | GatherImages))  # they need nothing
        for place, op in enumerate(self._in_parts(others), 1):
            self._add(place, op)
        self.tasks[:0] = [
            Task(thread, [(0, replace(op, out=self._own(op.out, thread)))])
            for op in own_gathers
            for matrix, thread in list(self._copies)
            if matrix is op.out.matrix
        ]

    def _deal_layers(self) -> None:
        """A layer goes to the least busy threads. But a run of small ones stays on a thread until it has its share."""
        shape, layers = self._shape, list(self._layers.values())
        counts = self._wanted_threads(layers)
        fair = sum(layer.work(shape) for layer, count in zip(layers, counts, strict=True) if count == 1) / shape.threads
        loads, first, run = np.zeros(shape.threads), 0, 0.0
        for layer, count in zip(layers, counts, strict=True):
            left = Left(layer.rows, layer.weights.rows)
            layer.crews = best_crews(_panels(layer.weights.whole, layer.rows, shape), left, count, shape)
            own = np.zeros(shape.threads)
            own[: members_of(layer.crews)] = loads_of(layer.crews, left, shape)
            own *= layer.work(shape) / own.sum()
            has_its_share = run + layer.work(shape) / 2 > fair and run > 2 * shape.profile.work_a_thread
            if count > 1 or not run or has_its_share:
                starts = np.roll(np.arange(shape.threads), -first)
                overlaps = loads[np.add.outer(starts, np.arange(shape.threads)) % shape.threads] @ own
                first, run = int(starts[overlaps.round().argmin()]), 0.0
            layer.first_thread, run = first, run + layer.work(shape) if count == 1 else 0.0
            loads += np.roll(own, first)

    def _wanted_threads(self, layers: Sequence[_Layer]) -> list[int]:
        shape, counts = self._shape, list[int]()
        for layer in layers:
            count = shape.sharers(layer.work(shape))
            # The inputs of many threads must cross between cores anyway, and those that serve keep to their rows.
            if counts and (counts[-1] >= _SHARES_IN_A_THREADS_WORK or shape.serves):
                count = max(count, min(counts[-1], shape.sharers(layer.work(shape) * _SHARES_IN_A_THREADS_WORK)))
            counts.append(count)
        return [min(counts[0], shape.threads - 1), *[1] * (len(layers) - 1)] if self._hands_on(layers) else counts

    def _hands_on(self, layers: Sequence[_Layer]) -> bool:
        """Whether the later layers are too small to share, yet enough to keep one thread from the first."""
        shape = self._shape
        if shape.threads == 1 or len(layers) < 2 or layers[0].rows < shape.profile.handed_on_from:
            return False
        first, *later = layers
        rest = sum(layer.size for layer in later)
        are_small = all(shape.sharers(layer.size * layer.rows) == 1 for layer in later)
        return are_small and rest / 2 < first.size < 2 * rest * (shape.threads - 1)

    def _in_parts(self, ops: Sequence[Op]) -> Iterator[Op]:
        """Where a lone thread takes the batch over from others, it can start on one part while they make the next."""
        shape, layers = self._shape, self._layers.values()
        batch = min((layer.rows for layer in layers), default=0)
        changes_hands = any(
            members_of(after.crews) == 1
            and members_of(before.crews) < shape.threads
            and after.first_thread != before.first_thread
            for before, after in pairwise(layers)
        )
        parts = min(_MOST_PARTS, shape.profile.handed_on_from // shape.width)
        shares = even_parts(range(batch), parts, shape.width)
        for op in ops:
            stays_whole = isinstance(op, Matmul) and cpu_winograd.suits(op, shape)
            if stays_whole or not changes_hands or batch < shape.profile.handed_on_from:
                yield op
            elif isinstance(op, Matmul) and op.role == Role.FORWARD and op.out.shape[0] == batch:
                yield from (op.cut(share, None) for share in shares)
            elif isinstance(op, RowOp) and not isinstance(op, Gather) and len(op.samples) == batch:
                yield from map(op.part, shares)
            else:
                yield op

    def _add(self, place: int, op: Op) -> None:
        if not isinstance(op, Matmul):
            self._open = {}
            for turn, parts in enumerate(_parts(op, self._shape, self._crew)):
                thread = 0 if isinstance(op, Exchange) else self._thread(turn)  # thread 0 keeps account of mail
                self.tasks += [Task(thread, [(place, part)]) for part in parts]
            return
        was_open, self._open = self._open, {}
        if cpu_winograd.suits(op, self._shape):
            shares = _winograd_parts(op, members_of(self._crews(op)), self._shape)
            self.tasks += [Task(self._thread(turn), [(place, part)]) for turn, part in enumerate(shares)]
            return
        for columns, members in self._crews(op):
            whole = op.cut(None, columns)
            work = math.prod(whole.a.shape) * round_up(len(columns), LINE) * _SHARES_IN_A_THREADS_WORK
            rows = even_parts(range(whole.out.shape[0]), min(len(members), self._shape.sharers(work)), ROW_UNIT)
            # Members take turns, layer by layer, at the work that is too small to share.
            turn = self._layer_number % len(members) if len(rows) < len(members) and op.role < Role.SHIFT else 0
            for member, some in zip([*members[turn:], *members[:turn]], rows, strict=False):
                thread = self._thread(member)
                part = replace(whole.cut(some, None), a=self._own(whole.a.cut(some), thread))
                task = was_open.get(columns) if len(members) == 1 else None
                if task and task.thread == thread and self._may_join(task, part):
                    task.ops.append((place, part))
                else:
                    self.tasks.append(task := Task(thread, [(place, part)]))
                if len(members) == 1:
                    self._open[columns] = task

    def _thread(self, member: int) -> int:
        return (self._first_thread + member) % self._shape.threads

    def _crews(self, op: Matmul) -> list[Crew]:
        rows, depth = op.a.shape
        if op.weights and (layer := self._layers.get(op.weights)):
            self._first_thread, self._crew = layer.first_thread, len(layer.crews[0].members)
            self._layer_number = layer.number
            if _edges(op.panelled) == _edges(op.weights.whole):
                return layer.crews
        threads = self._shape.sharers(rows * depth * round_up(op.out.shape[1], LINE))
        return best_crews(_panels(op.panelled, rows, self._shape), Left(rows, max(1, depth)), threads, self._shape)

    def _own(self, view: View, thread: int) -> View:
        """A thread gathers a small batch faster than it could fetch it from another."""
        if view.matrix.copies <= 1:
            return view
        if (view.matrix, thread) not in self._copies:
            self._copies[view.matrix, thread] = Arena.copy_of(view.matrix, thread)
        return view._replace(matrix=self._copies[view.matrix, thread])

    def _may_join(self, task: Task, op: Matmul) -> bool:
        """Weights too large for the cache go through their δ, their step and the next forward pass together."""
        members = [member for _, member in task.ops if isinstance(member, Matmul)]
        return (self._overflows or op.role == Role.SHIFT) and all(_may_follow(member, op) for member in members)


def _layers_of(ops: Sequence[Op]) -> dict[Matrix, _Layer]:
    """In the order of the forward pass."""
    layers: dict[Matrix, _Layer] = {}
    matmuls = [(op, op.weights) for op in ops if isinstance(op, Matmul) and op.weights]
    for op, weights in matmuls:
        if op.role == Role.FORWARD:
            layers.setdefault(weights, _Layer(weights, len(layers))).rows += op.a.shape[0]
    for op, weights in matmuls:
        if op.role == Role.GRADIENT:  # a program between two messages may hold only updates
            layer = layers.setdefault(weights, _Layer(weights, len(layers)))
            layer.rows = max(layer.rows, op.a.shape[1])
        if op.role == Role.SHIFT and weights in layers:
            layers[weights].is_sparse = True
    return layers


def _edges(view: View) -> list[range]:
    return [strip.columns for strip in view.strips()]


def _panels(view: View, rows: int, shape: CpuShape) -> tuple[range, ...]:
    """A lone sample takes any width at once."""
    return tuple(_edges(view) if rows == 1 else (tile for strip in _edges(view) for tile in shape.tiles(strip)))


def _parts(op: Op, shape: CpuShape, crew: int) -> list[list[Op]]:
    """Of anything but a matmul: those of each thread that it is worth. `crew` threads made the last rows."""
    match op:
        case AddWinners():
            threads = shape.sharers(math.prod(op.delta.shape) * op.patches.shape[1])
            return [[op.part(share)] for share in even_parts(range(len(op.sums.rows)), threads)]
        case SpreadWinners():
            threads = shape.sharers(math.prod(op.delta.shape) * op.weights.shape[1])
            return [[op.part(share)] for share in even_parts(range(len(op.samples)), threads)]
        case FinishWinners():
            threads = shape.sharers(math.prod(op.out.shape) * shape.profile.finish_work)
            shares = even_parts(range(len(op.out.rows)), threads)
            return [[op.cut(rows, columns) for columns in _edges(op.out)] for rows in shares]
        case Attention():
            threads = shape.sharers(len(op.out.rows) * op.height(op.out) * op.width)
            sequences = even_parts(range(len(op.samples)), threads)
            heads = even_parts(op.some_heads, threads // len(sequences))
            return [[replace(op.part(share), some_heads=some)] for share in sequences for some in heads]
        case RowOp():
            rows, columns = max((view.shape for view in op.reads() + op.writes() if not view.shared), key=math.prod)
            work = shape.profile.score_work if isinstance(op, Score) else shape.profile.entry_work
            unit = shape.width if isinstance(op, Score) else ROW_UNIT if rows == len(op.samples) else 1
            threads = max(shape.sharers(rows * round_up(columns, LINE) * work), crew if isinstance(op, Score) else 1)
            shares = even_parts(range(len(op.samples)), threads, unit)
            return [[op.part(share)] for share in shares] if len(shares) > 1 else [[op]]
    return [[op]]


def _winograd_parts(op: Matmul, threads: int, shape: CpuShape) -> list[Matmul]:
    """Threads that share rows each transform the same inputs, and those that share columns the same weights."""
    (height, width), unit = op.out.shape, cpu_winograd.row_unit(op, shape)
    full_blocks = threads if op.role == Role.GRADIENT else max(1, height // 4 // cpu_winograd.SUMMED_ROWS)
    rows = even_parts(range(height), min(threads, full_blocks), unit)
    columns = even_parts(range(width), threads // len(rows), max(LINE, 2 * shape.width))
    return [op.cut(some, across) for some in rows for across in columns]


def _may_follow(first: Matmul, second: Matmul) -> bool:
    """Whether the second can do each block of the weights as soon as the first has."""
    if not first.weights or first.weights is not second.weights or _edges(first.panelled) != _edges(second.panelled):
        return False
    is_bias = first.role == second.role == Role.GRADIENT and first.a.shape[0] == 1
    if first.role == Role.SHIFT or (first.role >= second.role and not is_bias):  # a bias must be whole to start from
        return False
    # A left-hand matrix is read whole for each panel, and a forward pass leaves partial sums in `out` from its start.
    needs_whole = any(second.a.matrix is view.matrix for view in first.writes())
    return not needs_whole and (
        second.role != Role.FORWARD or second.out.matrix not in (first.a.matrix, first.b.matrix)
    )
