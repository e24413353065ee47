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
LOGISTIC = "logistic"
"""The link of sigmoid outputs under a loss with a sigmoid of its own. The two are one, applied once."""


def link_of(loss: str, output_activation: str) -> str:
    link = LOSSES[loss].link
    return LOGISTIC if link == output_activation == "sigmoid" else link


def loss_with_link(link: str) -> str:
    return next(name for name in LOSSES if link in (link_of(name, "identity"), link_of(name, "sigmoid")))
