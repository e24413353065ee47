"""The operations of neural networks. Images are [samples, height, width, channels], as in the trainer."""

from functools import reduce

import numpy as np

from dfa.basics.arrays import EXACT_IN_FLOAT32, Array
from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS
from dfa.network import Pair
from dfa.tensor import graph, operations
from dfa.tensor.indexing import picked
from dfa.tensor.tracing import Operand, ShapeError, Tensor, apply, as_tensor
from dfa.tensor.transforms import traced_or_at_once


@traced_or_at_once(1)
def relu(x: Operand) -> Tensor:
    return apply(ACTIVATIONS["relu"], x)


@traced_or_at_once(1)
def sigmoid(x: Operand) -> Tensor:
    """Unlike the trainer's, it keeps its digits far below zero, where a logarithm may be taken of it."""
    x = as_tensor(x)
    small = operations.exp(operations.where(x > 0, -x, x))
    result: Tensor = operations.where(x > 0, 1.0, small) / (1 + small)
    return result


@traced_or_at_once(1)
def softmax(x: Operand, axis: int = -1) -> Tensor:
    weights = operations.exp(_lowered(x, axis))
    result: Tensor = weights / weights.sum(axis, keepdims=True)
    return result


@traced_or_at_once(1)
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """It stays finite where a softmax would round to 0."""
    x = _lowered(x, axis)
    result: Tensor = x - operations.log(operations.exp(x).sum(axis, keepdims=True))
    return result


def _lowered(x: Operand, axis: int) -> Tensor:
    """So that the largest is 0 and nothing overflows. Any shift gives the same softmax."""
    result: Tensor = x - operations.stop_gradient(operations.max(x, axis, keepdims=True))
    return result


@traced_or_at_once(2)
def mean_squared_error(predictions: Operand, targets: Operand) -> Tensor:
    predictions, targets = as_tensor(predictions), as_tensor(targets)
    if predictions.shape != targets.shape:
        raise ShapeError(f"the predictions have shape {predictions.shape}, and the targets {targets.shape}")
    return apply(lambda a, b: (a - b) ** 2, predictions, targets).mean()


@traced_or_at_once(1)
def dropout(x: Operand, rate: float, seed: Operand = 0) -> Tensor:
    """Zeroes that share of the entries and scales up the rest. The same seed drops the same ones, on any device."""
    x, seed = as_tensor(x), as_tensor(seed if isinstance(seed, Tensor) else seed % EXACT_IN_FLOAT32)
    if isinstance(rate, Tensor) or not 0 <= rate < 1 or seed.shape or seed.kind != "i":
        raise DfaError("dropout takes a fixed rate from 0 to below 1, and one whole number as its seed")
    return apply(lambda a, mask: a * mask, x, Tensor(graph.dropout_mask(abs(seed).node, x.shape, rate)))


@traced_or_at_once(2)
def conv2d(x: Operand, weights: Operand, stride: int | Pair = 1, padding: int | Pair = 0) -> Tensor:
    """`weights` are [out, in, height, width], as in a model file. The kernel is not flipped."""
    x, weights = as_tensor(x), as_tensor(weights)
    if x.ndim != 4 or weights.ndim != 4 or x.shape[3] != weights.shape[1]:
        raise ShapeError(
            "conv2d takes [samples, height, width, in] and [out, in, height, width], "
            f"and not {x.shape} and {weights.shape}"
        )
    for axis, pad in enumerate(_pair(padding, least=0), 1):
        if pad:
            x = operations.padded(x, axis, pad, x.shape[axis] + 2 * pad)
    windows = _windows(x, (weights.shape[2], weights.shape[3]), _pair(stride, least=1))
    patches = picked(x, windows, axes=3).reshape(*windows.shape[:3], -1)
    result: Tensor = patches @ weights.transpose(2, 3, 1, 0).reshape(-1, len(weights))
    return result


@traced_or_at_once(1)
def max_pool(x: Operand, size: int | Pair = 2, stride: int | Pair | None = None) -> Tensor:
    """By default the cells do not overlap. The gradient goes to each cell's first winner."""
    x = as_tensor(x)
    if x.ndim != 4:
        raise ShapeError(f"max_pool takes [samples, height, width, channels], and not {x.shape}")
    windows = _windows(x, _pair(size, least=1), _pair(size if stride is None else stride, least=1))
    taps = [picked(x, windows[..., tap], axes=3) for tap in range(windows.shape[-1])]
    result: Tensor = reduce(lambda best, tap: operations.maximum(tap, best), taps)
    return result


def _windows(x: Tensor, size: Pair, stride: Pair) -> Array:
    """[samples, down, across, taps]: the number of each pixel that a window covers."""
    if size[0] > x.shape[1] or size[1] > x.shape[2]:
        raise ShapeError(f"a window of {size[0]}×{size[1]} does not fit images of {x.shape[1]}×{x.shape[2]}")
    pixels = np.arange(x.size // x.shape[3]).reshape(x.shape[:3])
    every = np.lib.stride_tricks.sliding_window_view(pixels, size, axis=(1, 2))
    windows = every[:, :: stride[0], :: stride[1]]
    return np.asarray(windows.reshape(*windows.shape[:3], -1))


def _pair(value: int | Pair, least: int) -> Pair:
    both = np.asarray(value)
    if both.dtype.kind != "i" or both.shape not in ((), (2,)) or both.min() < least:
        raise ShapeError(f"{value!r} must be a whole number from {least}, or one for down and one for across")
    down, across = np.broadcast_to(both, 2).tolist()
    return down, across
