"""Learning-rate schedules: the factor on the rate at steps 0, 1, ... of a run of `total` steps."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]
Factors = NDArray[np.float64]
WARM_UP = 0.05


def _warmed(decay: Callable[[Factors], Factors]) -> Callable[[Steps, int], Factors]:
    def schedule(step: Steps, total: int) -> Factors:
        warm = max(1, round(WARM_UP * total))
        return np.where(step < warm, (step + 1) / warm, decay((step - warm) / max(1, total - warm)))

    return schedule


SCHEDULES: dict[str, Callable[[Steps, int], Factors]] = {
    "linear": _warmed(lambda done: 1 - done),
    "cosine": _warmed(lambda done: (1 + np.cos(np.pi * done)) / 2),
    "constant": lambda step, total: np.ones(len(step)),
}
