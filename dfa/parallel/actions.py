"""Derives a rank's messages from its tasks."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dfa.parallel.schedule import Schedule, Task, Value

DIRECT_READERS = 16
"""A value with more readers than this is broadcast down a tree instead of sent to each."""


class Compute(NamedTuple):
    """Tasks with no message between them: one launch on a CPU."""

    tasks: list[Task]
    lag: int = 0
    """Unused: each task has its own."""


class Start(NamedTuple):
    """Begins to send values made here, or to receive values made elsewhere."""

    values: list[Value]
    lag: int = 0


class Wait(NamedTuple):
    """Blocks until the transfers that began `lag` ticks ago have ended."""

    values: list[Value]
    lag: int = 0


Action = Compute | Start | Wait


def ring_slots(schedule: Schedule, rank: int) -> int:
    """How many steps' values a rank keeps: those that its updates trail by, and one more while it sends."""
    lag = max((task.lag for task in schedule.tasks[rank]), default=0)
    return max(lag + 1, min(2, schedule.placement.ranks))


def actions(schedule: Schedule, rank: int, fuse: bool = True) -> list[Action]:
    """One tick of a rank.

    Every receive is posted as the tick begins, and a send is waited for only when its slot comes round
    again. So nothing waits on a later tick of another rank, and no send needs buffering.
    """
    tasks = schedule.tasks[rank]
    sent = [value for task in tasks for value in schedule.makes(task) if value in schedule.readers]
    awaited: dict[Value, int] = {}  # the least lag at which each is needed; tasks that trail further find it here
    for task in tasks:
        awaited |= {
            v: min(task.lag, awaited.get(v, task.lag)) for v in schedule.needs(task) if schedule.maker(v) != rank
        }
    result: list[Action] = []
    # What passes between replicas has one slot. It is free again by the next step, whose sums depend on this one's.
    slots = ring_slots(schedule, rank)
    reclaimed = _by_lag(sent, lambda value: schedule.lag_of(value) + 1 if value.is_between_replicas else slots)
    result += [Wait(values, lag) for lag, values in reclaimed.items()]
    result += [Start(values, lag) for lag, values in _by_lag(awaited, schedule.lag_of).items()]
    for task in tasks:
        if missing := [value for value in schedule.needs(task) if awaited.get(value) == task.lag]:
            result.append(Wait(missing, task.lag))
            for value in missing:
                del awaited[value]
        if fuse and result and isinstance(result[-1], Compute):
            result[-1].tasks.append(task)
        else:
            result.append(Compute([task]))
        if ready := [value for value in schedule.makes(task) if value in schedule.readers]:
            result.append(Start(ready, schedule.lag_of(ready[0])))
    return result


def _by_lag(values: Iterable[Value], lag_of: Callable[[Value], int]) -> dict[int, list[Value]]:
    groups: dict[int, list[Value]] = {}
    for value in values:
        groups.setdefault(lag_of(value), []).append(value)
    return groups
