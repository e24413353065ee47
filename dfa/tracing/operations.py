"""The operations that NumPy has too, with its arguments."""

import builtins
import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dfa import graph
from dfa.formulas import expr
from dfa.formulas.expr import Expr
from dfa.tracing import Operand, ShapeError, Tensor, apply, as_tensor, common_shape, indexing, widest_kind

Axes = int | Sequence[int] | None
index = indexing.index
_MANY_MATRICES, _SMALL_MATMUL = 64, 4096
"""Each matrix of a batch is an operation of its own, so many small ones are multiplied elementwise instead."""


def unary(formula: Callable[[Expr], Expr]) -> Callable[[Operand], Tensor]:
    """An elementwise formula as an operation."""
    return lambda x: apply(formula, x, kind="f")


exp, log, sqrt, tanh = map(unary, [expr.exp, expr.log, expr.sqrt, expr.tanh])
reciprocal = unary(lambda a: 1 / a)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply(expr.maximum, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply(expr.minimum, a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    return apply(expr.where, condition, a, b, kind=widest_kind(as_tensor(a), as_tensor(b)))


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    return Tensor(_reduced("sum", x, axis, keepdims), widest_kind(x))


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    return Tensor(_reduced("max", x, axis, keepdims), x.kind)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    return Tensor((-max(-x, axis, keepdims)).node, x.kind)


def stop_gradient(x: Operand) -> Tensor:
    x = as_tensor(x)
    return Tensor(graph.held_constant(x.node), x.kind)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    total = sum(x, axis, keepdims)
    return total / (as_tensor(x).size // total.size)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first of the largest, where a NaN is the largest of all."""
    x = as_tensor(x)
    (along,) = _axes(x, axis) if axis is not None else (None,)
    shape = [length if along in (None, each) else 1 for each, length in enumerate(x.shape)]
    places = np.arange(math.prod(shape)).reshape(shape)
    return -max(where((x >= max(x, axis, keepdims=True)) | (x != x), -places, -places.size), axis, keepdims)


def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    x = as_tensor(x)
    try:
        new = np.broadcast_to(0, (x.size,)).reshape(shape).shape
    except ValueError:
        raise ShapeError(f"shape {x.shape} cannot be reshaped to {shape}") from None
    return Tensor(graph.reshape(x.node, new), x.kind)


def transpose(x: Operand, axes: Axes = None) -> Tensor:
    x = as_tensor(x)
    order = _axes(x, axes) if axes is not None else tuple(reversed(range(x.ndim)))
    if len(order) != x.ndim:
        raise ShapeError(f"{axes} does not name each axis of shape {x.shape}")
    return Tensor(graph.permute(x.node, order), x.kind)


def concatenate(tensors: Sequence[Operand], axis: int | None = 0) -> Tensor:
    parts = [as_tensor(each) if axis is not None else reshape(each, -1) for each in tensors]
    if not parts:
        raise ShapeError("there is nothing to concatenate")
    (along,) = _axes(parts[0], axis or 0)
    if len({(part.ndim, *part.shape[:along], *part.shape[along + 1 :]) for part in parts}) > 1:
        raise ShapeError(f"shapes {' and '.join(str(part.shape) for part in parts)} differ off axis {along}")
    *starts, length = accumulate((part.shape[along] for part in parts), initial=0)
    whole = reduce(
        Tensor.__add__, (padded(part, along, start, length) for part, start in zip(parts, starts, strict=True))
    )
    return Tensor(whole.node, "b" if all(part.kind == "b" for part in parts) else widest_kind(*parts))


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    parts = [as_tensor(each)[None] for each in tensors]
    joined = concatenate(parts)
    (along,) = _axes(joined, axis)
    return joined.transpose([*range(1, along + 1), 0, *range(along + 1, joined.ndim)])


def padded(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Among zeros that make one axis this long."""
    ahead, behind = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    places = np.arange(ahead)[:, None] * length + start + np.arange(x.shape[axis])
    rows = graph.scatter_add(graph.reshape(x.node, (places.size, behind)), graph.constant(places), ahead * length)
    return Tensor(graph.reshape(rows, (*x.shape[:axis], length, *x.shape[axis + 1 :])), x.kind)


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    x = as_tensor(x) if axis is not None else reshape(x, -1)
    (along,) = _axes(x, axis or 0)
    whole = indices * 1 if isinstance(indices, Tensor) else np.asarray(indices) * 1  # truth values are no mask here
    return index(x, (*[slice(None)] * along, whole))


def matmul(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-builtins.min(2, b.ndim)]:
        raise ShapeError(f"shapes {a.shape} and {b.shape} cannot be multiplied as matrices")
    if b.node.per_sample and not a.node.per_sample and a.ndim <= 2 and b.ndim <= 2:  # a block's weights go on the right
        return matmul(b.T, a.T).T
    terms, columns = a.shape[-1], b.shape[-1:] if b.ndim > 1 else ()
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *columns)
    if b.ndim <= 2:  # one tall matmul does the whole batch
        left, right = a.reshape(1, -1, terms), b.reshape(1, terms, -1)
    else:
        left, right = _stacked(a, batch, (*a.shape[-2:-1], terms)), _stacked(b, batch, b.shape[-2:])
        left = left.reshape(len(right), -1, terms)
    if len(left) > _MANY_MATRICES and left.shape[1] * terms * right.shape[2] <= _SMALL_MATMUL:
        products: Tensor = left[:, :, :, None] * right[:, None]
        return products.sum(axis=2).reshape(shape)
    return Tensor(graph.reshape(graph.contract(left.node, right.node), shape), widest_kind(a, b))


def dot(a: Operand, b: Operand) -> Tensor:
    """Of vectors and matrices."""
    if as_tensor(b).ndim > 2:
        raise ShapeError("dot takes a vector or a matrix on the right. For a batch of matrices, use @")
    return matmul(a, b)


def _stacked(x: Tensor, batch: tuple[int, ...], matrix: tuple[int, ...]) -> Tensor:
    return Tensor(graph.broadcast(x.node, (*batch, *matrix)), x.kind).reshape(-1, *matrix)


def _axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    try:
        return tuple(range(x.ndim)) if axis is None else tuple(normalize_axis_tuple(axis, x.ndim))
    except ValueError:
        raise ShapeError(f"axis {axis} does not fit shape {x.shape}") from None


def _reduced(how: str, x: Tensor, axis: Axes, keepdims: bool) -> graph.Node:
    axes = _axes(x, axis)
    node = graph.reduce(how, x.node, axes)
    return node if keepdims else graph.reshape(node, tuple(n for each, n in enumerate(x.shape) if each not in axes))
