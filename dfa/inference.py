"""Runs a saved model forward, on any number of ranks."""

from collections.abc import Callable

import numpy as np

from dfa.config.settings import Settings
from dfa.data.dataset import Arrays
from dfa.devices.base import Array
from dfa.devices.choose import open_device
from dfa.devices.memory import ceil_div, even_parts
from dfa.engine.worker import Job, Source, Worker
from dfa.formulas.traced import Formulas
from dfa.parallel.placement import place
from dfa.parallel.world import World
from dfa.runs.model_file import Description

_OUTPUTS_A_PASS = 1 << 22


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
        network = description.network
        self._world, self._placement = world, place(network, world.size)
        self._pass = max(1, _OUTPUTS_A_PASS // network.outputs // 240) * 240
        # Small requests have programs of their own, so that one sample does not pay for a tall batch.
        jobs = [Job.forward(network, self._placement, samples, scored=False) for samples in (1, 8, 48, self._pass)]
        formulas = Formulas(description.loss, Settings.optimizer)  # the program that training has most likely cached
        device = open_device(world, settings, formulas, network.step_work(240, trains=False), say)
        self._worker = Worker(world, device, jobs, description.encoding.scaling, settings.transport)
        for name in self._worker.tensor_names:
            self._worker.scatter(name, model)
        self.device = device.name

    def outputs(self, arrays: Arrays) -> Array | None:
        """The output layer's values, on rank 0."""
        inputs = arrays.spread(self._world, self._placement).inputs
        sweep = next((s for s in self._worker.sweeps if arrays.rows <= s.schedule.batch), self._worker.sweeps[-1])
        parts = []
        for rows in even_parts(range(arrays.rows), ceil_div(arrays.rows, self._pass), 240):
            results = sweep.run_all(inputs, None, np.arange(rows.start, rows.stop, dtype=np.int32))
            parts.append(self._world.move(results, self._placement.helper, 0))
        return np.concatenate([part for part in parts if part is not None]) if self._world.rank == 0 else None
