"""Walks every rank's real actions against a clock. It predicts a step's time, and finds deadlocks."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dfa.parallel.actions import DIRECT_READERS, Action, Compute, Start, actions, ring_slots
from dfa.parallel.schedule import Schedule, Task, Value


class Wire(NamedTuple):
    latency: float
    """Seconds from one rank's send to the other's next task, for the smallest message."""
    bandwidth: float
    """Bytes a second."""


class Cluster(NamedTuple):
    local: Wire
    remote: Wire | None = None
    ranks_a_host: int = 1 << 30
    rounds: bool = False
    """Whether messages travel as bf16."""


class Deadlock(Exception):
    pass


class Timing(NamedTuple):
    steady: float
    """Seconds a step while the pipeline is full."""
    drain: float
    """Further seconds each time that it is filled and drained."""


def simulate(schedule: Schedule, seconds: Callable[[int, Task], float], cluster: Cluster, itemsize: int = 4) -> Timing:
    """`seconds(rank, task)` times a task. Sends are synchronous: one ends only after its receives are posted."""
    # The delay can make steps come in bursts, so the measured stretch is a whole number of them.
    burst = schedule.delay + 1
    stretch = burst * max(1, 2 // burst)
    steps = 2 * stretch + 2 * burst + 2
    walk = _Walk(schedule, seconds, cluster, itemsize, steps)
    walk.run()
    steady = (walk.errors[-burst - 1] - walk.errors[-burst - 1 - stretch]) / stretch
    return Timing(steady, max(0.0, max(walk.clocks) - steady * steps))


class _Walk:
    def __init__(
        self, schedule: Schedule, seconds: Callable[[int, Task], float], cluster: Cluster, itemsize: int, steps: int
    ) -> None:
        self._schedule, self._seconds, self._cluster, self._itemsize, self._steps = (
            schedule,
            seconds,
            cluster,
            itemsize,
            steps,
        )
        self.clocks = [0.0] * schedule.placement.ranks
        self.errors = [0.0] * steps
        """When each step's error was known."""
        self._posted: dict[tuple[Value, int], dict[int, float]] = defaultdict(dict)
        self._arrivals: dict[tuple[Value, int], dict[int, float]] = {}
        self._link_free: dict[tuple[int, str], float] = defaultdict(float)

    def run(self) -> None:
        """Always advances the rank whose clock is furthest behind, so that a host's link is used in time order."""
        ranks = [self._rank(rank) for rank in range(len(self.clocks))]
        ready = [(0.0, rank) for rank in range(len(ranks))]
        blocked: dict[tuple[Value, int], list[int]] = defaultdict(list)
        while ready:
            _, rank = heapq.heappop(ready)
            event = next(ranks[rank], None)
            if event is None:
                continue
            waits, key = event
            for woken in [] if waits else [rank, *blocked.pop(key, [])]:
                heapq.heappush(ready, (self.clocks[woken], woken))
            if waits:
                blocked[key].append(rank)
        if blocked:
            raise Deadlock(dict(blocked))

    def _rank(self, rank: int) -> Iterator[tuple[bool, tuple[Value, int]]]:
        """Yields (True, key) to wait for news of a value and step, and (False, key) when it has made some."""
        todo: list[Action] = actions(self._schedule, rank)
        for tick in range(self._steps + ring_slots(self._schedule, rank)):
            for action in todo:
                if isinstance(action, Compute):
                    for task in action.tasks:
                        if 0 <= tick - task.lag < self._steps:
                            self.clocks[rank] += self._seconds(rank, task)
                            if task.kind == "score":
                                self.errors[tick] = max(self.errors[tick], self.clocks[rank])
                elif 0 <= tick - action.lag < self._steps:
                    for value in action.values:
                        yield from self._transfer(rank, value, tick - action.lag, isinstance(action, Start))

    def _transfer(self, rank: int, value: Value, step: int, starts: bool) -> Iterator[tuple[bool, tuple[Value, int]]]:
        key, readers, sends = (value, step), self._schedule.readers[value], self._schedule.maker(value) == rank
        if starts:
            if sends:
                self._arrivals[key] = self._send(rank, readers, self._bytes(value))
            else:
                self._posted[key][rank] = self.clocks[rank]
            yield False, key
            return
        # Down a tree, a reader may relay to others, so it too needs them all to have posted.
        while key not in self._arrivals or (
            (sends or len(readers) > DIRECT_READERS) and len(self._posted[key]) < len(readers)
        ):
            yield True, key
        if not sends:
            self.clocks[rank] = (
                max(self.clocks[rank], self._arrivals[key][rank])
                + self._bytes(value) / self._cluster.local.bandwidth / 2
            )

    def _bytes(self, value: Value) -> int:
        return self._schedule.numbers(value) * (2 if self._cluster.rounds and value.may_be_rounded else self._itemsize)

    def _send(self, rank: int, readers: list[int], size: int) -> dict[int, float]:
        """Half of a local copy's time falls on the sender. A host's link carries one message at a time.

        Direct sends each cross the sender's link. A tree crosses the link of each host that it reaches, once.
        """
        local, remote, ranks_a_host, _ = self._cluster
        home, tree = rank // ranks_a_host, len(readers) > DIRECT_READERS
        self.clocks[rank] += size / local.bandwidth / 2
        sent, arrivals, reached = self.clocks[rank], {}, set[int]()
        for reader in readers:
            host = reader // ranks_a_host
            if remote is None or host == home:
                arrivals[reader] = sent + local.latency
                continue
            link = (host, "in") if tree else (home, "out")
            if not tree or host not in reached:
                self._link_free[link] = max(self._link_free[link], sent) + size / remote.bandwidth
            reached.add(host)
            arrivals[reader] = self._link_free[link] + remote.latency * (len(readers).bit_length() if tree else 1)
        return arrivals
