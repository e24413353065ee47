"""Shares operations among a CPU's threads.

A thread owns some panels of each weight matrix, which therefore stay in its cache. Where the batch
outweighs the weights, threads take rows instead. Small operations stay on thread 0. In a small network, thread 1
takes the whole first layer instead, and relays the batch to thread 0 in parts.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up
from dfa.devices.memory import Panel
from dfa.devices.ops import (
    AddWinners,
    Dropout,
    FinishWinners,
    Gather,
    Matmul,
    Op,
    RowOp,
    Score,
)
from dfa.devices.profile import Profile
from dfa.network import Network

_TALLEST_TILE = 8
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
    profile: Profile

    @staticmethod
    def of(vector_bytes: int, itemsize: int, threads: int, profile: Profile) -> CpuShape:
        # AVX2 has 16 registers. AVX-512 and NEON have 32.
        return CpuShape(vector_bytes // itemsize, 2 if vector_bytes == 32 else 4, 64 // itemsize, threads, profile)

    @property
    def skips_zeros(self) -> bool:
        """AVX2 and AVX-512 find the zeros of a vector in one instruction. NEON does not."""
        return self.line <= 2 * self.width

    @property
    def sparse_panels(self) -> int:
        """Panels that the sparse matmul takes at once: their sums fit the registers, and 64 rows the L1 cache."""
        return 7 if self.panel == 2 else 2

    def sharers(self, work: int) -> int:
        return max(1, min(self.threads, work // self.profile.work_a_thread))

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
            and batch >= self.profile.relayed_from
            and network.is_dense
            and all(self.sharers(batch * size) == 1 for size in later)
            and sum(later) / 2 < work < sum(later) * 2
        )

    def serving_panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        """Sharing such weights costs nothing, so threads take a tall batch by rows. A lone sample wants long rows."""
        if batch > 1:
            return self.panels(inputs, width, batch if batch < self.profile.served_by_rows else sys.maxsize)
        return [
            Panel(len(share), round_up(len(share), LINE), thread) for thread, share in self._owned(inputs, width, 1)
        ]

    def _owned(self, inputs: int, width: int, batch: int) -> Iterator[tuple[int, range]]:
        """Each thread's columns. Thread 0 has odd jobs too, so it gets one of the smaller shares."""
        threads = self.sharers((batch + self.profile.weight_work) * inputs * width)
        most = max(1, min(ceil_div(width, self.line), threads * width // batch))
        busy = self.profile.busy_threads * threads
        owners = max(count for count in range(1, min(threads, most) + 1) if threads - threads % count >= busy)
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
        case FinishWinners():
            parts = even_parts(
                range(len(op.out.rows)), shape.sharers(math.prod(op.out.shape) * shape.profile.finish_work)
            )
            return [
                (thread, op.cut(rows, strip.columns)) for thread, rows in enumerate(parts) for strip in op.out.strips()
            ]
        case RowOp():
            rows, columns = max((view.shape for view in op.reads() + op.writes()), key=math.prod)
            work = shape.profile.score_work if isinstance(op, Score) else shape.profile.entry_work
            threads = shape.sharers(rows * round_up(columns, LINE) * work)
            unit = _TALLEST_TILE if rows == len(op.samples) else 1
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
        for turn, share in enumerate(even_parts(range(rows), max(1, threads // len(owned)), _TALLEST_TILE)):
            yield turn * len(owned) + owner, op.cut(share, panels)
