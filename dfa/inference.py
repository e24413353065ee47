"""Runs a saved model forward, on any number of ranks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dfa.config.settings import Settings
from dfa.data.dataset import Arrays
from dfa.devices.base import Array
from dfa.devices.choose import open_device
from dfa.devices.memory import ceil_div, even_parts
from dfa.engine.sweep import Job
from dfa.engine.worker import Source, Worker
from dfa.parallel.placement import place
from dfa.parallel.world import World
from dfa.runs.description import Description

_OUTPUTS_A_PASS = 1 << 22
_SMALL_BATCHES = 1, 8, 48
"""Small requests have programs of their own, so that one sample does not pay for a tall batch."""
_WAKING_THREADS = 3
"""Threads repay waking up for one short launch only on this many times the work that they need in training."""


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
        self._world, self._model, self._description, self._say = world, model, description, say
        self._settings = replace(settings, precision=description.precision)
        self._placement = place(description.network, world.size)
        self._pass = max(1, _OUTPUTS_A_PASS // description.network.outputs // 240) * 240
        self._workers: dict[bool, Worker] = {}
        self._singles: dict[np.dtype, Callable[[Array], Array]] = {}

    def sums(self, arrays: Arrays) -> Array | None:
        """The output layer's sums, on rank 0."""
        worker, inputs = self.worker(arrays.rows), arrays.spread(self._world, self._placement).inputs
        sweep = next((sweep for sweep in worker.sweeps if arrays.rows <= sweep.schedule.batch), worker.sweeps[-1])
        parts = []
        for rows in even_parts(range(arrays.rows), ceil_div(arrays.rows, self._pass), 240):
            results = sweep.run_all(inputs, None, np.arange(rows.start, rows.stop, dtype=np.int32))
            parts.append(self._world.move(results, self._placement.helper, 0))
        worker.device.forget_samples()  # the caller may change them, or free them
        return np.concatenate([part for part in parts if part is not None]) if self._world.rank == 0 else None

    def single(self, sample: Array) -> Array:
        """The same for one encoded sample in one process, with as little work as possible for each call."""
        if sample.dtype not in self._singles:
            worker = self.worker(1)
            self._singles[sample.dtype] = worker.sweeps[0].replayer(sample)
        return self._singles[sample.dtype](sample)

    def worker(self, rows: int) -> Worker:
        """One for small requests and one for large, since they suit different threads and layouts."""
        network, large = self._description.network, rows > _SMALL_BATCHES[-1]
        if large not in self._workers:
            work = (
                network.step_work(240, trains=False) if large else network.step_work(1, trains=False) / _WAKING_THREADS
            )
            sizes = [self._pass] if large else _SMALL_BATCHES
            jobs = [Job.forward(network, self._placement, samples, scored=False) for samples in sizes]
            device = open_device(self._world, self._settings, self._description.formulas(), work, self._say)
            worker = Worker(
                self._world, device, jobs, self._description.encoding.device_scaling, self._settings.transport
            )
            for name in worker.tensor_names:
                worker.scatter(name, self._model)
            self._workers[large] = worker
        return self._workers[large]
