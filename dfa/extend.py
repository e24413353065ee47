"""Adds users' own activations, losses, optimizers, rules, blocks and layers. Settings then accept their names."""

import runpy
from collections.abc import Callable, MutableMapping
from typing import ParamSpec, TypeVar

from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS, BUILT_IN
from dfa.formulas.expr import Expr, exp, log, maximum, minimum, sign, sqrt, tanh, where
from dfa.formulas.losses import LOSSES, Loss
from dfa.formulas.optimizers import OPTIMIZERS, Optimizer, Step
from dfa.network import Layer
from dfa.network.layers import BLOCKS, LAYERS, Builder, convolution
from dfa.network.own_block import Parts
from dfa.rules import RULES
from dfa.rules.arrivals import Arrivals
from dfa.rules.rule import Rule

__all__ = [
    "Arrivals", "Expr", "Layer", "Parts", "Rule", "activation", "block", "convolution", "exp", "layer", "log", "loss",
    "maximum", "minimum", "optimizer", "rule", "sign", "sqrt", "tanh", "where",
]  # fmt: skip

T = TypeVar("T")
P = ParamSpec("P")
_BUILT_IN = {*BUILT_IN, *LOSSES, *OPTIMIZERS, *RULES, *LAYERS} - {"local"}


def _add(registry: MutableMapping[str, T], name: str, item: T) -> None:
    if name in _BUILT_IN:
        raise DfaError(f"{name} is built in: give your own another name")
    registry[name] = item


def _explained(formula: Callable[P, T]) -> Callable[P, T]:
    def checked(*symbols: P.args, **named: P.kwargs) -> T:
        try:
            return formula(*symbols, **named)
        except (TypeError, AttributeError) as error:
            raise DfaError(
                f"{formula.__name__} may use only arithmetic and the functions of dfa.extend ({error})"
            ) from error

    return checked


def activation(formula: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A decorator for f(a)."""
    _add(ACTIVATIONS, formula.__name__, _explained(formula))
    return formula


def loss(softmax: bool = False) -> Callable[[Callable[[Expr, Expr], Expr]], Callable[[Expr, Expr], Expr]]:
    """A decorator for term(z, y). With `softmax`, z is the log of the class's probability."""

    def add(term: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
        _add(LOSSES, term.__name__, Loss(_explained(term), softmax))
        return term

    return add


def optimizer(rate: float, states: int = 0) -> Callable[[Step], Step]:
    """A decorator for step(w, g, state, lr, t), which returns [w, *state]. `rate` is the default for lr."""

    def add(step: Step) -> Step:
        _add(OPTIMIZERS, step.__name__, Optimizer(_explained(step), rate, states))
        return step

    return add


def rule(name: str, definition: Rule) -> None:
    if not isinstance(definition, Rule):
        raise DfaError(f"rule {name} must be a Rule, such as Rule(cotangent=your_function)")
    _add(RULES, name, definition)


def block(pattern: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator for f(x, parts, *numbers), for words of --layers that match the pattern. x is one sample."""

    def add(function: Callable[P, T]) -> Callable[P, T]:
        _add(BLOCKS, pattern, function)
        return function

    return add


def layer(pattern: str) -> Callable[[Builder], Builder]:
    """A decorator for build(input shape, activation, *numbers), for words of --layers that match the pattern."""

    def add(build: Builder) -> Builder:
        _add(LAYERS, pattern, build)
        return build

    return add


def load_plugin(path: str) -> None:
    try:
        runpy.run_path(path)
    except Exception as error:
        raise DfaError(f"{path}: {type(error).__name__}: {error}") from None
