"""The paper's model of the speed-up: forward passes take turns, and updates run at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dfa.parallel.schedule import Task


class Prediction(NamedTuple):
    """Seconds a step, with a core for each rank and free messages."""

    single: float
    parallel: float

    @property
    def speedup(self) -> float:
        return self.single / self.parallel


def is_forward(task: Task) -> bool:
    return task.kind in ("forward", "score")


def paper_model(ranks: Sequence[Mapping[Task, float]]) -> Prediction:
    """From each rank's uncontended task times. Backprop's backward passes take turns too."""
    serial: dict[tuple[str, int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for rank, times in enumerate(ranks):
        for task, seconds in times.items():
            if task.kind != "update":
                serial[task.kind, task.piece.layer if task.piece else -1][rank] += seconds
    updates = max(sum(seconds for task, seconds in times.items() if task.kind == "update") for times in ranks)
    single = sum(sum(times.values()) for times in ranks)
    return Prediction(single, sum(max(slices.values()) for slices in serial.values()) + updates)
