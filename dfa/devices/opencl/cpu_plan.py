"""A tick's operations as a list of work for each of a CPU's threads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dfa.basics.parts import ceil_div
from dfa.devices.memory import Arena
from dfa.devices.opencl import cpu_costs, records
from dfa.devices.opencl.cpu_blocks import Blocker
from dfa.devices.opencl.cpu_order import Turn, in_order
from dfa.devices.opencl.cpu_shape import LINE_BYTES, CpuShape
from dfa.devices.opencl.cpu_shares import Sharing
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.records import Entry
from dfa.devices.ops import Op

_TIMED_TICKS = 4


class Plan(NamedTuple):
    lists: list[list[Turn]]
    """Each thread's."""
    entries: list[list[Entry]]
    cycles: list[float]
    """These two are each task's."""

    def cycles_a_tick(self) -> float:
        """Once the threads have settled, with every wait counted."""
        turns = sorted(
            ((turn, thread) for thread, own in enumerate(self.lists) for turn in own), key=lambda p: p[0].number
        )
        clocks, ends, ticks = [0.0] * len(self.lists), dict[int, float](), []
        for tick in range(_TIMED_TICKS):
            for turn, thread in turns:
                for _, number in turn.waits:
                    arrival = ends.get(tick * len(turns) + number, 0) + cpu_costs.SIGNAL_CYCLES
                    clocks[thread] = max(clocks[thread] + cpu_costs.COUNTER_CYCLES, arrival)
                clocks[thread] += self.cycles[turn.task]
                ends[tick * len(turns) + turn.number] = clocks[thread]
            ticks.append(max(clocks))
        return ticks[-1] - ticks[-2]


class Planner:
    def __init__(self, shape: CpuShape, encoder: Encoder, arena: Arena, rounds: bool, states: int) -> None:
        """It reserves each thread's room in the arena."""
        self._shape, self._encoder, self._states = shape, encoder, states
        self._blocker = Blocker(shape, encoder, arena, rounds)

    def plan(self, ops: Sequence[Op], threads: int) -> Plan:
        """For at most so many threads, which may be fewer than the weights were laid out for."""
        tasks = Sharing(ops, replace(self._shape, threads=threads)).tasks
        entries = [self._blocker.entries([op for _, op in task.ops], task.thread) for task in tasks]
        cycles = [sum(cpu_costs.cycles(entry.record, self._shape, self._states) for entry in own) for own in entries]
        return Plan(in_order(tasks, cycles, threads), entries, cycles)

    def table(self, plan: Plan) -> list[Entry]:
        """As the kernel reads it."""
        tasks = len(plan.entries)
        awaited = {(number - 1) % tasks + 1 for own in plan.lists for turn in own for _, number in turn.waits}
        heads, bodies = list[Entry](), list[Entry]()
        for turns in plan.lists:
            own = []
            for turn in turns:
                if turn.waits:
                    own.append(Entry(records.Wait(self._encoder.tables.add(np.ravel(turn.waits)), len(turn.waits))))
                own += plan.entries[turn.task]
                if turn.number in awaited:
                    own.append(Entry(records.Done(turn.number)))
            heads.append(Entry(records.Worklist(len(plan.lists) + len(bodies), len(own), tasks)))
            bodies += self._with_prefetches(own)
        return heads + bodies

    def _with_prefetches(self, entries: list[Entry]) -> list[Entry]:
        """While a matmul runs, it fetches the panel that its thread needs next. A tick's last precedes its first."""
        matmuls = [(index, record) for index, (record, _) in enumerate(entries) if isinstance(record, records.Matmul)]
        for (index, record), (_, ahead) in zip(matmuls, matmuls[1:] + matmuls[:1], strict=True):
            size = ahead.depth * ahead.b.stride * LINE_BYTES // self._shape.line
            turns = ceil_div(record.rows, self._shape.tile_rows(self._shape.panel)) * record.depth
            fetching = record._replace(next_offset=ahead.b.offset, next_stride=min(LINE_BYTES, ceil_div(size, turns)))
            entries[index] = Entry(fetching, entries[index].lag)
        return entries
