"""Optimizers: pure functions from (weight, gradient, state, rate, step number) to (weight, *state)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dfa.formulas.expr import Expr, sqrt

Step = Callable[[Expr, Expr, Sequence[Expr], Expr, Expr], Sequence[Expr]]


@dataclass(frozen=True)
class Optimizer:
    step: Step
    default_rate: float
    states: int = 0
    """How many numbers it keeps for each weight. All start at zero."""


def _sgd(w: Expr, g: Expr, state: Sequence[Expr], lr: Expr, t: Expr) -> Sequence[Expr]:
    return [w + -lr * g]


def _adam(w: Expr, g: Expr, state: Sequence[Expr], lr: Expr, t: Expr) -> Sequence[Expr]:
    """Kingma and Ba 2015, with both bias corrections moved into factors that all weights share."""
    beta1, beta2, epsilon = 0.9, 0.999, 1e-8
    m = beta1 * state[0] + (1 - beta1) * g
    v = beta2 * state[1] + (1 - beta2) * g * g
    correction = sqrt(1 - beta2**t)
    rate = lr * correction / (1 - beta1**t)
    return [w + -rate * (m / (sqrt(v) + epsilon * correction)), m, v]


OPTIMIZERS: dict[str, Optimizer] = {
    "sgd": Optimizer(_sgd, default_rate=0.05),
    "adam": Optimizer(_adam, default_rate=3e-3, states=2),
}
