"""This project, through the same engine as dfa.train. Unlike the peers, it gathers and scales batches on the clock."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dfa.api import fit
from dfa.basics.arrays import Array
from dfa.bench import gpu_profile
from dfa.bench.contestants.base import Contestant, Task
from dfa.config.settings import Settings
from dfa.data.preparation import prepare
from dfa.data.samples import Samples, Splits
from dfa.model import Model
from dfa.parallel.world import World
from dfa.training.console import Console
from dfa.training.run import Run


def fit_as_a_user(task: Task) -> None:
    """It also finds the inputs' scaling, checks what was learnt, and builds a model to return."""
    workload = task.workload
    flags: dict[str, Any] = {"layers": workload.layers, "batch_size": workload.batch, "optimizer": workload.optimizer}
    with warnings.catch_warnings(action="ignore"):
        fit(task.images, task.labels, rule=task.rule, lr=task.rate, epochs=task.epochs, validation=0, **flags)


class Ours(Contestant):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants are a device, then optionally a thread count or a precision."""
        device, _, option = variant.partition(" ")
        workload = task.workload
        self._task, self._console = task, Console(False)
        self._settings = Settings(
            layers=workload.layers,
            initialiser="lecun",
            rule=task.rule,
            optimizer=workload.optimizer,
            lr=(task.rate,),
            batch_size=workload.batch,
            validation=0,
            device=device,
            threads=int(option) if option.isdigit() else None,
            precision=option if option and not option.isdigit() else "float32",
        )
        splits = Splits(Samples("", task.images.reshape(-1, *workload.shape), task.labels), None)
        self._run = Run.build(
            World(), self._settings, self._console, partial(prepare, splits, labels=np.arange(workload.sizes[-1]))
        )

    def epoch(self, epoch: int) -> Callable[[], object]:
        task, sweep, train = self._task, self._run.training, self._run.data.train

        def run() -> None:
            steps = sweep.begin(train.inputs, train.targets, task.order(epoch))
            sweep.set_rates(epoch * task.steps, task.rates(epoch) / task.rate)
            sweep.run(steps)
            self._run.worker.device.finish()

        return run

    def stage_times(self) -> list[dict[str, object]]:
        return gpu_profile.stage_times(self._run)

    def predictor(self, images: Array) -> Callable[[], Array]:
        worker = self._run.worker
        tensors = {
            f"layers.{piece.layer}.{name}": parameters.fetch(name, piece)
            for piece, parameters in worker.parameters.items()
            for name in ("weight", "bias")
        }
        return partial(Model(self._run.description, tensors, self._settings).outputs, images)
