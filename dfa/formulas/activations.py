"""Activation functions. Their derivatives come from automatic differentiation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dfa.formulas.expr import Expr, evaluate, lift, maximum, tanh, variable
from dfa.formulas.stored import Formula, store

_GELU = math.sqrt(2 / math.pi)
ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda a: maximum(a, 0),
    "tanh": tanh,
    "sigmoid": lambda a: 0.5 * tanh(0.5 * a) + 0.5,  # 1 / (1 + exp(-a)), in a form that cannot overflow
    "identity": lambda a: a,
    "leaky-relu": lambda a: maximum(a, 0.1 * a),
    "gelu": lambda a: 0.5 * a * (1 + tanh(a * (_GELU + 0.044715 * _GELU * a * a))),  # the tanh form, as in GPT-2
    "silu": lambda a: a * (0.5 * tanh(0.5 * a) + 0.5),
}
BUILT_IN = {name: store(ACTIVATIONS[name]) for name in ("relu", "tanh", "sigmoid", "identity")}
"""A model file knows these by name. It holds the formula of any other, whose name a user may take over."""
NEVER_FALLING = [*BUILT_IN.values(), store(ACTIVATIONS["leaky-relu"])]
"""Max pooling can come before these."""
STRICTLY_RISING = ("identity", "tanh", "sigmoid")
"""The largest sum gives the largest output. It still tells classes apart when their outputs have both rounded to 1."""


def formula_of(name: str) -> Formula:
    return BUILT_IN.get(name) or store(ACTIVATIONS[name])


class Reach(NamedTuple):
    """The bounds of an activation's values. Either may be infinite."""

    low: float = -math.inf
    high: float = math.inf


def reach(name: str) -> Reach:
    """Found by trying it: a bound is an extreme that stays put when the sums double."""
    a, sums = variable("a"), np.linspace(-40, 40, 8001)
    with np.errstate(all="ignore"):
        near, far = (evaluate([lift(ACTIVATIONS[name](a))], {a: sums * times})[0] for times in (1, 2))
    low, high = float(np.nanmin(far)), float(np.nanmax(far))
    return Reach(
        low if np.nanmin(near) - low < 0.05 else -math.inf, high if high - np.nanmax(near) < 0.05 else math.inf
    )
