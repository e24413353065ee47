"""Turns what a reader gives into the numbers that a network sees.

Fitted on the training split, and saved in the model.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.data.columns import Column, Layout, column_inputs, targets_of, under_names
from dfa.data.samples import BYTE_TO_16_BITS, BYTES, CLIPPED, FLOATS, LONG_INTEGERS, Samples, Splits
from dfa.data.scaling import require_finite
from dfa.data.sources import read_source
from dfa.data.strokes import Sampler, stroke_samples
from dfa.data.table import MISSING, Table
from dfa.data.targets import Targets
from dfa.errors import DfaError

CHARACTERS = "characters"
_FAR = 256
"""Spreads from zero, beyond which float32 keeps too little of a column's detail."""
_EXTREME = 1e20
"""Beyond this scale or its inverse, a column comes near the ends of float32's range."""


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
    pixels: str | None = None
    """The kind of the image files that it was fitted to. An array of bytes counts as 8-bit ones."""
    bounds: list[list[float]] | None = None
    """The least and the most that each of the network's inputs may be."""
    tokens: str | None = None
    """In a language model, CHARACTERS. An input is then the number of one of the labels."""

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
            fields.get("pixels", CLIPPED),
            fields.get("bounds"),
            fields.get("tokens"),
        )

    def as_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: value if isinstance(value, list | str | None) else asdict(value) for name, value in values.items()
        }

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
        far = (np.abs(offset) > _FAR) & (scale != 0)
        return np.where(far, -offset / np.where(far, scale, 1), 0) if far.any() else None

    @cached_property
    def factor(self) -> Array | None:
        """After the shift, this brings columns of huge or tiny numbers within float32's range."""
        scale = self.scaling[0]
        return np.where(_extreme(scale), scale, 1) if _extreme(scale).any() else None

    @property
    def takes_raw_inputs(self) -> bool:
        """Whether a device can do all of the scaling."""
        return self.shift is None and self.factor is None

    @property
    def raw_type(self) -> type:
        """The shortest float that can carry the inputs before they are scaled."""
        return np.float64 if needs_double(*self.scaling) else np.float32

    @property
    def device_scaling(self) -> Array:
        """What is left to do to the result of `inputs`."""
        scale, offset = self.scaling
        if self.shift is not None:
            offset = offset + self.shift * scale
        return np.array([scale if self.factor is None else scale / self.factor, offset])

    @cached_property
    def device_bounds(self) -> Array | None:
        """The bounds as they apply to the result of `inputs`."""
        if self.bounds is None:
            return None
        scale, offset = self.device_scaling
        unbounded = np.array([[-np.inf], [np.inf]])
        return np.where(scale, (np.array(self.bounds) - offset) / np.where(scale, scale, 1), unbounded)

    @property
    def image_shape(self) -> list[int] | None:
        return [*self.shape, 1][:3] if len(self.shape) in (2, 3) else None

    def read(self, source: str, header: bool | None = None) -> Splits:
        """With any images in the model's size, and as bytes if it knows no others."""
        return read_source(source, self.image_shape, header, as_bytes=self.pixels in (BYTES, CLIPPED))

    def samples(self, read: Samples | Table) -> Samples:
        """Targets are kept if every sample has them."""
        if isinstance(read, Samples):
            return self._in_own_units(read)
        if self.sampler:
            return stroke_samples(read, self.sampler)
        if not self.table:  # trained on arrays, so a missing cell can only take its input's centre
            scale, offset = self.scaling
            names = [name for name in read.columns if name not in read.index or len(read.columns) == self.features]
            centres = np.resize(-offset / np.where(scale, scale, 1), len(names))
            columns = [Column(name, fill=centre) for name, centre in zip(names, centres, strict=True)]
            return Samples(read.origin, column_inputs(read, columns), read.targets)
        table = self.named(read)
        if read.targets is not None or not self.table.targets:
            return Samples(table.origin, column_inputs(table, self.table.inputs), read.targets)
        if any(table.filled(found).any() for found in map(table.find, self.table.targets) if found):
            table = table.rows(table.filled_rows())  # a blank row among labelled ones is no sample
        names = [found for name in self.table.targets if (found := table.find(name)) and table.filled(found).all()]
        task = "regress" if self.targets.labels is None else "classify"
        targets = targets_of(table, names, task)[0] if len(names) == len(self.table.targets) else None
        return Samples(table.origin, column_inputs(table, self.table.inputs), targets)

    def named(self, read: Table) -> Table:
        """Under the model's names for the columns, and with any class that is spelt like a missing cell."""
        assert self.table
        table, words = under_names(read, self.table), set(self.targets.labels or ()) & set(MISSING)
        for name in filter(None, map(table.find, self.table.targets)):
            table = table.with_words(name, words)
        return table

    def _in_own_units(self, samples: Samples) -> Samples:
        if samples.pixels is None:
            return samples
        if self.pixels not in (None, CLIPPED) and (self.pixels == FLOATS) != (samples.pixels == FLOATS):
            raise DfaError(
                f"{samples.origin} has {samples.pixels} images, and the model was trained on {self.pixels} ones, "
                "whose units differ"
            )
        if (self.pixels, samples.pixels) == (LONG_INTEGERS, BYTES):
            return replace(samples, inputs=samples.inputs * np.float32(BYTE_TO_16_BITS))
        return samples

    def inputs(self, samples: Samples, dtype: str) -> Array:
        """A row a sample. Bytes stay bytes, for the device to scale, and a file that is mapped stays on the disk."""
        shape = samples.inputs.shape[1:]
        ours, theirs = ([size for size in each if size > 1] for each in (self.shape, shape))
        if math.prod(shape) != self.features or (ours != theirs and min(len(ours), len(theirs)) > 1):
            hint = ". Give a lone sample a first axis, as in x[None]" if samples.inputs.size == self.features else ""
            raise DfaError(
                f"{samples.origin}: a sample has shape {list(shape)}, and the model takes {self.shape}{hint}"
            )
        if isinstance(samples.inputs, np.memmap) and samples.inputs.filename and self.takes_raw_inputs:
            return samples.inputs
        inputs = samples.inputs.reshape(len(samples), -1)
        if not self.takes_raw_inputs:
            machine.require_memory(
                12 * inputs.size, samples.origin, ". Standardise its columns, and it can stay on the disk"
            )
            inputs = inputs - (np.zeros(self.features) if self.shift is None else self.shift)
            inputs *= 1 if self.factor is None else self.factor
        if inputs.dtype in (np.uint8, np.bool) and self.bounds is None:
            return np.ascontiguousarray(inputs, np.uint8)
        with np.errstate(over="ignore"):
            inputs = np.ascontiguousarray(inputs, dtype)
        if self.device_bounds is None:
            require_finite(samples.origin, inputs)
            return inputs
        (least, most), ends = self.device_bounds.astype(dtype), np.array([inputs.min(axis=0), inputs.max(axis=0)])
        require_finite(samples.origin, ends)
        if (ends[0] >= least).all() and (ends[1] <= most).all():
            return inputs
        is_a_copy = not np.may_share_memory(inputs, samples.inputs)
        return np.asarray(np.clip(inputs, least, most, out=inputs if is_a_copy else None))


def needs_double(scale: Array, offset: Array) -> bool:
    """Whether float32 would blur one of the columns that are scaled so by more than a 500th of its spread."""
    return bool(_extreme(scale).any() or np.abs(offset).max() > 2**15)


def _extreme(scale: Array) -> Array:
    return np.asarray((scale > _EXTREME) | ((scale < 1 / _EXTREME) & (scale != 0)))
