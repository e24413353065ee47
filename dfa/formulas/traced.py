"""The formulas of one run, traced into the functions that a device compiles or evaluates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dfa.formulas.activations import ACTIVATIONS
from dfa.formulas.expr import Expr, derivative, evaluate, lift, ordered, variable
from dfa.formulas.losses import LOSSES
from dfa.formulas.optimizers import OPTIMIZERS, Optimizer


@dataclass(frozen=True)
class Function:
    inputs: Sequence[Expr]
    outputs: Sequence[Expr]

    def __call__(self, *values: Any) -> list[Any]:
        return evaluate(self.outputs, dict(zip(self.inputs, values, strict=True)))


class Formulas:
    """Holds every known activation, so that one compiled program serves any network."""

    def __init__(self, loss: str, optimizer: str) -> None:
        a, z, y = variable("a"), variable("z"), variable("y")
        self.activations = {name: _with_slope(f(a), a) for name, f in ACTIVATIONS.items()}
        """a -> (f(a), f'(a))"""
        self.loss = _with_slope(LOSSES[loss].term(z, y), z, y)
        """(z, y) -> (term, d term / d z)"""
        self.softmax = LOSSES[loss].softmax
        self.states = OPTIMIZERS[optimizer].states
        self.factors, self.optimize = _trace_optimizer(OPTIMIZERS[optimizer])
        """(rate, step number) -> factors, and (gradient, weight, *state, *factors) -> (weight, *state)"""


def _with_slope(value: Expr, *inputs: Expr) -> Function:
    return Function(inputs, [lift(value), derivative(lift(value), inputs[0])])


def _trace_optimizer(optimizer: Optimizer) -> tuple[Function, Function]:
    """Splits a step in two. What depends only on the rate and the step number is worked out once, in float64."""
    lr, t, w, g = map(variable, ["lr", "t", "w", "g"])
    state = [variable(f"state{i}") for i in range(optimizer.states)]
    outputs = [lift(output) for output in optimizer.step(w, g, state, lr, t)]
    per_weight = {w, g, *state}
    for node in ordered(outputs):
        if per_weight.intersection(node.args):
            per_weight.add(node)
    used = [arg for node in ordered(outputs) if node in per_weight for arg in node.args] + outputs
    factors = list(dict.fromkeys(node for node in used if node not in per_weight and node.op != "constant"))
    return Function([lr, t], factors), Function([g, w, *state, *factors], outputs)
