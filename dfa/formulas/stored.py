"""An activation as plain data, so that a model file can hold a user's own formula and still contain no code."""

from collections.abc import Callable, Sequence
from typing import Any

from dfa.formulas.expr import FUNCTIONS, Expr, lift, ordered, variable

Formula = tuple[tuple[Any, ...], ...]
"""A row for each node: its operation, then a constant's value or its arguments' row numbers. Row 0 is the input."""
MOST_NODES = 400


def store(activation: Callable[[Expr], Expr]) -> Formula:
    a = variable("a")
    nodes = ordered([a, lift(activation(a))])
    rows = {node: row for row, node in enumerate(nodes)}
    return tuple(
        (node.op, node.value) if node.op == "constant" else (node.op, *(rows[arg] for arg in node.args))
        for node in nodes
    )


def checked(rows: Sequence[Sequence[Any]]) -> Formula:
    """From a file. Raises ValueError, TypeError, KeyError or IndexError for anything but a formula."""
    return store(restore(rows))


def restore(rows: Sequence[Sequence[Any]]) -> Callable[[Expr], Expr]:
    def activation(a: Expr) -> Expr:
        nodes = [a]
        for op, *rest in rows[1:]:
            if len(rest) != (1 if op == "constant" else FUNCTIONS[op].arity) or len(nodes) > MOST_NODES:
                raise ValueError(f"a malformed formula at {op}")
            nodes.append(lift(rest[0]) if op == "constant" else Expr(op, *(nodes[row] for row in rest)))
        return nodes[-1]

    return activation
