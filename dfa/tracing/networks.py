"""The operations of neural networks. Images are [samples, height, width, channels], as in the trainer."""

from functools import reduce

import numpy as np

from dfa import graph
from dfa.basics.arrays import EXACT_IN_FLOAT32
from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS
from dfa.graph import images
from dfa.graph.images import Pair, Window
from dfa.tracing import Operand, ShapeError, Tensor, apply, as_tensor, operations
from dfa.tracing.indexing import picked

EPSILON = 1e-5
"""What a normalisation adds to the variance."""


def relu(x: Operand) -> Tensor:
    return apply(ACTIVATIONS["relu"], x)


def sigmoid(x: Operand) -> Tensor:
    """Unlike the trainer's, it keeps its digits far below zero, where a logarithm may be taken of it."""
    x = as_tensor(x)
    small = operations.exp(operations.where(x > 0, -x, x))
    return operations.where(x > 0, 1.0, small) / (1 + small)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    weights = operations.exp(_lowered(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """It stays finite where a softmax would round to 0."""
    lowered = _lowered(x, axis)
    return lowered - operations.log(operations.exp(lowered).sum(axis, keepdims=True))


def _lowered(x: Operand, axis: int) -> Tensor:
    """So that the largest is 0 and nothing overflows. Any shift gives the same softmax."""
    return as_tensor(x) - operations.stop_gradient(operations.max(x, axis, keepdims=True))


def normalise(x: Operand) -> Tensor:
    """To mean 0 and variance 1 along the last axis: layer normalisation, without its gain and bias."""
    centred: Tensor = as_tensor(x) - operations.mean(x, -1, keepdims=True)
    variance = operations.mean(centred * centred, -1, keepdims=True)
    return centred * operations.reciprocal(operations.sqrt(variance + EPSILON))


def mean_squared_error(predictions: Operand, targets: Operand) -> Tensor:
    predictions, targets = as_tensor(predictions), as_tensor(targets)
    if predictions.shape != targets.shape:
        raise ShapeError(f"the predictions have shape {predictions.shape}, and the targets {targets.shape}")
    return apply(lambda a, b: (a - b) ** 2, predictions, targets).mean()


def dropout(x: Operand, rate: float, seed: Operand = 0) -> Tensor:
    """Zeroes that share of the entries and scales up the rest. The same seed drops the same ones, on any device."""
    x, seed = as_tensor(x), as_tensor(seed if isinstance(seed, Tensor) else seed % EXACT_IN_FLOAT32)
    if isinstance(rate, Tensor) or not 0 <= rate < 1 or seed.shape or seed.kind != "i":
        raise DfaError("dropout takes a fixed rate from 0 to below 1, and one whole number as its seed")
    return apply(lambda a, mask: a * mask, x, Tensor(graph.dropout_mask(abs(seed).node, x.shape, graph.Dropping(rate))))


def conv2d(x: Operand, weights: Operand, stride: int | Pair = 1, padding: int | Pair = 0) -> Tensor:
    """`weights` are [out, in, height, width], as in a model file. The kernel is not flipped."""
    x, weights = as_tensor(x), as_tensor(weights)
    if x.ndim not in (3, 4) or weights.ndim != 4 or x.shape[-1] != weights.shape[1]:
        raise ShapeError(
            "conv2d takes [samples, height, width, in] or one such image, and [out, in, height, width], "
            f"and not {x.shape} and {weights.shape}"
        )
    window = _window(x, (weights.shape[2], weights.shape[3]), _pair(stride, least=1), _pair(padding, least=0))
    patches = Tensor(images.patches(_several(x).node, window))
    return (patches @ as_tensor(weights).reshape(len(weights), -1).T).reshape(*x.shape[:-3], *window.grid, -1)


def max_pool(x: Operand, size: int | Pair = 2, stride: int | Pair | None = None) -> Tensor:
    """By default the cells do not overlap. The gradient goes to each cell's first winner."""
    x = as_tensor(x)
    if x.ndim not in (3, 4):
        raise ShapeError(f"max_pool takes [samples, height, width, channels] or one such image, and not {x.shape}")
    window = _window(x, _pair(size, least=1), _pair(size if stride is None else stride, least=1))
    if window.stride == window.kernel:
        largest = Tensor(images.pool(_several(x).node, window.kernel), x.kind)
    else:
        pixels = window.pixels(len(_several(x)))
        taps = [picked(_several(x), pixels[:, tap], axes=3) for tap in range(pixels.shape[1])]
        largest = reduce(lambda best, tap: operations.maximum(tap, best), taps)
    return largest.reshape(*x.shape[:-3], *window.grid, -1)


def avg_pool(x: Operand, size: int | Pair = 2) -> Tensor:
    """The cells do not overlap."""
    x = as_tensor(x)
    if x.ndim not in (3, 4):
        raise ShapeError(f"avg_pool takes [samples, height, width, channels] or one such image, and not {x.shape}")
    window = _window(x, _pair(size, least=1), _pair(size, least=1))
    if window.taps == 1:
        return Tensor(x.node)
    cells = picked(_several(x), window.pixels(len(_several(x))), axes=3)
    return operations.mean(cells, 1).reshape(*x.shape[:-3], *window.grid, -1)


def _several(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-3:])


def _window(x: Tensor, kernel: Pair, stride: Pair, padding: Pair = (0, 0)) -> Window:
    window = Window((x.shape[-3], x.shape[-2]), kernel, stride, padding)
    if min(window.grid) < 1:
        height, width = window.padded
        raise ShapeError(f"a window of {kernel[0]}×{kernel[1]} does not fit images of {height}×{width}")
    return window


def _pair(value: int | Pair, least: int) -> Pair:
    both = np.asarray(value)
    if both.dtype.kind != "i" or both.shape not in ((), (2,)) or both.min() < least:
        raise ShapeError(f"{value!r} must be a whole number from {least}, or one for down and one for across")
    down, across = np.broadcast_to(both, 2).tolist()
    return down, across
