"""Losses. Each is a term for one output `z` and its target `y`; a sample's loss is the sum of its terms."""

from collections.abc import Callable
from dataclasses import dataclass

from dfa.formulas.expr import Expr, exp, log, maximum


@dataclass(frozen=True)
class Loss:
    term: Callable[[Expr, Expr], Expr]
    softmax: bool = False
    """Whether `z` is the log-softmax of the output layer rather than its raw value."""
    link: str = "softmax"
    """How a model trained with it turns class scores into probabilities."""


LOSSES: dict[str, Loss] = {
    "cross-entropy": Loss(lambda z, y: -y * z, softmax=True),
    "squared-error": Loss(lambda z, y: 0.5 * (z - y) ** 2, link="linear"),
    "binary-cross-entropy": Loss(lambda z, y: maximum(z, 0) - y * z + log(1 + exp(-abs(z))), link="sigmoid"),
    "hinge": Loss(lambda z, y: maximum(1 - (2 * y - 1) * z, 0)),  # each class against the rest
}
