"""Passes over some samples with one schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dfa import graph
from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div, even_parts
from dfa.devices import numpy_images
from dfa.devices.base import Device, paged_zeros
from dfa.devices.memory import Arena, View
from dfa.engine.buffers import Buffers
from dfa.engine.learning import Learning
from dfa.engine.links import Links
from dfa.engine.parameters import Parameters
from dfa.engine.runner import Event, Runner
from dfa.engine.tasks import Tasks
from dfa.errors import DfaError
from dfa.graph.rewriting import beneath
from dfa.lowering.memory import Memory
from dfa.network import Network, Slice
from dfa.parallel.placement import Placement
from dfa.parallel.schedule import Schedule, Task

_STAGED_NUMBERS = 1 << 25
_FORWARD_ROWS, _FORWARD_IMAGES = 288, 16
"""The rows of a forward pass's matmuls, as six blocks of whole tiles, and the fewest samples."""
_FORWARD_TOKENS = 512


class Job(NamedTuple):
    schedule: Schedule
    samples: int
    """The most in one pass."""
    learning: Learning = Learning()
    skipped: tuple[str, ...] = ()
    """The kinds of task that send and receive, but compute nothing."""
    late_offsets: Array | None = None
    """The part of each input's offset that is added after the first layer's matmuls, so that its zeros stay zero."""
    keeps_outputs: bool = True
    """False is for a pass of which only the loss is wanted, even if its targets are rows of numbers."""
    bounds: Array | None = None
    """The least and the most of each input, for a mapped file. Samples in memory are held within them already."""
    keeps_cotangents: bool = False
    """Whether what backprop passes to each slice stays to be read."""

    @staticmethod
    def forward(network: Network, placement: Placement, samples: int, scored: bool) -> Job:
        """Forward passes in equal batches, tall enough to use each weight many times."""
        fewest = ceil_div(_FORWARD_TOKENS, network.positions) if network.is_language else _FORWARD_IMAGES
        tallest = max(_FORWARD_ROWS // max(layer.positions for layer in network.layers), fewest)
        batch = len(even_parts(range(samples), ceil_div(samples, tallest))[0])
        return Job(Schedule(network, placement, batch, scored=scored), samples)


class Sweep:
    def __init__(
        self, job: Job, rank: int, device: Device, arena: Arena, parameters: Mapping[Slice, Parameters]
    ) -> None:
        schedule = self.schedule = job.schedule
        self.learning, self._bounds = job.learning, job.bounds
        self._rank, self._device = rank, device
        self.buffers = Buffers(schedule, rank, device, arena, ceil_div(job.samples, schedule.whole_batch))
        self._late_offsets = job.late_offsets if device.skips_zeros else None
        keeps_outputs, keeps_zeros = job.keeps_outputs and device.formulas.dense_targets, self._late_offsets is not None
        self._memory = Memory(arena, device.spare_numbers)
        self.tasks = Tasks(
            self.buffers, self._memory, parameters, job.learning, keeps_outputs, keeps_zeros, job.keeps_cotangents
        )
        for task in schedule.tasks[rank]:
            for value in schedule.needs(task):  # a message needs a place, even if no graph reads it
                self.buffers.place_of(value)
        ops = {task: self.tasks.ops(task) for task in schedule.tasks[rank]}
        self.ops = {task: [] if task.kind in job.skipped else found for task, found in ops.items()}
        self.longest_leg = max(1, _STAGED_NUMBERS // (schedule.whole_batch * schedule.network.inputs))
        """The steps whose samples fit in a staging area, in case they are streamed."""

    def bind(self, scaling: Array, links: Links) -> None:
        if self.buffers.has("late offsets") and self._late_offsets is not None:
            self._device.write(self.buffers.late_offsets(), self._late_offsets)
            scaling = np.array([scaling[0], scaling[1] - self._late_offsets])
        if self.buffers.has("scaling"):
            self._device.write(self.buffers.scaling(), scaling)
        self._memory.write_constants(self._device)
        self.runner = Runner(self._rank, self._device, self.schedule, self.ops, links)

    def begin(self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32]) -> range:
        """Starts a pass over the samples listed in `order`. Returns its steps."""
        self._data, self._order = (inputs, targets), order
        self._streams = inputs is not None and (
            isinstance(inputs, np.memmap) or inputs.nbytes > self._device.largest_buffer
        )
        if not self._streams:
            self._device.feed(inputs, targets, order)
        return range(ceil_div(len(order), self.schedule.whole_batch))

    def run(self, steps: range, events: list[Event] | None = None) -> None:
        if not (self._streams and steps):
            self.runner.run(steps, events)
            return
        # The pipeline stays full from one staging to the next, so the weights are those of data in memory.
        ticks = self.runner.ticks(steps)
        for first in range(0, len(ticks), self.longest_leg):
            some = ticks[first : first + self.longest_leg]
            self._stage(steps, some)
            self.runner.run(steps, events, some)

    def run_all(self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32]) -> Array | None:
        """One whole pass. A helper gets its results."""
        steps = self.begin(inputs, targets, order)
        for first in steps[:: self.longest_leg]:
            self.run(steps[first : first + self.longest_leg])
        return self.results(steps) if self.schedule.placement.helps(self._rank) else None

    def replayer(self, like: Array) -> Callable[[Array], Array]:
        """For one rank and a batch of one: a function from a sample to its outputs, with everything bound
        beforehand.
        """
        device, order = self._device, np.zeros(1, np.int32)
        held = paged_zeros(like.size, like.dtype).reshape(1, -1)
        program, view = self.runner.program(self.schedule.tasks[0]), self.buffers.predictions()
        outputs, span = device.strip(view, next(view.strips())), view.span()

        flat, is_remote = held[0], not device.shares_memory

        def replay(sample: Array) -> Array:
            flat[...] = sample.ravel()
            if device.fed is not held or is_remote:
                device.forget_samples()
                device.feed(held, None, order)
            program(0, 1, 0, 1)
            if is_remote:
                device.pull(span)
            return outputs.copy()

        return replay

    def set_rates(self, steps_done: int, factors: Array) -> None:
        """`factors` multiplies the learning rates in each step of this pass."""
        numbers = steps_done + 1.0 + np.arange(len(factors))
        for rate, decay in self.buffers.rates:
            if columns := self._device.formulas.factors(rate * factors, np.full(len(factors), decay), numbers):
                self._fill(self.buffers.factors(rate, decay), np.column_stack(columns))

    def set_draws(self, keys: Array, moves: Array | None) -> None:
        """For this pass: each step's dropout key, and each row's move."""
        if self.buffers.has("keys"):
            self._fill(self.buffers.keys(), keys[:, None])
        if self.buffers.has("moves") and moves is not None:
            rows = range(self.buffers.first_row, self.buffers.first_row + self.schedule.batch)
            self._fill(self.buffers.moves(), moves.take(self._positions(range(len(keys)), rows), axis=0, mode="clip"))

    def results(self, steps: range) -> Array:
        """On a helper, a row for each sample, or position, of these steps: its loss and best output, then all its
        outputs, where kept.
        """
        views = [getattr(self.buffers, name)() for name in ("scores", "predictions") if self.buffers.has(name)]
        rows = np.hstack([self._device.read_steps(view, steps) for view in views])
        whole, tall = self.schedule.whole_batch, self.schedule.network.positions
        own = rows.reshape(len(steps), -1, rows.shape[1])[:, : len(self._own_rows(whole)) * tall]
        full_steps, rest = divmod(len(self._order) - steps.start * whole, whole)
        samples = full_steps * len(self._own_rows(whole)) + len(self._own_rows(rest))
        return own.reshape(-1, rows.shape[1])[: samples * tall]

    def samples_of(self, steps: range) -> NDArray[np.int32]:
        """Those that `results` is for."""
        positions = self._positions(steps, self._own_rows(self.schedule.whole_batch))
        return self._order[positions[positions < len(self._order)]]

    def _own_rows(self, samples: int) -> range:
        """This replica's share of a batch that has so many samples."""
        return range(self.buffers.first_row, min(samples, self.buffers.first_row + self.schedule.batch))

    def _positions(self, steps: range, rows: range) -> NDArray[np.int64]:
        """In the pass, of these rows of each step's batch."""
        starts = np.arange(steps.start, steps.stop) * self.schedule.whole_batch
        return np.add.outer(starts, np.arange(rows.start, rows.stop)).ravel()

    def last_delta(self, piece: Slice, samples: int) -> Array:
        """This replica's δa, in the last step of a pass this long. A convolution has a row for each pixel."""
        (step, last), lowering = divmod(samples - 1, self.schedule.whole_batch), self.tasks.lowerings[piece]
        rows = len(self._own_rows(last + 1))
        if not rows:
            return np.zeros((0, piece.width), self._device.dtype)

        def read(node: graph.Node) -> Array:
            view = lowering.place(node).stored
            return self._device.read(self.buffers.of_samples(view, range(rows)), step % view.matrix.slots)

        nodes = graph.ordered(self.tasks.graphs[piece].outputs)
        delta = read(next(beneath(node.inputs[0]) for node in nodes if node.primitive == "sum_rows"))
        for winners in (node for node in nodes if node.primitive == "extra" and node.detail == "winners"):
            cells, grid = (-1, *winners.shape[1:]), winners.inputs[0].detail.grid
            delta = numpy_images.unpool(delta.reshape(cells), read(winners).reshape(cells), grid)
        return delta.reshape(-1, piece.width)

    def _fill(self, table: View, rows: Array) -> None:
        self._device.write_steps(table, range(len(rows) // len(table.rows)), rows)

    def _reads_samples(self, task: Task) -> bool:
        return not task.piece or task.piece.layer == 0 or self.schedule.rules[task.piece.layer].route == "local"

    def _stage(self, steps: range, ticks: range) -> None:
        """Reads just the samples that these ticks use, in the order that they lie on the disk."""
        (inputs, targets), batch = self._data, self.schedule.whole_batch
        assert inputs is not None
        readers = [task for task in self.schedule.tasks[self._rank] if self._reads_samples(task)]
        used = [tick - lag for lag in {task.lag for task in readers} for tick in ticks if tick - lag in steps]
        first = min(used, default=steps.start) * batch
        stretch = self._order[first : (max(used, default=steps.start) + 1) * batch]
        is_used = np.isin((first + np.arange(len(stretch))) // batch, used or [steps.start])
        wanted, order = np.unique(np.where(is_used, stretch, stretch[0]), return_inverse=True)
        stays_bytes = inputs.dtype == np.uint8 and self._bounds is None
        staged = np.ascontiguousarray(
            inputs[wanted].reshape(len(wanted), -1), np.uint8 if stays_bytes else self._device.dtype
        )
        if staged.dtype != np.uint8 and not np.isfinite([staged.min(), staged.max()]).all():
            raise DfaError(f"sample {wanted[np.isfinite(staged).all(axis=1).argmin()]} holds NaN or infinity")
        if self._bounds is not None:
            np.clip(staged, *self._bounds.astype(staged.dtype), out=staged)
        self._device.feed(
            staged, None if targets is None else targets[wanted], order.astype(np.int32), first, len(self._order)
        )
