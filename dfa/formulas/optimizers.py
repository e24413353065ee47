"""Optimizers: pure functions from (weight, gradient, state, rate, step number) to (weight, *state)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dfa.formulas.expr import Expr, maximum, minimum, sign, sqrt, where

Step = Callable[[Expr, Expr, Sequence[Expr], Expr, Expr], Sequence[Expr]]


@dataclass(frozen=True)
class Optimizer:
    step: Step
    default_rate: float
    states: int = 0
    """How many numbers it keeps for each weight. All start at zero."""
    decoupled: bool = False
    """Whether --l2 shrinks the weights directly, rather than adding to the gradient."""
    proportional: bool = False
    """Whether a step grows with the gradient, where others divide its size out."""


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


def _momentum(w: Expr, g: Expr, state: Sequence[Expr], lr: Expr, t: Expr) -> Sequence[Expr]:
    velocity = 0.9 * state[0] + g
    return [w + -lr * velocity, velocity]


def _rmsprop(w: Expr, g: Expr, state: Sequence[Expr], lr: Expr, t: Expr) -> Sequence[Expr]:
    square = 0.99 * state[0] + 0.01 * g * g
    return [w + -lr * (g / (sqrt(square) + 1e-8)), square]


def _rprop(w: Expr, g: Expr, state: Sequence[Expr], lr: Expr, t: Expr) -> Sequence[Expr]:
    """Riedmiller and Braun 1993, without undoing a step that overshot. The rate is the first step's size."""
    size, direction = where(state[0] > 0, state[0], lr), sign(g)
    agreement = direction * state[1]
    size = minimum(maximum(size * where(agreement > 0, 1.2, where(agreement < 0, 0.5, 1)), 1e-9), 10)
    direction = where(agreement < 0, 0, direction)
    return [w - direction * size, size, direction]


OPTIMIZERS: dict[str, Optimizer] = {
    "sgd": Optimizer(_sgd, default_rate=0.05, proportional=True),
    "adam": Optimizer(_adam, default_rate=3e-3, states=2),
    "adamw": Optimizer(_adam, default_rate=3e-3, states=2, decoupled=True),  # Loshchilov and Hutter 2019
    "momentum": Optimizer(_momentum, default_rate=0.01, states=1, proportional=True),
    "rmsprop": Optimizer(_rmsprop, default_rate=1e-3, states=1),
    "rprop": Optimizer(_rprop, default_rate=0.1, states=2),
}
