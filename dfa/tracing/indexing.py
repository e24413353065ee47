"""NumPy's indexing, as the rows that a `take` picks."""

import math
from typing import Any

import numpy as np

from dfa import graph
from dfa.basics.arrays import EXACT_IN_FLOAT32, Array
from dfa.formulas import expr
from dfa.tracing import ShapeError, Tensor, apply, as_tensor, common_shape


def picked(x: Tensor, places: Array | Tensor, axes: int) -> Tensor:
    """`places` number the combinations of x's first `axes` axes. The other axes come along whole."""
    height, rest = math.prod(x.shape[:axes]), x.shape[axes:]
    if height > EXACT_IN_FLOAT32:
        raise ShapeError(f"this indexes among {height:,} places, and the limit is {EXACT_IN_FLOAT32:,}")
    indices = as_tensor(places)
    rows = graph.take(graph.reshape(x.node, (height, math.prod(rest))), indices.node)
    return Tensor(graph.reshape(rows, (*indices.shape, *rest)), x.kind)


def index(x: Tensor, key: Any) -> Tensor:
    keys = key if isinstance(key, tuple) else (key,)
    parts = _spelt_out(x, [np.asarray(part) if isinstance(part, list) else part for part in keys])
    if any(isinstance(part, Tensor) for part in parts):
        return _by_tensors(x, parts)
    if all(part is None or _is_whole(part) for part in parts):
        return Tensor(graph.reshape(x.node, np.broadcast_to(0, x.shape)[tuple(parts)].shape), x.kind)
    axes = x.ndim
    while _is_whole(parts[-1]):
        parts, axes = parts[:-1], axes - 1
    try:
        places = np.arange(math.prod(x.shape[:axes])).reshape(x.shape[:axes])[tuple(parts)]
    except (IndexError, TypeError, ValueError) as error:
        raise ShapeError(f"{error}, for shape {x.shape}") from None
    return picked(x, np.asarray(places), axes)


def _spelt_out(x: Tensor, parts: list[Any]) -> list[Any]:
    """With a whole slice for each axis that an ellipsis, or the key's end, leaves out."""
    named = sum(map(_axes_taken, parts))
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    if named > x.ndim or len(ellipses) > 1:
        raise ShapeError(f"there are too many indices for shape {x.shape}")
    gap = ellipses[0] if ellipses else len(parts)
    return [*parts[:gap], *[slice(None)] * (x.ndim - named), *parts[gap + 1 :]]


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and all(end is None for end in (part.start, part.stop, part.step))


def _by_tensors(x: Tensor, parts: list[Any]) -> Tensor:
    """Slices go first. Then the indexed axes come to the front, and are picked together."""
    x = index(x, tuple(part if part is None or isinstance(part, slice) else slice(None) for part in parts))
    chosen = [axis for axis, part in enumerate(parts) if not (part is None or isinstance(part, slice))]
    others = [axis for axis in range(x.ndim) if axis not in chosen]
    indices = [_in_range(parts[axis], x.shape[axis]) for axis in chosen]
    common_shape(*(each.shape for each in indices))
    places = indices[0]
    for axis, each in zip(chosen[1:], indices[1:], strict=True):
        places = places * x.shape[axis] + each
    result = picked(Tensor(graph.permute(x.node, chosen + others), x.kind), places, len(chosen))
    if chosen != list(range(chosen[0], chosen[-1] + 1)):
        return result
    # Neighbouring indices leave their axes where they were, as in NumPy.
    new, before = places.ndim, chosen[0]
    axes = [*range(new, new + before), *range(new), *range(new + before, result.ndim)]
    return Tensor(graph.permute(result.node, axes), x.kind)


def _in_range(part: Any, length: int) -> Tensor:
    """A negative index counts from the end. A traced one cannot be checked, so it is held within the axis."""
    indices = as_tensor(part)
    if indices.kind != "i":
        raise ShapeError("indices must be whole numbers. For a traced mask, use dfa.tensor.where")
    if not isinstance(part, Tensor):
        if not -length <= np.min(part) <= np.max(part) < length:
            raise ShapeError(f"an index is out of bounds for an axis of length {length}")
        return as_tensor(np.asarray(part) % length)
    return apply(lambda i: expr.minimum(expr.maximum(i + (i < 0) * length, 0), length - 1), indices)
