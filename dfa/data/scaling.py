"""The centre and spread of each input, from all the training rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import EXACT_IN_FLOAT64, Array
from dfa.data.samples import Samples
from dfa.errors import DfaError

_BLOCK = 1 << 17  # numbers that stay in a core's cache while several statistics are taken
_GLANCED_AT = 1 << 18  # numbers that are enough to find a value that most of a column has
_ROUNDING = 4
"""Values within this many units in the last place are one value, reached by different sums."""
_SINGLE_STEP = float(np.finfo(np.float32).eps)
_RESIDUE = 1e-12
"""The most that rounding leaves of a - a, for numbers of everyday size."""
_CANCELLED = 1e-11
"""The same as a share of the result, in (a + b) - a."""
_FARTHEST = 6.0
"""Spreads from its centre at which an input is held, unless training went further. One wild cell then does little."""
_FAINTEST = 16
"""In an image, no row, column or channel has a range this many times smaller than the whole has."""


class Statistics(NamedTuple):
    """An entry for each column."""

    low: Array
    high: Array
    mean: Array
    spread: Array
    """The deviation, but larger where most rows share one value, and 0 for a constant."""


class Scaling(NamedTuple):
    """The network's input is sample * scale + offset, held within any bounds."""

    scale: list[float]
    offset: list[float]
    bounds: list[list[float]] | None = None
    """The least and the most, for each input."""


def fit_scaling(samples: Samples, rows: Array, how: str) -> Scaling:
    """From these rows alone. A constant column gets a scale of 0."""
    inputs, features = samples.inputs, math.prod(samples.inputs.shape[1:])
    if how == "none":
        return Scaling([1.0] * features, [0.0] * features)
    is_image = inputs.ndim > 2
    if is_image and inputs.dtype.itemsize == 1:
        low, high, mean = _byte_statistics(inputs, rows)
        centre = np.full(features, (low + high) / 2) if how == "range" else mean
        return _standardising(centre, np.full(features, high - low or 1.0))
    columns = column_statistics(samples.origin, inputs, rows)
    if is_image and _evenly_lit(columns, inputs.shape[1:]):
        return _standardising(*_shared_scaling(columns, how))
    if how == "range":
        return _standardising((columns.low + columns.high) / 2, np.where(columns.spread, columns.high - columns.low, 0))
    scaling = _standardising(columns.mean, columns.spread)
    if inputs.dtype.itemsize == 1:  # bytes have bounds of their own
        return scaling
    least, most = np.array([columns.low, columns.high]) * scaling.scale + scaling.offset
    # The margin keeps rounding from clipping a training value.
    bounds = np.minimum(1.01 * least, -_FARTHEST), np.maximum(1.01 * most, _FARTHEST)
    return scaling._replace(bounds=np.round(bounds, 2).tolist())


def _standardising(centre: Array, spread: Array) -> Scaling:
    divisor = np.where(spread > 0, spread, np.inf)
    return Scaling((1 / divisor).tolist(), (-centre / divisor).tolist())


def column_statistics(origin: str, inputs: Array, rows: Array) -> Statistics:
    """They follow a column exactly when it is shifted or multiplied by a positive number."""
    usual = _medians(inputs, rows)
    low, high = usual.copy(), usual.copy()
    sums, squares, unusual = np.zeros((3, len(usual)))
    with np.errstate(all="ignore"):
        for block in _blocks(inputs, rows):
            np.minimum(low, block.min(axis=0), out=low)
            np.maximum(high, block.max(axis=0), out=high)
            unusual += (block != usual).sum(axis=0, dtype=np.int32)
            # Far from zero, a column's squares would round its variance away.
            distances = block.astype(np.float32 if block.itemsize == 1 else float)
            distances -= usual.astype(distances.dtype)
            sums += distances.sum(axis=0)
            squares += np.einsum("ij,ij->j", distances, distances)
        require_finite(origin, np.array([low, high]))
        low, high = low.astype(float), high.astype(float)
        deviation = np.sqrt(squares / len(rows) - (sums / len(rows)) ** 2)
        # Its deviation would make a rare value huge: 100 for 1 row in 10,000. This keeps it near 1.
        spread = deviation / np.sqrt(np.minimum(1, 2 * unusual / len(rows)))
    spread = np.where(np.isfinite(spread) & (spread > 0), spread, high - low)  # squares can overflow
    return Statistics(low, high, usual + sums / len(rows), np.where(_is_constant(low, high), 0, spread))


def require_finite(origin: str, inputs: Array) -> None:
    if inputs.dtype.kind == "f" and not (math.isfinite(inputs.min()) and math.isfinite(inputs.max())):
        raise DfaError(f"{origin}: the inputs hold NaN, infinity or a number too large for {inputs.dtype}")


def _blocks(inputs: Array, rows: Array) -> Iterator[Array]:
    height = max(8, _BLOCK // inputs[0].size)
    for first in range(0, len(rows), height):
        block = np.asarray(inputs[rows[first : first + height]])
        yield block.reshape(len(block), -1)


def _medians(inputs: Array, rows: Array) -> Array:
    """Of some evenly spaced rows. A value that most of a column has is its median."""
    count = max(15, min(1001, _GLANCED_AT // inputs[0].size))
    some = np.asarray(inputs[rows[:: max(1, len(rows) // count)]])
    return np.sort(some.reshape(len(some), -1).T, kind="stable" if some.itemsize == 1 else None)[:, len(some) // 2]


def _is_constant(low: Array, high: Array) -> Array:
    size, span = np.maximum(np.abs(low), np.abs(high)), high - low
    constant = span == 0
    for column in np.flatnonzero((span > 0) & ((span <= _ROUNDING * _SINGLE_STEP * size) | (size < _RESIDUE))):
        constant[column] = _differ_by_rounding(low[column], high[column])
    return np.asarray(constant)


def _differ_by_rounding(low: float, high: float) -> bool:
    """For a column whose ends are close, or tiny."""
    size = max(abs(low), abs(high))
    if size < EXACT_IN_FLOAT64 and low.is_integer() and high.is_integer():
        return False
    if high - low <= _ROUNDING**2 * np.finfo(float).eps * size:
        return True
    if size < _RESIDUE or high - low < _CANCELLED * size:
        # When large terms cancel, the result moves in a few coarse binary steps. A measurement has fine ones too.
        step = max(2.0 ** (math.frexp(high - low)[1] - 7), _ROUNDING * math.ulp(size))
        if (low / step).is_integer() and (high / step).is_integer():
            return True
    return high - low <= _ROUNDING * _SINGLE_STEP * size and all(_was_single(end) for end in (low, high))


def _was_single(value: float) -> bool:
    """Whether it is a float32, or how one is written in a file. A large number may only happen to look so."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return float(single) == value or (abs(value) < 1000 and float(str(single)) == value)


def _byte_statistics(inputs: Array, rows: Array) -> tuple[float, float, Array]:
    """The darkest and brightest values of all, and each pixel's mean."""
    low, high, sums = math.inf, -math.inf, np.zeros(inputs[0].size)
    for block in _blocks(inputs, rows):
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        sums += block.sum(axis=0, dtype=np.int32)
    return low, high, sums / len(rows)


def _evenly_lit(columns: Statistics, shape: tuple[int, ...]) -> bool:
    """An array of readings, such as [time, sensor], has an image's shape but a unit for each sensor."""
    whole = columns.high.max() - columns.low.min()
    ranges = np.where(columns.spread > 0, columns.high - columns.low, 0).reshape(shape)
    for axis in range(len(shape)):
        widest = np.moveaxis(ranges, axis, 0).reshape(shape[axis], -1).max(axis=1)
        if ((widest > 0) & (widest < whole / _FAINTEST)).any():
            return False
    return bool(ranges.any())


def _shared_scaling(columns: Statistics, how: str) -> tuple[Array, Array]:
    """Pixels share one scale, as a convolution expects. A few hot pixels do not set it."""
    low, high, ones = columns.low.min(), columns.high.max(), np.ones(len(columns.mean))
    if how == "range":
        return ones * (low + high) / 2, ones * (high - low)
    return columns.mean, ones * min(high - low, 8 * np.median(columns.spread[columns.spread > 0]))
