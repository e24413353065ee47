"""Symbolic elementwise expressions: traced from Python, differentiated, and evaluated by NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dfa.errors import DfaError


class Expr:
    """A node of a formula. Arithmetic on nodes builds further nodes."""

    __array_ufunc__ = None  # so that a NumPy number on the left of an operator hands over to this class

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

    def __array__(self, *_: object, **__: object) -> None:
        raise DfaError("a formula may use only arithmetic and the functions of dfa.extend, not NumPy's or dfa.tensor's")

    def __bool__(self) -> bool:
        raise DfaError("a formula cannot branch with `if`, `max` or `min`: use `where`, `maximum` or `minimum`")


def lift(term: Expr | float) -> Expr:
    return term if isinstance(term, Expr) else Expr("constant", value=float(term))


def variable(name: str) -> Expr:
    return Expr("variable", name=name)


def _node(op: str, *args: Expr | float) -> Expr:
    node = Expr(op, *args)
    if all(arg.op == "constant" for arg in node.args):
        return lift(FUNCTIONS[op].numpy(*(arg.value for arg in node.args)))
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
        if node.op == "constant":
            values[node] = node.value
        else:
            values[node] = FUNCTIONS[node.op].numpy(*(values[arg] for arg in node.args))
    return [values[root] for root in roots]


def derivative(root: Expr, by: Expr) -> Expr:
    """d root / d by, in forward mode. It shares nodes with `root`, so the pair is cheap to compute."""
    slopes = {by: lift(1)}
    for node in ordered([root], [by]):
        changes = [slopes[arg] for arg in node.args]
        slopes[node] = chain_rule(node, changes)
        is_root = node.op == "sqrt" or (node.op == "power" and changes[1].equals(0))
        if is_root and changes[0].op != "constant":  # infinitely steep at 0, where a ReLU may hold its argument still
            slopes[node] = where(changes[0], slopes[node], 0)
    return slopes[root]


def chain_rule(node: Expr, changes: list[Expr]) -> Expr:
    """The change in a node, from the change in each of its arguments."""
    if all(change.equals(0) for change in changes):
        return lift(0)
    return FUNCTIONS[node.op].change(node, node.args, changes)


class Function(NamedTuple):
    """All that there is to know about an elementwise function."""

    arity: int
    numpy: Callable[..., Any]
    c: str
    """OpenCL C, on values of type `vec`."""
    onnx: str
    change: Callable[[Expr, Sequence[Expr], Sequence[Expr]], Expr]
    """In its value y, from its arguments x and their changes d."""


def _change_in_power(y: Expr, x: Sequence[Expr], d: Sequence[Expr]) -> Expr:
    """The comparisons keep 0 × ∞ out of it, where the exponent or the base is zero."""
    base, exponent = x
    change = d[0] * exponent * base ** (exponent - (exponent != 0))
    return change if d[1].equals(0) else change + d[1] * y * log(base + (base == 0))


def _as_numbers(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: compare(a, b).astype(np.result_type(a, b))


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition != 0, a, b).astype(np.result_type(condition, a, b), copy=False)


FUNCTIONS: dict[str, Function] = {
    "add": Function(2, np.add, "{} + {}", "Add", lambda y, x, d: d[0] + d[1]),
    "multiply": Function(2, np.multiply, "{} * {}", "Mul", lambda y, x, d: d[0] * x[1] + x[0] * d[1]),
    "negative": Function(1, np.negative, "-{}", "Neg", lambda y, x, d: -d[0]),
    "divide": Function(2, np.divide, "{} / {}", "Div", lambda y, x, d: (d[0] - y * d[1]) / x[1]),
    "power": Function(2, np.power, "pow({}, {})", "Pow", _change_in_power),
    "maximum": Function(2, np.maximum, "maximum({}, {})", "Max", lambda y, x, d: where(x[0] > x[1], d[0], d[1])),
    "exp": Function(1, np.exp, "exponential({})", "Exp", lambda y, x, d: d[0] * y),
    "log": Function(1, np.log, "log({})", "Log", lambda y, x, d: d[0] / x[0]),
    "sqrt": Function(1, np.sqrt, "square_root({})", "Sqrt", lambda y, x, d: 0.5 * d[0] / y),
    "tanh": Function(1, np.tanh, "hyperbolic_tangent({})", "Tanh", lambda y, x, d: d[0] * (1 - y * y)),
    "greater": Function(2, _as_numbers(np.greater), "{} > {} ? (vec)1 : (vec)0", "Greater", lambda y, x, d: lift(0)),
    "at_least": Function(
        2, _as_numbers(np.greater_equal), "{} >= {} ? (vec)1 : (vec)0", "GreaterOrEqual", lambda y, x, d: lift(0)
    ),
    "where": Function(3, _where, "{} != (vec)0 ? {} : {}", "Where", lambda y, x, d: where(x[0], d[1], d[2])),
}
"""A row here gives a function to every device, to both modes of autodiff, to model files and to ONNX."""
