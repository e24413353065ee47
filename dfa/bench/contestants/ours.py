"""This project, through the same engine as dfa.train. Unlike the peers, it gathers and scales batches on the clock."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dfa.bench.contestants.base import Contestant, Task
from dfa.config.settings import Settings
from dfa.data.dataset import Arrays, prepare
from dfa.data.samples import Samples, Splits
from dfa.devices.base import Array
from dfa.inference import Predictor
from dfa.network import Slice
from dfa.parallel.world import World
from dfa.training.console import Console
from dfa.training.run import Run


class Ours(Contestant):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants are a device, then optionally a thread count."""
        device, _, threads = variant.partition(" ")
        workload = task.workload
        self._task, self._console = task, Console(False)
        self._settings = Settings(
            layers=workload.sizes[1:-1],
            rule=task.rule,
            optimizer=workload.optimizer,
            lr=(task.rate,),
            batch_size=workload.batch,
            validation=0,
            device=device,
            threads=int(threads) if threads else None,
        )
        data = prepare(
            Splits(Samples("", task.images, task.labels), None), self._settings, np.arange(workload.sizes[-1])
        )
        self._run = Run.build(World(), self._settings, self._console, data)

    def epoch(self, epoch: int) -> Callable[[], object]:
        task, sweep, train = self._task, self._run.training, self._run.data.train

        def run() -> None:
            steps = sweep.begin(train.inputs, train.targets, task.order(epoch))
            sweep.set_rates(epoch * task.steps, task.rates(epoch) / task.rate)
            sweep.runner.run(steps)
            self._run.worker.device.finish()

        return run

    def predictor(self, images: Array) -> Callable[[], Array]:
        predictor = Predictor(World(), self._tensor, self._run.description, self._settings, self._console.say)
        return partial(predictor.outputs, Arrays(len(images), images))  # type: ignore[return-value]

    def _tensor(self, name: str, piece: Slice) -> Array:
        return np.concatenate(list(self._run.worker.collect(name, piece.layer))).squeeze(
            axis=1 if name == "bias" else ()
        )[piece.start : piece.stop]
