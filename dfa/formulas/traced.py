"""The formulas of one run, traced into the functions that a device compiles or evaluates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dfa.errors import DfaError
from dfa.formulas.activations import BUILT_IN, STRICTLY_RISING
from dfa.formulas.expr import Expr, derivative, evaluate, lift, ordered, variable
from dfa.formulas.losses import LOGISTIC, LOSSES, link_of
from dfa.formulas.optimizers import OPTIMIZERS, Optimizer
from dfa.formulas.stored import Formula, restore


@dataclass(frozen=True)
class Traced:
    inputs: Sequence[Expr]
    outputs: Sequence[Expr]

    def __call__(self, *values: Any) -> list[Any]:
        return evaluate(self.outputs, dict(zip(self.inputs, values, strict=True)))


class Formulas:
    """Numbers that a user may change are data here, so that changing one compiles nothing."""

    def __init__(
        self,
        loss: str = "cross-entropy",
        optimizer: str = "adam",
        signal: Callable[[Expr, Expr], Expr] | None = None,
        own_activations: Mapping[str, Formula] | None = None,
        output_activation: str = "identity",
        smoothing: tuple[float, int] = (0.0, 1),
        dense_targets: bool = False,
        activations: Sequence[Formula] = (),
        trains: bool = True,
        images: bool = False,
        for_tensors: bool = False,
    ) -> None:
        """`signal` is the rule's. `smoothing` is the part of each label to spread, and over how many classes."""
        z, y, e = map(variable, "zye")
        known = {**(own_activations or {}), **BUILT_IN}
        self.smoothing = 1 - smoothing[0], smoothing[0] / smoothing[1]
        """A target y counts as y × this[0] + this[1]."""
        self.softmax = LOSSES[loss].softmax
        output = z if link_of(loss, output_activation) == LOGISTIC else restore(known[output_activation])(z)
        self.logit = _with_slope(output if self.softmax else z, z)
        """z -> (what the softmax takes, its slope). With no softmax, the activation is a part of `loss`."""
        self.loss = _with_slope(LOSSES[loss].term(z if self.softmax else output, y), z, y)
        """(z, y) -> (term, d term / d z), where z is the output's sum, or else its log-softmax"""
        self.merit = Traced([z], [z if output_activation in STRICTLY_RISING else lift(output)])
        """z -> what the best output has most of"""
        self.ranks_by_sums = output_activation in STRICTLY_RISING
        self.trains = trains
        """Otherwise the loss and the optimizer are not used, so a program that has any others will do."""
        self.dense_targets = dense_targets
        """Whether a sample's target is a row of numbers, rather than the number of its class."""
        self.activations, self.images, self.for_tensors = list(dict.fromkeys(activations)), images, for_tensors
        """What to compile at once: activations, convolutions, and all tensor operations. Others wait until met."""
        self.signal = Traced([e, y], [lift(signal(e, y)) if signal else e])
        self.states = OPTIMIZERS[optimizer].states
        self.factors, self.optimize = _trace_optimizer(OPTIMIZERS[optimizer])
        """(rate, decay, step number) -> factors, and (gradient, weight, *state, *factors) -> (weight, *state)"""


@lru_cache(64)
def activation_with_slope(formula: Formula) -> Traced:
    """a -> (f(a), f'(a))"""
    a = variable("a")
    return _with_slope(restore(formula)(a), a)


def _with_slope(value: Expr, *inputs: Expr) -> Traced:
    return Traced(inputs, [lift(value), derivative(lift(value), inputs[0])])


def _trace_optimizer(optimizer: Optimizer) -> tuple[Traced, Traced]:
    """Splits a step in two. What all weights share is worked out once a step, on the host and in float64."""
    lr, decay, t, w, g = map(variable, ["lr", "decay", "t", "w", "g"])
    state = [variable(f"state{i}") for i in range(optimizer.states)]
    weight = w * (1 - lr * decay) if optimizer.decoupled else w
    gradient = g if optimizer.decoupled else g + decay * w
    outputs = [lift(output) for output in optimizer.step(weight, gradient, state, lr, t)]
    if len(outputs) != 1 + optimizer.states:
        raise DfaError(f"an optimizer with {optimizer.states} states must return the weight and each of them")
    per_weight = {w, g, *state}
    for node in ordered(outputs):
        if per_weight.intersection(node.args):
            per_weight.add(node)
    used = [arg for node in ordered(outputs) if node in per_weight for arg in node.args] + outputs
    factors = list(dict.fromkeys(node for node in used if node not in per_weight and node.op != "constant"))
    return Traced([lr, decay, t], factors), Traced([g, w, *state, *factors], outputs)
