"""One rank's share of a network, on its device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dfa import machine
from dfa.devices.base import Array, Device
from dfa.devices.memory import Arena, View, ceil_div, even_parts, round_up, row_stride
from dfa.engine.buffers import Buffers
from dfa.engine.links import Link, Messages, open_mail
from dfa.engine.lowering import Lowering
from dfa.engine.parameters import reserve
from dfa.engine.runner import Runner
from dfa.network import Network, Slice
from dfa.parallel.actions import ring_slots
from dfa.parallel.placement import Placement
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World

Source = Callable[[str, Slice], Array]
"""source(name, slice): those neurons' rows of a layer's weight, bias or feedback, as a model file has them."""

_PORTION = 1 << 22  # numbers that a rank loads, sends or saves at a time


class Job(NamedTuple):
    schedule: Schedule
    samples: int
    """The most in one pass."""
    rates: Sequence[float] = ()
    """Each layer's learning rate."""
    computes: bool = True
    """False leaves only the messages, to time them."""

    @staticmethod
    def forward(network: Network, placement: Placement, samples: int, scored: bool) -> Job:
        """Forward passes in equal batches, tall enough to use each weight many times."""
        batch = len(even_parts(range(samples), ceil_div(samples, 240))[0])
        return Job(Schedule(network, placement, batch, scored=scored), samples)


class Sweep:
    """Passes over some samples with one schedule."""

    def __init__(self, worker: Worker, job: Job, arena: Arena) -> None:
        self.schedule, self._worker = job.schedule, worker
        self.buffers = Buffers(
            job.schedule, worker.world.rank, worker.device, arena, ceil_div(job.samples, job.schedule.batch)
        )
        lowering = Lowering(self.buffers, worker.parameters, job.rates)
        self._ops = {task: list(lowering.ops(task)) for task in job.schedule.tasks[worker.world.rank]}
        self._ops = self._ops if job.computes else dict.fromkeys(self._ops, [])
        self._samples = 0

    def bind(self, scaling: Array, link: Link | None) -> None:
        device = self._worker.device
        if self.buffers.has("scaling"):
            device.write(self.buffers.scaling(), scaling)
        if self.buffers.has("ones"):
            device.write(self.buffers.ones(), 1.0)
        self.runner = Runner(self._worker.world.rank, device, self.schedule, self._ops, link)

    def begin(self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32]) -> range:
        """Starts a pass over the samples listed in `order`. Returns its steps."""
        self._worker.device.feed(inputs, targets, order)
        self._samples = len(order)
        return range(ceil_div(len(order), self.schedule.batch))

    def run_all(self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32]) -> Array | None:
        """One whole pass. The helper gets its results."""
        steps = self.begin(inputs, targets, order)
        self.runner.run(steps)
        return self.results(steps) if self._worker.is_helper else None

    def set_rates(self, steps_done: int, factors: Array) -> None:
        """`factors` multiplies the learning rates in each step of this pass."""
        device, count = self._worker.device, len(factors)
        for rate in self.buffers.rates:
            columns = device.formulas.factors(rate * factors, steps_done + 1.0 + np.arange(count))
            if columns:
                device.write_steps(self.buffers.factors(rate), range(count), np.column_stack(columns))

    def results(self, steps: range) -> Array:
        """On the helper, a row for each sample of these steps: its loss and best output, or with no targets, its outputs."""
        view = self.buffers.scores() if self.schedule.scored else self.buffers.predictions()
        return self._worker.device.read_steps(view, steps)[: self._samples - steps.start * self.schedule.batch]


class Worker:
    def __init__(
        self, world: World, device: Device, jobs: Sequence[Job], scaling: Array, transport: str = "auto"
    ) -> None:
        """All jobs share the first one's network and placement, and its weights."""
        self.world, self.device = world, device
        first = jobs[0].schedule
        self.network: Network = first.network
        self.placement: Placement = first.placement
        self.is_helper = world.rank == first.placement.helper
        self.tensor_names = ["weight", "bias"] + ["feedback"] * (first.rule == "dfa")
        world.attempt(lambda: self._check_memory(jobs), world.neighbours[:1])
        world.attempt(lambda: self._allocate(jobs))
        buffers = [sweep.buffers for sweep in self.sweeps]
        mail = open_mail(world, device, buffers) if transport == "auto" else None
        self.uses_mail = mail is not None
        links: Sequence[Link | None] = mail or [
            Messages(world, device, each) if world.size > 1 else None for each in buffers
        ]
        for sweep, link in zip(self.sweeps, links, strict=True):
            sweep.bind(scaling, link)

    def draw(self, name: str, source: Source) -> None:
        """Fills tensors from a source that every rank can consult."""
        for piece, portion in self._portions(name):
            if piece in self.parameters:
                self.device.write(self._view(name, piece, portion), np.atleast_2d(source(name, portion).T))

    def scatter(self, name: str, source: Source | None, layers: Sequence[int] | None = None) -> None:
        """Fills tensors from a source that only rank 0 has."""
        for piece, portion in self._portions(name, layers):
            values = self.world.move(source(name, portion) if source else None, 0, self.placement.owner[piece])
            if values is not None:
                self.device.write(self._view(name, piece, portion), np.atleast_2d(values.T))

    def collect(self, name: str, layer: int) -> Iterator[Array]:
        """Streams a tensor's rows to rank 0. Every rank must run this to its end."""
        for piece, portion in self._portions(name, [layer]):
            own = self.device.read(self._view(name, piece, portion)).T if piece in self.parameters else None
            values = self.world.move(own, self.placement.owner[piece], 0)
            if values is not None:
                yield values

    def _view(self, name: str, piece: Slice, portion: Slice) -> View:
        return (
            self.parameters[piece]
            .named()[name]
            .cut(None, range(portion.start - piece.start, portion.stop - piece.start))
        )

    def _portions(self, name: str, layers: Sequence[int] | None = None) -> Iterator[tuple[Slice, Slice]]:
        for layer in range(len(self.network.layers)) if layers is None else layers:
            if not self.network.tensor_shape(name, layer):
                continue
            depth = max(self.network.layers[layer].inputs, self.network.outputs)
            for piece in self.placement.layers[layer]:
                for part in even_parts(piece.neurons, ceil_div(piece.width * depth, _PORTION), 16):
                    yield piece, Slice(layer, part.start, part.stop)

    def _allocate(self, jobs: Sequence[Job]) -> None:
        arena = Arena()
        owned = self.placement.owned[self.world.rank]
        self.parameters = {piece: reserve(self.device, arena, jobs[0].schedule, piece) for piece in owned}
        self.parameter_bytes = arena.size * self.device.dtype.itemsize
        self.sweeps = [Sweep(self, job, arena) for job in jobs]
        self.device.allocate(arena)

    def _check_memory(self, jobs: Sequence[Job]) -> None:
        """An estimate for this host's ranks together, made before anything of that size is laid out."""
        numbers, trains = 0, bool(jobs[0].schedule.rule)
        for rank in self.world.neighbours:
            rows = sum(job.schedule.batch * ring_slots(job.schedule, rank) for job in jobs)
            for piece in self.placement.owned[rank]:
                inputs = self.network.layers[piece.layer].inputs
                copies = 1 + trains * (self.device.formulas.states + (jobs[0].schedule.micro_batches > 1))
                numbers += round_up(piece.width, 16) * (inputs * copies + trains * self.network.outputs)
                numbers += rows * (row_stride(inputs) + 2 * trains * row_stride(piece.width))
        advice = " on this host. Use smaller layers or batches, or more hosts"
        machine.require_memory(numbers * self.device.dtype.itemsize, f"the network {self.network}", advice)
