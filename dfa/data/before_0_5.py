"""The data of a run that was begun before 0.5, whose folder has no encoding.json, as that run saw it.

Its weights fit only those numbers, so resuming it needs them again.
"""

import math
import re
from dataclasses import replace

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.encoding import Encoding
from dfa.data.samples import CLIPPED, Samples
from dfa.data.table import WIDE, Table
from dfa.data.targets import Targets, quantities

_FITTED_NUMBERS = 1 << 23
_ROW_NUMBER = re.compile(r"(?i:.*id|index|column0+|unnamed: 0|row.?(num.*|no|index)?)")


def with_its_columns(table: Table) -> Table:
    """For a run with no model to say which columns it had."""
    named = [name for name in table.columns if _ROW_NUMBER.fullmatch(name)]
    return replace(table, index=[name for name in named if _all_different(table.numbers_if_any(name))])


def _all_different(numbers: Array | None) -> bool:
    return numbers is not None and len(np.unique(numbers)) == len(numbers) and not (numbers % 1).any()


def as_it_was_read(samples: Samples, encoding: Encoding) -> Samples:
    """A wide table was all in single precision."""
    if not encoding.table:
        return samples
    if encoding.features > WIDE:
        samples = replace(samples, inputs=samples.inputs.astype(np.float32))
    if len(encoding.table.names) > WIDE and encoding.table.targets and encoding.targets.labels is None:
        samples = replace(samples, targets=quantities(samples).astype(np.float32))
    return samples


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
    return replace(encoding, scale=scale, offset=offset, targets=targets, pixels=CLIPPED, bounds=None)
