"""Losses. Each is a term for one output `z` and its target `y`; a sample's loss is the sum of its terms."""

from collections.abc import Callable
from dataclasses import dataclass

from dfa.formulas.expr import Expr


@dataclass(frozen=True)
class Loss:
    term: Callable[[Expr, Expr], Expr]
    softmax: bool = False
    """Whether `z` is the log-softmax of the output layer rather than its raw value."""


LOSSES: dict[str, Loss] = {
    "cross-entropy": Loss(lambda z, y: -y * z, softmax=True),
}
