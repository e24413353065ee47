"""The data of a run that was begun before run folders held their encoding, as that run saw it.

Its weights fit only those numbers, so resuming it needs them again.
"""

import math
import re
from dataclasses import replace

import numpy as np

from dfa.data.encoding import Encoding
from dfa.data.samples import CLIPPED, FLOATS, Array, Samples
from dfa.data.table import WIDE, Table
from dfa.data.targets import Targets, quantities

_FITTED_NUMBERS = 1 << 23
_ROW_NUMBER = re.compile(r"(?i:.*id|index|column0+|unnamed: 0|row.?(num.*|no|index)?)")


def with_its_columns(read: Samples | Table) -> Samples | Table:
    """For a run with no model to say which columns and channels it had."""
    if isinstance(read, Table):
        numbers = {name: read.numbers_if_any(name) for name in read.columns if _ROW_NUMBER.fullmatch(name)}
        return replace(read, index=[name for name, found in numbers.items() if _all_different(found)])
    if read.pixels == FLOATS and read.inputs.shape[-1] == 1:
        return replace(read, inputs=read.inputs.repeat(3, axis=-1))
    return read


def _all_different(numbers: Array | None) -> bool:
    return numbers is not None and len(np.unique(numbers)) == len(numbers) and not (numbers % 1).any()


def as_it_was_read(samples: Samples, encoding: Encoding) -> Samples:
    if encoding.table and encoding.features > WIDE:
        return replace(samples, inputs=samples.inputs.astype(np.float32))
    return replace(encoding, pixels=CLIPPED).samples(samples)


def as_it_was_fitted(encoding: Encoding, samples: Samples, rows: Array, how: str) -> Encoding:
    """For a run that has a checkpoint, but no model to take the encoding from."""
    if how == "none":
        return replace(encoding, pixels=CLIPPED)
    targets = encoding.targets
    if targets.labels is None:
        values = quantities(samples)[rows]
        deviation = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
        targets = Targets(mean=values.mean(axis=0).tolist(), deviation=deviation.tolist())
    every = math.ceil(len(rows) / max(256, _FITTED_NUMBERS // encoding.features))
    inputs = np.asarray(samples.inputs[rows[::every]]).reshape(-1, encoding.features)
    low, high = inputs.min(axis=0).astype(float), inputs.max(axis=0).astype(float)
    alike = encoding.features >= 32 and np.median(low) == low.min() and np.median(high) >= 0.9 * high.max() > 0
    shared = samples.inputs.ndim > 2 or alike
    if shared:
        low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
    spread = np.where(high > low, high - low if shared or how == "range" else inputs.std(axis=0, dtype=float), 1)
    centre = (low + high) / 2 if how == "range" else inputs.mean(axis=0, dtype=float)
    scale, offset = (1 / spread).tolist(), (-centre / spread).tolist()
    return replace(encoding, scale=scale, offset=offset, targets=targets, pixels=CLIPPED)
