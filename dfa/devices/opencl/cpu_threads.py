"""Shares operations among a CPU's threads, and finds where they need a barrier.

A thread owns some panels of each weight matrix, which therefore stay in its cache. Where the batch
outweighs the weights, threads take rows instead. Small operations stay on thread 0. In a small network, thread 1
takes the whole first layer instead, and relays the batch to thread 0 in parts.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up
from dfa.devices.memory import Matrix, Panel, View
from dfa.devices.ops import (
    AddWinners,
    Dropout,
    Exchange,
    Gather,
    GatherImages,
    Matmul,
    Op,
    Optimize,
    RowOp,
    Score,
    Settle,
)
from dfa.network import Network

WORTH_A_THREAD = 110_000
"""Multiply-adds that repay the cost of moving a thread's results to another core."""
STAYS_IN_CACHE = 1 << 17
"""Numbers of a thread's weights that the L2 cache keeps from one step to the next."""

Share = tuple[int, Op]
"""A thread, and its part of an operation."""


@dataclass(frozen=True)
class CpuShape:
    width: int
    """Lanes in a vector."""
    panel: int
    """Vectors across a register tile."""
    line: int
    """Numbers in a cache line."""
    threads: int

    @staticmethod
    def of(vector_bytes: int, itemsize: int, threads: int) -> CpuShape:
        # AVX2 has 16 registers. AVX-512 and NEON have 32.
        return CpuShape(vector_bytes // itemsize, 2 if vector_bytes == 32 else 4, 64 // itemsize, threads)

    @property
    def skips_zeros(self) -> bool:
        """AVX2 and AVX-512 find the zeros of a vector in one instruction. NEON does not."""
        return self.line <= 2 * self.width

    @property
    def sparse_panels(self) -> int:
        """Panels that the sparse matmul takes at once: their sums fit the registers, and 64 rows the L1 cache."""
        return 7 if self.panel == 2 else 2

    def sharers(self, work: int) -> int:
        return max(1, min(self.threads, work // WORTH_A_THREAD))

    def panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        return [panel for thread, share in self._owned(inputs, width, batch) for panel in self.panels_of(thread, share)]

    def panels_of(self, thread: int, columns: range) -> list[Panel]:
        return [Panel(len(panel), round_up(len(panel), self.width), thread) for panel in self.tiles(columns)]

    def relays(self, network: Network, batch: int, filled: float) -> bool:
        """When the later layers are too small to share, a second thread would idle through all of them."""
        first, *later = (layer.inputs * round_up(layer.width, LINE) for layer in network.layers)
        work = first * (min(1, 2 * filled) if self.skips_zeros else 1)
        return (
            self.threads == 2
            and batch >= 32
            and not network.layers[0].window
            and all(self.sharers(batch * size) == 1 for size in later)
            and sum(later) / 2 < work < sum(later) * 2
        )

    def serving_panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        """Sharing such weights costs nothing, so threads take a tall batch by rows. A lone sample wants long rows."""
        if batch > 1:
            return self.panels(inputs, width, batch if batch < 100 else sys.maxsize)
        return [
            Panel(len(share), round_up(len(share), LINE), thread) for thread, share in self._owned(inputs, width, 1)
        ]

    def _owned(self, inputs: int, width: int, batch: int) -> Iterator[tuple[int, range]]:
        """Each thread's columns. Thread 0 has odd jobs too, so it gets one of the smaller shares."""
        threads = self.sharers((batch + 8) * inputs * width)
        most = max(1, min(ceil_div(width, self.line), threads * width // batch))
        owners = max(
            count for count in range(1, threads + 1) if count <= most and threads - threads % count >= 0.8 * threads
        )
        return zip(reversed(range(owners)), even_parts(range(width), owners, self.line), strict=True)

    def tiles(self, columns: range) -> list[range]:
        return even_parts(columns, ceil_div(len(columns), self.panel * self.width), self.width)


def gathers_own_batch(op: Op) -> bool:
    """Whether each thread that reads the batch gathers one for itself."""
    return isinstance(op, Gather) and (op.out.matrix.copies > 1 or op.out.matrix.strips[0].thread > 0)


def shares(op: Op, shape: CpuShape) -> list[Share]:
    match op:
        case Matmul():
            return list(_matmul_shares(op, shape))
        case Gather() if gathers_own_batch(op):
            return [(op.out.matrix.strips[0].thread + copy, op) for copy in range(op.out.matrix.copies)]
        case Dropout() if any(strip.thread for strip in op.slope.matrix.strips):
            return [(next(op.slope.strips()).thread, op)]
        case AddWinners():
            threads = shape.sharers(math.prod(op.delta.shape) * op.patches.shape[1])
            return [
                (thread, op.part(share)) for thread, share in enumerate(even_parts(range(len(op.sums.rows)), threads))
            ]
        case Settle():
            parts = even_parts(range(len(op.out.rows)), shape.sharers(math.prod(op.out.shape) * 60))
            return [
                (thread, op.cut(rows, strip.columns)) for thread, rows in enumerate(parts) for strip in op.out.strips()
            ]
        case RowOp():
            rows, columns = max((view.shape for view in op.reads() + op.writes()), key=math.prod)
            threads = shape.sharers(rows * round_up(columns, LINE) * (40 if isinstance(op, Score) else 12))
            unit = 8 if rows == len(op.samples) else 1
            return [
                (thread, op.part(share))
                for thread, share in enumerate(even_parts(range(len(op.samples)), threads, unit))
            ]
    return [(0, op)]


def _matmul_shares(op: Matmul, shape: CpuShape) -> Iterator[Share]:
    rows, columns = op.out.shape
    owned: dict[int, range] = {}
    for strip in op.panelled.strips():
        owned[strip.thread] = range(owned.get(strip.thread, strip.columns).start, strip.columns.stop)
    threads = shape.sharers(rows * op.a.shape[1] * round_up(columns, LINE)) if 0 in owned else 1
    for owner, panels in owned.items():
        for turn, share in enumerate(even_parts(range(rows), max(1, threads // len(owned)), 8)):
            yield turn * len(owned) + owner, op.cut(share, panels)


class _Touch(NamedTuple):
    view: View
    slot: int
    writes: bool
    thread: int

    def clashes(self, other: _Touch) -> bool:
        if self.view.matrix.copies > 1 and self.thread != other.thread:
            return False
        return (self.writes or other.writes) and self.slot == other.slot and self.view.overlaps(other.view)


def stages(ops: Sequence[Op], shape: CpuShape) -> list[list[list[Share]]]:
    """Groups of shares, in stages with a barrier after each.

    Each group goes to the earliest stage that its inputs allow. So the updates of small layers,
    which in DFA wait for nothing but the error, run beside those of the large ones.
    """
    result: list[list[list[Share]]] = []
    history: dict[Matrix, list[tuple[_Touch, int]]] = defaultdict(list)
    floor, relayed = 0, dict[Matrix, int]()
    for group in _groups(ops, shape):
        touches = [
            _Touch(view.matrix.base.whole if view.matrix.base else view, op.lag % view.matrix.slots, writes, thread)
            for thread, op in group
            for views, writes in ((op.reads(), False), (op.writes(), True))
            for view in views
        ] if shape.threads > 1 else []  # fmt: skip
        waits = [
            stage if old.thread == new.thread else stage + 1
            for new in touches
            for old, stage in history[new.view.matrix]
            if new.clashes(old)
        ]
        if isinstance(group[0][1], Exchange):  # mail keeps its place in the order
            floor = max(0, len(result) - 1, *waits)
        stage, first = max([floor, *waits]), group[0][1]
        if isinstance(first, Matmul) and first.start and not first.a.transposed and all(thread for thread, _ in group):
            # Thread 0 starts on one part of a relayed batch while the next is made.
            stage = relayed[first.out.matrix] = max(stage, relayed.get(first.out.matrix, -1) + 1)
        result += [[] for _ in range(stage + 1 - len(result))]
        result[stage].append(group)
        for touch in touches:
            history[touch.view.matrix].append((touch, stage))
    return result


def _groups(ops: Sequence[Op], shape: CpuShape) -> list[list[Share]]:
    """Weights too large for the cache go through a layer's feedback, update and next forward pass a panel at a time."""
    stepped = sum(
        len(view.rows) * len(view.columns)
        for op in ops
        if isinstance(op, Matmul) and op.a.transposed
        for view in op.writes()
    )
    steps = any(isinstance(op, Matmul) and isinstance(op.finish, Optimize) for op in ops)
    fuse = steps and stepped > STAYS_IN_CACHE * shape.threads
    groups: list[list[Share]] = []
    members: list[Matmul] = []
    for op in sorted(
        ops, key=lambda op: not isinstance(op, Gather | GatherImages)
    ):  # a gather needs nothing, and would split a group
        parts = shares(op, shape)
        if not (isinstance(op, Matmul) and len(parts) == len({strip.thread for strip in op.panelled.strips()})):
            members = []
            groups.append(parts)
        elif members and (_shifts(members[-1], op) or (fuse and all(_panelwise(member, op) for member in members))):
            members.append(op)
            groups[-1] += parts
        else:
            members = [op]
            groups.append(parts)
    return groups


def _shifts(gradient: Matmul, op: Matmul) -> bool:
    """Whether `op` multiplies the column of a gradient's last term by the weights that the gradient has stepped."""
    return gradient.last_term is not None and (op.a, op.b) == (gradient.last_term[0], gradient.out)


def _panelwise(first: Matmul, second: Matmul) -> bool:
    """Whether each panel of the second depends on no other panel of the first."""
    layouts = [[(strip.columns, strip.thread) for strip in op.panelled.strips()] for op in (first, second)]
    # A feedback matmul opens a group: its δ must be ready before any block of the weights.
    if layouts[0] != layouts[1] or not (second.a.transposed or second.start):
        return False
    # Two passes of one kind through the weights would need the same scratch room at once.
    if first.a.transposed == second.a.transposed and (
        first.start if not first.a.transposed else min(first.a.shape[0], second.a.shape[0]) > 1
    ):
        return False
    return not any(
        (view.matrix.base or view.matrix) is (written.matrix.base or written.matrix)
        for one, other in ((first, second), (second, first))
        for written in one.writes()
        for view in ([other.a, other.b] if other.b.transposed else [other.a])
    )
