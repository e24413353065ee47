"""Runs a saved model forward, on any number of ranks."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div, even_parts
from dfa.config.settings import Settings
from dfa.data.dataset import Arrays
from dfa.devices.choose import Demand, open_device
from dfa.engine import slice_graph
from dfa.engine.slice_graph import Situation
from dfa.engine.sweep import Job
from dfa.engine.worker import Source, Worker
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath
from dfa.network import Slice
from dfa.network.block import Block, weights_in
from dfa.parallel.placement import place
from dfa.parallel.world import World
from dfa.passes.keep_zeros import input_matmuls
from dfa.runs.description import Description

_NUMBERS_A_PASS = 1 << 22
_TALL_BATCH = 240
_SMALL_BATCHES = 8, 48
"""Small requests have programs of their own, so that a few samples do not pay for a tall batch."""
_WAKING_THREADS = 10
"""Threads repay waking up for one short launch only on this many times the work that they need in training."""
_MOVABLE_OFFSET = 4
"""A larger offset would cost digits, if it were taken away after the sum."""


class Predictor:
    def __init__(
        self,
        world: World,
        model: Source | None,
        description: Description,
        settings: Settings,
        say: Callable[[str], None],
    ) -> None:
        """Only rank 0 has the model. `settings` chooses the device."""
        self._world, self._description, self._say = world, description, say
        self._scaling, self._model = _keeping_zeros(description, model)
        self._settings = replace(settings, precision=description.precision)
        self._placement = place(description.network, world.size)
        self._unit = 1 if description.network.is_language else _TALL_BATCH  # a window alone is many rows
        fitting = _NUMBERS_A_PASS // math.prod(description.network.layers[-1].shape)
        self._pass = max(1, fitting // self._unit) * self._unit
        self._workers: dict[bool, Worker] = {}
        self._singles: dict[np.dtype, Callable[[Array], Array]] = {}
        self._turn = threading.Lock()
        """A request has the workers' buffers to itself."""

    def run(self, arrays: Arrays, finish: Callable[[Array], Array]) -> Array | None:
        """On rank 0, what `finish` makes of the output layer's sums. It gets some rows at a time."""
        with self._turn:
            return self._run(arrays, finish)

    def _run(self, arrays: Arrays, finish: Callable[[Array], Array]) -> Array | None:
        worker, inputs = self.worker(arrays.rows), arrays.spread(self._world, self._placement).inputs
        sweep = next((sweep for sweep in worker.sweeps if arrays.rows <= sweep.schedule.batch), worker.sweeps[-1])
        parts = []
        for rows in even_parts(range(arrays.rows), ceil_div(arrays.rows, self._pass), self._unit):
            results = sweep.run_all(inputs, None, np.arange(rows.start, rows.stop, dtype=np.int32))
            if (sums := self._world.move(results, self._placement.helper, 0)) is not None:
                parts.append(finish(sums))
        worker.device.forget_samples()  # the caller may change them, or free them
        if self._world.rank:
            return None
        whole = np.concatenate(parts)
        return whole.reshape(arrays.rows, -1, *whole.shape[1:]) if self._description.network.is_language else whole

    def single(self, sample: Array) -> Array:
        """The sums for one encoded sample in one process, with as little work as possible for each call."""
        with self._turn:
            if not (replay := self._singles.get(sample.dtype)):
                replay = self._singles[sample.dtype] = self._lone_worker.sweeps[0].replayer(sample)
            return replay(sample)

    def worker(self, rows: int) -> Worker:
        """One for small requests and one for large, since they suit different threads and layouts."""
        large = rows > _SMALL_BATCHES[-1] or self._pass <= _SMALL_BATCHES[-1]
        if large not in self._workers:
            self._workers[large] = self._load([self._pass] if large else _SMALL_BATCHES, rows)
        return self._workers[large]

    @cached_property
    def _lone_worker(self) -> Worker:
        return self._load([1], 1)

    def _load(self, sizes: Sequence[int], rows: int) -> Worker:
        """`rows` are those of the request that it is first needed for."""
        network, large = self._description.network, sizes[-1] > _SMALL_BATCHES[-1]
        stage = network.step_work(min(_TALL_BATCH, sizes[0]), trains=False) / (1 if large else _WAKING_THREADS)
        demand = Demand(stage, rows * network.sample_work)
        jobs = [Job.forward(network, self._placement, samples, scored=False) for samples in sizes]
        jobs = [job._replace(bounds=self._description.encoding.device_bounds) for job in jobs]
        device = open_device(self._world, self._settings, self._description.formulas(trains=False), demand, self._say)
        worker = Worker(self._world, device, jobs, self._scaling, self._settings.transport)
        for name in worker.tensor_names:
            worker.scatter(name, self._model)
        return worker


def _keeping_zeros(description: Description, model: Source | None) -> tuple[Array, Source | None]:
    """Moves the inputs' offsets into the first bias. A zero then stays a zero, and a device can skip its weights."""
    scale, offset = scaling = description.encoding.device_scaling
    first = description.network.layers[0]
    if not (names := _input_layer(first)):
        return scaling, model
    (weight, bias), moved = names, np.where(np.abs(offset) <= _MOVABLE_OFFSET, offset, 0)

    def shifts(piece: Slice) -> Array:
        assert model
        if first.sliceable:
            parts = even_parts(piece.neurons, ceil_div(piece.width * len(moved), _NUMBERS_A_PASS))
            return np.concatenate([(model(weight, Slice(0, p.start, p.stop)) * moved).sum(axis=1) for p in parts])
        whole = model(weight, Slice(0, 0, first.parameters(first.width)[weight][0]))
        is_transposed = weights_in(first, first.width)[weight].transposed
        rows = whole.reshape(-1, len(moved)) if is_transposed else whole.reshape(len(moved), -1).T
        return np.asarray((rows * moved).sum(axis=1))

    def source(name: str, piece: Slice) -> Array:
        assert model
        if (name, piece.layer) != (bias, 0):
            return model(name, piece)
        return np.asarray(model(name, piece) + shifts(piece), description.precision)

    return np.array([scale, offset - moved]), source if model else None


def _input_layer(block: Block) -> tuple[str, str] | None:
    """The names of W and b, if the block uses its input only in W x + b, and b nowhere else."""
    if block.input_frame:  # its padding takes no offset
        return None
    alone = Situation(block, block.width, (math.prod(block.input_shape),), None, (1,), None)
    readers = Readers(slice_graph.optimised(alone).outputs)
    match input_matmuls(readers):
        case [Node(inputs=(_, right, start))]:
            weight, bias = beneath(right), beneath(start)
            if weight.primitive == bias.primitive == "argument" and readers.sole(bias):
                names = weight.detail.which, bias.detail.which
                is_vector = len(block.parameters(block.width)[names[1]]) == 1
                return names if is_vector and names[0] in weights_in(block, block.width) else None
    return None
