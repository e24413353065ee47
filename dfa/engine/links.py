"""The two ways for values to cross between ranks: MPI messages, and mail that kernels exchange in shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div, round_up
from dfa.devices.base import Device, Program
from dfa.devices.ops import COUNTER_INTS, Exchange, Ring
from dfa.engine.buffers import Buffers
from dfa.parallel.actions import Start, Wait, ring_slots
from dfa.parallel.schedule import Value
from dfa.parallel.world import Route, World

_NAN = 0x7FC0


class Messages:
    """Persistent MPI requests, started and awaited from Python between launches."""

    def __init__(self, world: World, device: Device, buffers: Buffers, values: Container[Value], rounds: bool) -> None:
        """If it `rounds`, messages travel as bf16."""
        self._world, self._device, self._buffers = world, device, buffers
        schedule = buffers.schedule
        self._slots = range(ring_slots(schedule, world.rank))
        self._transfers: dict[Value, list[object]] = {}
        self._rounded: dict[Value, list[Array]] = {}
        made = Counter[int]()  # every rank numbers a sender's values alike, which gives the tags
        for value, readers in schedule.readers.items():
            source = schedule.maker(value)
            made[source] += 1
            if value in values and (world.rank == source or world.rank in readers):
                place = buffers.place_of(value)
                arrays = [device.host[place.span(slot)] for slot in self._slots]
                if rounds and value.may_be_rounded:
                    arrays = self._rounded[value] = [np.zeros(place.shape, np.uint16) for _ in self._slots]
                self._transfers[value] = [world.connect(Route(each, source, readers, made[source])) for each in arrays]

    def moving(self, program: Program) -> Program:
        """The same program, with messages moving while it runs."""

        def run(first_tick: int, end_tick: int, first_step: int, end_step: int) -> None:
            with self._world.computing():
                program(first_tick, end_tick, first_step, end_step)

        return run if self._world.spans_hosts else program

    def calls(self, action: Start | Wait) -> list[Callable[[], object]]:
        """What does this action, for each slot of the rank's ring."""
        return [self._call(action, slot) for slot in self._slots]

    def _call(self, action: Start | Wait, slot: int) -> Callable[[], object]:
        device, batch = self._device, self._world.batch([self._transfers[value][slot] for value in action.values])
        starts, sends = isinstance(action, Start), self._buffers.schedule.maker(action.values[0]) == self._world.rank
        places = {value: self._buffers.place_of(value) for value in action.values}
        spans = [] if device.shares_memory else [place.span(slot) for place in places.values()]
        rounded = [
            (device.strip(place, next(place.strips()), slot), self._rounded[value][slot])
            for value, place in places.items()
            if value in self._rounded
        ]
        if starts != sends or not (spans or rounded):
            return batch.start if starts else batch.wait

        def copy_and_send() -> None:
            for span in spans:
                device.pull(span)
            for numbers, message in rounded:
                _round_into(message, numbers)
            batch.start()
            if action.values[0].kind == "total":  # all replicas must step by the same numbers
                copy_in()

        def receive_and_copy() -> None:
            batch.wait()
            copy_in()

        def copy_in() -> None:
            for numbers, message in rounded:
                np.left_shift(message, 16, out=numbers.view(np.uint32), dtype=np.uint32)
            for span in spans:
                device.push(span)

        return copy_and_send if sends else receive_and_copy


def _round_into(message: Array, numbers: Array) -> None:
    """bf16 is the upper half of a float32. Ties go away from zero."""
    np.right_shift(numbers.view(np.uint32) + 0x8000, 16, out=message, casting="unsafe")
    np.copyto(message, _NAN, where=np.isnan(numbers))  # a carry could turn one into a zero


class Mail:
    """A ring for each value that stays within this host. Its operations join the rank's others in one launch."""

    def __init__(self, world: World, buffers: Buffers, itemsize: int, offset: int) -> None:
        """Rings are laid out from `offset` to `end`, in 32-bit words, and alike on all of the host's ranks."""
        self._world, self._buffers = world, buffers
        schedule = buffers.schedule
        self._rings: dict[Value, Ring] = {}
        slots = 1 << (schedule.delay + 1).bit_length()  # an error waits here for its slowest reader
        here = set(world.neighbours)
        for value, readers in schedule.readers.items():
            if not here.issuperset([schedule.maker(value), *readers]):
                continue
            size = schedule.numbers(value)
            messages = offset + (1 + len(readers)) * COUNTER_INTS
            self._rings[value] = Ring(offset, messages, size, slots, len(readers))
            offset = round_up(messages + slots * size * itemsize // 4, COUNTER_INTS)
        self.end = offset

    def carries(self, value: Value) -> bool:
        return value in self._rings

    def ops(self, action: Start | Wait) -> list[Exchange]:
        """Mail is copied as it is sent and as it is awaited, so there is nothing to post or to reclaim."""
        schedule, rank = self._buffers.schedule, self._world.rank
        sends = schedule.maker(action.values[0]) == rank
        return [
            Exchange(
                self._buffers.place_of(value),
                self._rings[value],
                None if sends else schedule.readers[value].index(rank),
                ceil_div(len(self._world.neighbours), self._world.node_cores),
                lag=action.lag,
            )
            for value in action.values
            if isinstance(action, Start) == sends
        ]


class Links(NamedTuple):
    """Of one sweep. Messages carry whatever the mail does not."""

    mail: Mail | None = None
    messages: Messages | None = None

    def parted(self, action: Start | Wait) -> tuple[list[Callable[[], object]], list[Exchange]]:
        """An action's MPI call for each slot, if it needs any, and its operations for the kernel."""
        by_mail = [value for value in action.values if self.mail and self.mail.carries(value)]
        others = [value for value in action.values if not (self.mail and self.mail.carries(value))]
        calls = self.messages.calls(action._replace(values=others)) if self.messages and others else []
        return calls, self.mail.ops(action._replace(values=by_mail)) if self.mail and by_mail else []


def open_links(world: World, device: Device, sweeps: Sequence[Buffers], transport: str) -> list[Links]:
    if world.size == 1:
        return [Links() for _ in sweeps]
    mail = _open_mail(world, device, sweeps) if transport == "auto" else None
    links = []
    for buffers, own in zip_longest(sweeps, mail or []):
        values = {value for value in buffers.schedule.readers if not (own and own.carries(value))}
        rounds = transport == "bf16" and buffers.schedule.rule is not None
        links.append(Links(own, Messages(world, device, buffers, values, rounds) if values else None))
    return links


def _open_mail(world: World, device: Device, sweeps: Sequence[Buffers]) -> list[Mail] | None:
    """Mail for each sweep, if all ranks can use it. One that waits in a kernel must not hold up its MPI messages."""
    can_wait = device.does_mail and (not world.spans_hosts or (world.polls and not device.holds_the_interpreter))
    if not all(world.gather_all(can_wait)) or len(set(world.nodes)) == world.size:
        return None
    mail: list[Mail] = []
    for buffers in sweeps:
        mail.append(Mail(world, buffers, device.dtype.itemsize, mail[-1].end if mail else COUNTER_INTS))
    window = world.shared_zeros(4 * mail[-1].end)
    if window is None:
        return None
    device.use_mail(window)
    return mail
