"""What a function gets in place of an array while it is traced. Arithmetic on it builds the graph."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dfa import graph
from dfa.errors import DfaError
from dfa.formulas.expr import Expr, lift, variable, where
from dfa.graph import Node, Shape

Kind = Literal["b", "i", "f"]
"""Truth values, whole numbers or reals, by NumPy's letters. It decides only the type of a result's array."""
Operand = Any
"""A Tensor, or anything that NumPy makes an array of numbers of."""
_PACKAGE = Path(__file__).parents[1]
_tracing: ContextVar[bool] = ContextVar("tracing", default=False)
is_tracing = _tracing.get


@contextmanager
def tracing() -> Iterator[None]:
    """Within it, the functions of `dfa.tensor` build nodes even from arrays, and run nothing."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def is_ours(filename: str) -> bool:
    return _PACKAGE in Path(filename).parents


class ShapeError(DfaError, ValueError):
    """Shapes or indices that do not fit. The message starts with the line of the user's code."""

    def __init__(self, problem: str) -> None:
        outside = [frame for frame in traceback.extract_stack() if not is_ours(frame.filename)]
        super().__init__(f"{outside[-1].filename}, line {outside[-1].lineno}: {problem}")


def kind_of(dtype: np.dtype[Any]) -> Kind:
    if dtype.kind not in "buif":
        raise DfaError(f"a tensor must hold real numbers, not {dtype}. Let the function close over anything else")
    return "b" if dtype.kind == "b" else "f" if dtype.kind == "f" else "i"


def as_tensor(value: Operand) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    kind = kind_of(array.dtype)
    return Tensor(graph.constant(array), kind)


def widest_kind(*tensors: Tensor) -> Kind:
    """Of the result of arithmetic."""
    return "f" if any(tensor.kind == "f" for tensor in tensors) else "i"


def common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def apply(formula: Callable[..., Expr], *operands: Operand, kind: Kind | None = None) -> Tensor:
    """An elementwise formula, on operands that are broadcast to one shape."""
    tensors = list(map(as_tensor, operands))
    shape, variables = common_shape(*(tensor.shape for tensor in tensors)), [variable("x") for _ in tensors]
    bound = {name: graph.broadcast(tensor.node, shape) for name, tensor in zip(variables, tensors, strict=True)}
    return Tensor(graph.formula(lift(formula(*variables)), bound), kind or widest_kind(*tensors))


def _operator(formula: Callable[[Expr, Expr], Expr], kind: Kind | None = None) -> Callable[[Tensor, Operand], Tensor]:
    return lambda tensor, other: apply(formula, tensor, other, kind=kind)


def _logical(formula: Callable[..., Expr]) -> Callable[..., Tensor]:
    def operator(*operands: Operand) -> Tensor:
        if any(as_tensor(operand).kind != "b" for operand in operands):
            raise DfaError("&, | and ~ take truth values, such as the results of comparisons")
        return apply(formula, *operands, kind="b")

    return operator


def _method(name: str) -> Callable[..., Tensor]:
    """The function of that name in operations.py."""

    def method(*arguments: Any, out: None = None, dtype: None = None, **named: Any) -> Tensor:  # as np.sum calls it
        from dfa.tracing import operations  # which is written in terms of this class

        result: Tensor = getattr(operations, name)(*arguments, **named)
        return result

    return method


class Tensor:
    __array_ufunc__ = None  # so that an array on the left of an operator hands over to this class

    def __init__(self, node: Node, kind: Kind = "f") -> None:
        if not node.size:
            raise ShapeError(f"a tensor cannot be empty, and this has shape {node.shape}")
        self.node, self.kind = node, kind
        self.shape, self.ndim, self.size = node.shape, len(node.shape), node.size

    __add__ = _operator(lambda a, b: a + b)
    __sub__ = _operator(lambda a, b: a - b)
    __mul__ = _operator(lambda a, b: a * b)
    __truediv__ = _operator(lambda a, b: a / b, "f")
    __radd__, __rmul__ = __add__, __mul__
    __rsub__, __rtruediv__ = _operator(lambda a, b: b - a), _operator(lambda a, b: b / a, "f")
    __rpow__ = _operator(lambda a, b: b**a, "f")
    __gt__, __lt__ = _operator(lambda a, b: a > b, "b"), _operator(lambda a, b: a < b, "b")
    __ge__, __le__ = _operator(lambda a, b: a >= b, "b"), _operator(lambda a, b: a <= b, "b")
    __eq__, __ne__ = _operator(lambda a, b: a == b, "b"), _operator(lambda a, b: a != b, "b")  # type: ignore[assignment]
    __and__ = __rand__ = _logical(lambda a, b: a * b)
    __or__ = __ror__ = _logical(lambda a, b: a + b > 0)
    __invert__ = _logical(lambda a: 1 - a)
    sum, mean, argmax = _method("sum"), _method("mean"), _method("argmax")
    max, min = _method("max"), _method("min")

    def __getitem__(self, key: Any) -> Tensor:
        return _method("index")(self, key)

    def __matmul__(self, other: Operand) -> Tensor:
        return _method("matmul")(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return _method("matmul")(other, self)

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, int | float):  # small whole powers become products
            return apply(lambda a: a**exponent, self, kind=None if isinstance(exponent, int) and exponent >= 0 else "f")
        return apply(lambda a, b: a**b, self, exponent, kind="f")

    def __neg__(self) -> Tensor:
        return apply(lambda a: -a, self)

    def __abs__(self) -> Tensor:
        return apply(lambda a: where(a < 0, -a, a), self)

    def reshape(self, *shape: Any) -> Tensor:
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a single number has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise DfaError("a traced function cannot branch on a tensor's value: use dfa.tensor.where")

    def __array__(self, *_: object, **__: object) -> None:
        raise DfaError(
            "a tensor has no values while it is traced: use dfa.tensor's functions in place of NumPy's, "
            "such as `take` to index an array by a tensor, and `stack` for a list of tensors"
        )

    def __index__(self) -> int:
        raise DfaError("a shape, axis or slice cannot depend on a traced argument. Let the function close over it")

    def __float__(self) -> float:
        raise DfaError(
            "a tensor has no value while it is traced: use dfa.tensor's functions, not math's or dfa.extend's"
        )

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape})"
