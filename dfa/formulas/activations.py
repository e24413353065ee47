"""Activation functions. Their derivatives come from automatic differentiation."""

from collections.abc import Callable

from dfa.formulas.expr import Expr, maximum, tanh

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda a: maximum(a, 0),
    "tanh": tanh,
    "sigmoid": lambda a: 0.5 * tanh(0.5 * a) + 0.5,  # 1 / (1 + exp(-a)), in a form that cannot overflow
    "identity": lambda a: a,
}
BUILT_IN = tuple(ACTIVATIONS)
"""None of them ever falls, so max pooling can come before them."""
