"""scikit-learn's MLPClassifier. It has backprop only, draws its own weights, and keeps one rate for an epoch."""

from collections.abc import Callable

import numpy as np
from sklearn.neural_network import MLPClassifier
from threadpoolctl import ThreadpoolController

from dfa.basics.arrays import Array
from dfa.bench.contestants.base import Contestant, Task


class Sklearn(Contestant):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants are thread counts."""
        workload = task.workload
        self._task, self._threads, self._pools = task, int(variant), ThreadpoolController()
        self._inputs = task.scaled(task.images)
        self._model = MLPClassifier(
            workload.sizes[1:-1], solver=workload.optimizer, alpha=0, batch_size=workload.batch,
            learning_rate_init=task.rate, momentum=0, nesterovs_momentum=False, shuffle=False, random_state=0,
        )  # fmt: skip

    def epoch(self, epoch: int) -> Callable[[], object]:
        task = self._task
        order = task.order(epoch)
        inputs, labels = self._inputs[order], task.labels[order]
        if epoch:
            self._model._optimizer.learning_rate = self._model._optimizer.learning_rate_init = float(
                task.rates(epoch).mean()
            )

        def run() -> None:
            with self._pools.limit(limits=self._threads):
                self._model.partial_fit(inputs, labels, classes=np.arange(task.workload.sizes[-1]))

        return run

    def predictor(self, images: Array) -> Callable[[], Array]:
        inputs = self._task.scaled(images)
        return lambda: np.asarray(self._model.predict_proba(inputs))
