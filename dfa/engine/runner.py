"""Replays one rank's actions, tick after tick, and keeps account of where its time goes."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from dfa.devices.base import Device, Program
from dfa.devices.ops import Op
from dfa.engine.buffers import Buffers
from dfa.parallel.actions import Action, Compute, Start, Wait, actions, ring_slots
from dfa.parallel.schedule import Task, Value
from dfa.parallel.world import Route, World


class Event(NamedTuple):
    action: Action
    tick: int
    began: float
    ended: float


class Runner:
    def __init__(self, world: World, device: Device, buffers: Buffers, ops: dict[Task, list[Op]]) -> None:
        self._world, self._device, self._buffers, self._ops = world, device, buffers, ops
        self._schedule = buffers.schedule
        self._slots = ring_slots(self._schedule, world.rank)
        self._transfers = self._connect()
        self._fused = self._bind_actions(fuse=True)
        self.seconds = {Compute: 0.0, Start: 0.0, Wait: 0.0}

    def run(self, steps: range, events: list[Event] | None = None) -> None:
        """Runs these steps to their end, leaving nothing in flight. Given `events`, it records each task in them."""
        bound = self._fused if events is None else self._bind_actions(fuse=False)
        ticks = range(steps.start, steps.stop + self._slots)
        first, end, seconds = steps.start, steps.stop, self.seconds
        # A rank with no messages runs all its ticks in one launch.
        stride = len(ticks) if len(bound) == 1 and events is None else 1
        began = perf_counter()
        for tick in ticks[::stride]:
            for action, kind, lag, call in bound:
                if kind is Compute:
                    call(tick, tick + stride, first, end)
                    if events is not None:
                        self._device.finish()
                elif first <= tick - lag < end:
                    call[(tick - lag) % len(call)]()
                ended = perf_counter()
                seconds[kind] += ended - began
                if events is not None:
                    events.append(Event(action, tick, began, ended))
                began = ended

    def program(self, tasks: list[Task]) -> Program:
        return self._device.bind([op for task in tasks for op in self._ops[task]], self._schedule.batch)

    def _bind_actions(self, fuse: bool) -> list[tuple[Action, type[Action], int, Any]]:
        """Each action with its program, or with a call for each slot of the ring."""
        return [
            (action, Compute, 0, self.program(action.tasks))
            if isinstance(action, Compute)
            else (action, type(action), action.lag, [self._message_call(action, slot) for slot in range(self._slots)])
            for action in actions(self._schedule, self._world.rank, fuse)
        ]

    def _message_call(self, action: Start | Wait, slot: int) -> Callable[[], object]:
        batch = self._world.batch([self._transfers[value][slot] for value in action.values])
        starts, sends = isinstance(action, Start), self._schedule.maker(action.values[0]) == self._world.rank
        if self._device.shares_memory or starts != sends:
            return batch.start if starts else batch.wait
        spans = [self._buffers.place_of(value).span(slot) for value in action.values]

        def copy_and_send() -> None:
            for span in spans:
                self._device.pull(span)
            batch.start()

        def receive_and_copy() -> None:
            batch.wait()
            for span in spans:
                self._device.push(span)

        return copy_and_send if sends else receive_and_copy

    def _connect(self) -> dict[Value, list[object]]:
        """A transfer for each value and slot. Every rank numbers a sender's values alike, to get the tags."""
        transfers, made = {}, Counter[int]()
        for value, readers in self._schedule.readers.items():
            source = self._schedule.maker(value)
            made[source] += 1
            if self._world.rank == source or self._world.rank in readers:
                place = self._buffers.place_of(value)
                routes = (Route(self._device.host[place.span(slot)], source, readers, made[source]) for slot in range(self._slots))
                transfers[value] = list(map(self._world.connect, routes))
        return transfers
