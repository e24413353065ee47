"""Symbolic elementwise expressions: traced from Python, differentiated, and evaluated by NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dfa.errors import DfaError


class Expr:
    """A node of a formula. Arithmetic on nodes builds further nodes."""

    def __init__(self, op: str, *args: Expr | float, value: float = 0.0, name: str = "") -> None:
        self.op = op
        self.args = tuple(map(lift, args))
        self.value = value
        self.name = name

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number

    def __add__(self, other: Expr | float) -> Expr:
        other = lift(other)
        return other if self.equals(0) else self if other.equals(0) else _node("add", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        other = lift(other)
        if self.equals(0) or other.equals(1):
            return self
        return other if other.equals(0) or self.equals(1) else _node("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return _node("negative", self)

    def __sub__(self, other: Expr | float) -> Expr:
        return self + -lift(other)

    def __rsub__(self, other: float) -> Expr:
        return lift(other) - self

    def __truediv__(self, other: Expr | float) -> Expr:
        return self if self.equals(0) else _node("divide", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return lift(other) / self

    def __pow__(self, exponent: Expr | float) -> Expr:
        if isinstance(exponent, Expr) or exponent not in range(9):
            return _node("power", self, exponent)
        return self ** (exponent - 1) * self if exponent else lift(1)

    def __rpow__(self, base: float) -> Expr:
        return _node("power", base, self)

    def __gt__(self, other: Expr | float) -> Expr:
        return _node("greater", self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return _node("greater", other, self)

    def __ge__(self, other: Expr | float) -> Expr:
        return _node("at_least", self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return _node("at_least", other, self)

    def __eq__(self, other: Expr | float) -> Expr:  # type: ignore[override]
        return (self >= other) * (self <= other)

    def __ne__(self, other: Expr | float) -> Expr:  # type: ignore[override]
        return 1 - (self == other)

    __hash__ = object.__hash__  # dictionaries and sets tell nodes apart by identity

    def __abs__(self) -> Expr:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        raise DfaError("a formula cannot branch with `if`, `max` or `min`: use `where`, `maximum` or `minimum`")


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition != 0, a, b).astype(np.result_type(condition, a, b), copy=False)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ["add", "multiply", "negative", "divide", "power", "maximum"]},
    **{op: getattr(np, op) for op in ["exp", "log", "sqrt", "tanh"]},
    "greater": lambda a, b: np.greater(a, b).astype(np.result_type(a, b)),
    "at_least": lambda a, b: np.greater_equal(a, b).astype(np.result_type(a, b)),
    "where": _where,
}
ARITY = dict.fromkeys(FUNCTIONS, 2) | dict.fromkeys(["negative", "exp", "log", "sqrt", "tanh"], 1) | {"where": 3}


def lift(term: Expr | float) -> Expr:
    return term if isinstance(term, Expr) else Expr("constant", value=float(term))


def variable(name: str) -> Expr:
    return Expr("variable", name=name)


def _node(op: str, *args: Expr | float) -> Expr:
    node = Expr(op, *args)
    if all(arg.op == "constant" for arg in node.args):
        return lift(FUNCTIONS[op](*(arg.value for arg in node.args)))
    return node


def exp(x: Expr | float) -> Expr:
    return _node("exp", x)


def log(x: Expr | float) -> Expr:
    return _node("log", x)


def sqrt(x: Expr | float) -> Expr:
    return _node("sqrt", x)


def tanh(x: Expr | float) -> Expr:
    return _node("tanh", x)


def maximum(a: Expr | float, b: Expr | float) -> Expr:
    return _node("maximum", a, b)


def minimum(a: Expr | float, b: Expr | float) -> Expr:
    return -maximum(-lift(a), -lift(b))


def where(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    a, b = lift(a), lift(b)
    return a if a.equals(0) and b.equals(0) else _node("where", condition, a, b)


def sign(x: Expr) -> Expr:
    return (x > 0) - (x < 0)


def ordered(roots: Iterable[Expr], leaves: Iterable[Expr] = ()) -> list[Expr]:
    """Every node under `roots`, once, after its arguments. The walk stops short of `leaves`."""
    seen = set(leaves)
    nodes: list[Expr] = []

    def visit(node: Expr) -> None:
        if node not in seen:
            seen.add(node)
            for arg in node.args:
                visit(arg)
            nodes.append(node)

    for root in roots:
        visit(root)
    return nodes


def evaluate(roots: Sequence[Expr], given: Mapping[Expr, Any]) -> list[Any]:
    """The values of `roots` in NumPy, from the values of their variables."""
    values = dict(given)
    for node in ordered(roots, given):
        values[node] = node.value if node.op == "constant" else FUNCTIONS[node.op](*(values[a] for a in node.args))
    return [values[root] for root in roots]


def derivative(root: Expr, by: Expr) -> Expr:
    """d root / d by, in forward mode. It shares nodes with `root`, so the pair is cheap to compute."""
    slopes = {by: lift(1)}
    for node in ordered([root], [by]):
        slopes[node] = chain_rule(node, [slopes[arg] for arg in node.args])
    return slopes[root]


def _change_in_power(power: Expr, in_base: Expr, in_exponent: Expr) -> Expr:
    """The comparisons keep 0 × ∞ out of it, where the exponent or the base is zero."""
    base, exponent = power.args
    change = in_base * exponent * base ** (exponent - (exponent != 0))
    return change if in_exponent.equals(0) else change + in_exponent * power * log(base + (base == 0))


def chain_rule(node: Expr, d: list[Expr]) -> Expr:
    """The change in a node, from the change in each of its arguments."""
    if all(slope.equals(0) for slope in d):
        return lift(0)
    x = node.args
    rules: dict[str, Callable[[], Expr]] = {
        "add": lambda: d[0] + d[1],
        "multiply": lambda: d[0] * x[1] + x[0] * d[1],
        "negative": lambda: -d[0],
        "divide": lambda: (d[0] - node * d[1]) / x[1],
        "power": lambda: _change_in_power(node, d[0], d[1]),
        "maximum": lambda: where(x[0] > x[1], d[0], d[1]),
        "exp": lambda: d[0] * node,
        "log": lambda: d[0] / x[0],
        "sqrt": lambda: 0.5 * d[0] / node,
        "tanh": lambda: d[0] * (1 - node * node),
        "greater": lambda: lift(0),
        "at_least": lambda: lift(0),
        "where": lambda: where(x[0], d[1], d[2]),
    }
    return rules[node.op]()
