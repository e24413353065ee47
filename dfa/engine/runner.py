"""Replays one rank's actions, tick after tick, and keeps account of where its time goes."""

from collections.abc import Mapping
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

from dfa.devices.base import Device, Program
from dfa.devices.ops import Op
from dfa.engine.links import Links
from dfa.parallel.actions import Action, Compute, Start, Wait, actions, ring_slots
from dfa.parallel.schedule import Schedule, Task


class Event(NamedTuple):
    action: Action
    tick: int
    began: float
    ended: float


class Bound(NamedTuple):
    action: Action
    program: Program | None
    calls: Any = ()
    """Where there is no program: an MPI call for each slot of the ring."""


class Runner:
    def __init__(
        self, rank: int, device: Device, schedule: Schedule, ops: Mapping[Task, list[Op]], links: Links
    ) -> None:
        self._rank, self._device, self._schedule, self._ops, self._links = rank, device, schedule, ops, links
        self._slots = ring_slots(schedule, rank)
        self._fused = self._bind(actions(schedule, rank), joins=True)
        self.seconds = {Compute: 0.0, Start: 0.0, Wait: 0.0}

    def ticks(self, steps: range) -> range:
        """Those that run these steps to their end, leaving nothing in flight."""
        return range(steps.start, steps.stop + self._slots)

    def run(self, steps: range, events: list[Event] | None = None, ticks: range | None = None) -> None:
        """All of the steps' ticks, or some. Given `events`, it records each action in them."""
        bound = self._fused if events is None else self._unfused
        first, end, seconds = steps.start, steps.stop, self.seconds
        ticks = ticks or self.ticks(steps)
        is_one_launch = len(bound) == 1 and bound[0].program and events is None  # it has no MPI calls
        stride = len(ticks) if is_one_launch else 1
        computed, began = seconds[Compute], perf_counter()
        for tick in ticks[::stride]:
            for action, program, calls in bound:
                if program:
                    program(tick, tick + stride, first, end)
                elif first <= tick - action.lag < end:
                    calls[(tick - action.lag) % len(calls)]()
                if events is not None:
                    self._device.finish()
                    events.append(Event(action, tick, began, perf_counter()))
                ended = perf_counter()
                seconds[type(action)] += ended - began
                began = ended
        if self._links.mail:
            shares = self._device.mail_shares()
            launched = seconds[Compute] - computed if events is None else 0.0
            for kind, share in zip((Start, Wait), shares, strict=True):
                seconds[kind] += share * launched
                seconds[Compute] -= share * launched

    @cached_property
    def _unfused(self) -> list[Bound]:
        return self._bind(actions(self._schedule, self._rank, fuse=False), joins=False)

    def program(self, tasks: list[Task]) -> Program:
        return self._device.bind(self._ops_of(tasks), self._schedule.whole_batch)

    def _ops_of(self, tasks: list[Task]) -> list[Op]:
        return [op for task in tasks for op in self._ops[task]]

    def _bind(self, todo: list[Action], joins: bool) -> list[Bound]:
        """If it `joins`, all operations between two MPI calls are one program, mail included."""
        bound, pending = list[Bound](), list[Op]()

        def launch(action: Action) -> None:
            if pending:
                program, messages = self._device.bind(list(pending), self._schedule.whole_batch), self._links.messages
                bound.append(Bound(action, messages.moving(program) if messages else program))
                pending.clear()

        for action in todo:
            if isinstance(action, Compute):
                pending += self._ops_of(action.tasks)
            else:
                calls, mail = self._links.parted(action)
                if calls:
                    launch(Compute([]))
                    bound.append(Bound(action, None, calls))
                pending += mail
            if not joins:
                launch(action)
        launch(Compute([]))
        return bound
