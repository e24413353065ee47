"""An activation as plain data, so that a model file can hold a user's own formula and still contain no code."""

from collections.abc import Callable, Sequence
from typing import Any

from dfa.formulas.expr import ARITY, Expr, lift, ordered, variable

Stored = Sequence[Sequence[Any]]
"""A row for each node: its operation, then a constant's value or its arguments' row numbers. Row 0 is the input."""
_MOST_NODES = 400


def store(activation: Callable[[Expr], Expr]) -> Stored:
    a = variable("a")
    nodes = ordered([a, lift(activation(a))])
    rows = {node: row for row, node in enumerate(nodes)}
    return [[node.op, *([node.value] if node.op == "constant" else (rows[arg] for arg in node.args))] for node in nodes]


def restore(stored: Stored) -> Callable[[Expr], Expr]:
    """Raises ValueError, TypeError, KeyError or IndexError for anything but a formula."""

    def activation(a: Expr) -> Expr:
        nodes = [a]
        for op, *rest in stored[1:]:
            if len(rest) != (1 if op == "constant" else ARITY[op]) or len(nodes) > _MOST_NODES:
                raise ValueError(f"a malformed formula at {op}")
            nodes.append(lift(rest[0]) if op == "constant" else Expr(op, *(nodes[row] for row in rest)))
        return nodes[-1]

    activation(variable("a"))
    return activation
