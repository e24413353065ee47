"""Turns what a reader gives into the numbers that a network sees.

Fitted on the training split, and saved in the model.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dfa import machine
from dfa.data.columns import Column, column_inputs, targets_of, under_names
from dfa.data.samples import Array, Samples
from dfa.data.strokes import Sampler, stroke_samples
from dfa.data.table import Table
from dfa.data.targets import Targets
from dfa.errors import DfaError

_FITTED_NUMBERS = 1 << 23  # statistics come from at most this many numbers, or 256 samples if that is more


@dataclass(frozen=True)
class Layout:
    """Of the table that a model was trained on."""

    names: list[str]
    has_header: bool
    targets: list[str]
    """Empty if they were given beside it."""
    inputs: list[Column]


@dataclass(frozen=True)
class Encoding:
    shape: list[int]
    """Of one sample."""
    scale: list[float]
    offset: list[float]
    """The network's input is sample * scale + offset."""
    targets: Targets
    table: Layout | None = None
    sampler: Sampler | None = None

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Encoding:
        table, sampler = fields["table"], fields["sampler"]
        layout = table and Layout(**table | {"inputs": [Column(**column) for column in table["inputs"]]})
        return Encoding(
            fields["shape"],
            fields["scale"],
            fields["offset"],
            Targets(**fields["targets"]),
            layout,
            sampler and Sampler(**sampler),
        )

    def as_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value if isinstance(value, list | None) else asdict(value) for name, value in values.items()}

    @property
    def features(self) -> int:
        return len(self.scale)

    @property
    def scaling(self) -> Array:
        return np.array([self.scale, self.offset], float)

    @cached_property
    def shift(self) -> Array | None:
        """Taken from columns that lie far from zero, such as timestamps, before float32 can round their detail away."""
        scale, offset = self.scaling
        far = (np.abs(offset) > 256) & (scale != 0)
        return np.where(far, -offset / np.where(far, scale, 1), 0) if far.any() else None

    @property
    def device_scaling(self) -> Array:
        """What is left to do to the result of `inputs`."""
        scale, offset = self.scaling
        return np.array([scale, offset if self.shift is None else offset + self.shift * scale])

    @property
    def image_shape(self) -> list[int] | None:
        return [*self.shape, 1][:3] if len(self.shape) in (2, 3) else None

    def samples(self, read: Samples | Table) -> Samples:
        """Targets are kept if every sample has them."""
        if isinstance(read, Samples):
            return read
        if self.sampler:
            return stroke_samples(read, self.sampler)
        if not self.table:  # trained on arrays, so a missing cell can only take its input's centre
            scale, offset = self.scaling
            centres = np.resize(-offset / np.where(scale, scale, 1), len(read.columns))
            columns = [Column(name, fill=centre) for name, centre in zip(read.columns, centres, strict=True)]
            return Samples(read.origin, column_inputs(read, columns), read.targets)
        table = under_names(read, self.table.names, self.table.targets, self.table.has_header)
        if read.targets is not None or not self.table.targets:
            return Samples(table.origin, column_inputs(table, self.table.inputs), read.targets)
        if any(table.filled(found).any() for found in map(table.find, self.table.targets) if found):
            table = table.rows(table.filled_rows())  # a blank row among labelled ones is no sample
        names = [found for name in self.table.targets if (found := table.find(name)) and table.filled(found).all()]
        task = "regress" if self.targets.labels is None else "classify"
        targets = targets_of(table, names, task)[0] if len(names) == len(self.table.targets) else None
        return Samples(table.origin, column_inputs(table, self.table.inputs), targets)

    def inputs(self, samples: Samples, dtype: str) -> Array:
        """A row a sample. Bytes stay bytes, for the device to scale, and a file that is mapped stays on the disk."""
        shape = samples.inputs.shape[1:]
        ours, theirs = ([size for size in each if size > 1] for each in (self.shape, shape))
        if math.prod(shape) != self.features or (ours != theirs and min(len(ours), len(theirs)) > 1):
            hint = ". Give a lone sample a first axis, as in x[None]" * (samples.inputs.size == self.features)
            raise DfaError(
                f"{samples.origin}: a sample has shape {list(shape)}, and the model takes {self.shape}{hint}"
            )
        if isinstance(samples.inputs, np.memmap) and samples.inputs.filename and self.shift is None:
            return samples.inputs
        inputs = samples.inputs.reshape(len(samples), -1)
        if self.shift is not None:
            machine.require_memory(
                12 * inputs.size, samples.origin, ". Centre its columns, and it can stay on the disk"
            )
            inputs = inputs - self.shift
        if inputs.dtype in (np.uint8, np.bool):
            return np.ascontiguousarray(inputs, np.uint8)
        with np.errstate(over="ignore"):
            inputs = np.ascontiguousarray(inputs, dtype)
        require_finite(samples.origin, inputs)
        return inputs


def fit_scaling(samples: Samples, rows: Array, how: str) -> tuple[list[float], list[float]]:
    """The scale and offset of each input, from these rows alone."""
    features = math.prod(samples.inputs.shape[1:])
    every = math.ceil(len(rows) / max(256, _FITTED_NUMBERS // features))
    inputs = np.asarray(samples.inputs[rows[::every]]).reshape(-1, features)
    require_finite(samples.origin, inputs)
    if how == "none":
        return [1.0] * features, [0.0] * features
    low, high = inputs.min(axis=0).astype(float), inputs.max(axis=0).astype(float)
    # Pixels share one scale: one of their own would blow up those that are nearly always blank.
    alike = features >= 32 and np.median(low) == low.min() and np.median(high) >= 0.9 * high.max() > 0
    if samples.inputs.ndim > 2 or alike:
        low, high = np.full(features, low.min()), np.full(features, high.max())
    spread = high - low if samples.inputs.ndim > 2 or alike or how == "range" else inputs.std(axis=0, dtype=float)
    spread = np.where(high > low, spread, 1)
    centre = (low + high) / 2 if how == "range" else inputs.mean(axis=0, dtype=float)
    return (1 / spread).tolist(), (-centre / spread).tolist()


def require_finite(origin: str, inputs: Array) -> None:
    if inputs.dtype.kind == "f" and not (math.isfinite(inputs.min()) and math.isfinite(inputs.max())):
        raise DfaError(f"{origin}: the inputs hold NaN, infinity or a number too large for {inputs.dtype}")
