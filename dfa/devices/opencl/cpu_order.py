"""Puts each thread's tasks in order, and finds what each must wait for. There are no barriers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dfa.devices.hazards import accesses
from dfa.devices.memory import Matrix
from dfa.devices.opencl.cpu_costs import SIGNAL_CYCLES
from dfa.devices.opencl.cpu_shares import Task
from dfa.devices.ops import Exchange


class Needs(NamedTuple):
    """The tasks that must have ended before one begins, by their places in the list of tasks."""

    this_tick: set[int]
    last_tick: set[int]


class Turn(NamedTuple):
    """A task in its thread's list."""

    task: int
    number: int
    """From 1. A thread's rise along its list, and every task's is above those that it needs in its tick."""
    waits: list[tuple[int, int]]
    """Other threads, each with the number that it must have reached. One below 1 is of the tick before."""


def in_order(tasks: Sequence[Task], cycles: Sequence[float], threads: int) -> list[list[Turn]]:
    if not any(task.thread for task in tasks):
        return [[Turn(index, index + 1, []) for index in range(len(tasks))]]
    needs = _needs(tasks)
    has_mail = any(isinstance(op, Exchange) for task in tasks for _, op in task.ops)
    order = _by_last_place(tasks) if has_mail else _filling_gaps(tasks, needs, cycles)  # mail must keep its order
    waits = _fewest_waits(order, [task.thread for task in tasks], needs, threads)
    lists: list[list[Turn]] = [[] for _ in range(1 + max(task.thread for task in tasks))]
    for number, index in enumerate(order, 1):
        lists[tasks[index].thread].append(Turn(index, number, waits[index]))
    return lists


def _by_last_place(tasks: Sequence[Task]) -> list[int]:
    """The tick's own order. A task of several matmuls comes after all that its last one needs."""
    return sorted(range(len(tasks)), key=lambda index: tasks[index].ops[-1][0])


def _needs(tasks: Sequence[Task]) -> list[Needs]:
    """Across ticks, slots are ignored. Each task then follows its own earlier runs, and so all that they needed."""
    touches: dict[Matrix, list[tuple[int, ...]]] = defaultdict(list)
    for index, task in enumerate(tasks):
        for place, op in task.ops:
            for _, (view, slot, writes) in accesses(op, op.lag):
                bounds = view.rows.start, view.rows.stop, view.columns.start, view.columns.stop
                touches[view.matrix].append((index, place, slot, writes, *bounds))
    needs = [Needs(set(), set()) for _ in tasks]
    for found in touches.values():
        task, place, slot, writes, top, bottom, left, right = np.array(found).T
        writer = np.flatnonzero(writes)[:, None]
        overlap = (top[writer] < bottom) & (top < bottom[writer]) & (left[writer] < right) & (left < right[writer])
        writers, others = np.nonzero(overlap & (task[writer] != task))
        writers = writer[writers, 0]
        orders = np.sign(place[others] - place[writers]) * (slot[others] == slot[writers])
        for one, other, order in zip(task[writers].tolist(), task[others].tolist(), orders.tolist(), strict=True):
            if order <= 0:
                needs[other].last_tick.add(one)
            if order >= 0:
                needs[one].last_tick.add(other)
            if order > 0:
                needs[other].this_tick.add(one)
            elif order < 0:
                needs[one].this_tick.add(other)
    return needs


def _filling_gaps(tasks: Sequence[Task], needs: Sequence[Needs], cycles: Sequence[float]) -> list[int]:
    """Each task takes its thread's first gap that it fits, so a thread steps later layers while it would wait."""
    busy: dict[int, list[tuple[float, float]]] = defaultdict(list)
    starts, ends = [0.0] * len(tasks), [0.0] * len(tasks)
    order = _by_last_place(tasks)
    for index in order:
        thread, length = tasks[index].thread, cycles[index]
        arrivals = (
            ends[need] + (SIGNAL_CYCLES if tasks[need].thread != thread else 0) for need in needs[index].this_tick
        )
        start, spot = max(arrivals, default=0.0), 0
        for taken_from, taken_to in busy[thread]:
            if start + length <= taken_from:
                break
            start, spot = max(start, taken_to), spot + 1
        starts[index], ends[index] = start, start + length
        busy[thread].insert(spot, (start, start + length))
    return sorted(order, key=starts.__getitem__)


def _fewest_waits(
    order: Sequence[int], threads: Sequence[int], needs: Sequence[Needs], count: int
) -> list[list[tuple[int, int]]]:
    """A thread that has waited for a task knows that all which that task knew of has ended too."""
    total, numbers = len(order), {index: number for number, index in enumerate(order, 1)}
    known = np.full((count, count), -total)
    knew: dict[int, np.typing.NDArray[np.int64]] = {}
    """By a task's number."""
    waits: list[list[tuple[int, int]]] = [[] for _ in order]
    for shift in -total, 0:  # the tick before, to find what it leaves known, and then this one
        for index in order:
            own, waits[index] = known[threads[index]], []
            wanted = [(numbers[need] + shift, threads[need]) for need in needs[index].this_tick]
            if shift == 0:
                wanted += [(numbers[need] - total, threads[need]) for need in needs[index].last_tick]
            for number, thread in sorted(wanted, reverse=True):
                if own[thread] < number:
                    waits[index].append((thread, number))
                    np.maximum(own, knew[number], out=own)
            own[threads[index]] = numbers[index] + shift
            knew[numbers[index] + shift] = own.copy()
    return waits
