"""A run's data, as the ranks hold it."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from dfa.basics.arrays import Array
from dfa.basics.seeds import SHUFFLE, WINDOWS, generator
from dfa.config.settings import Settings
from dfa.data.arrays import mapped
from dfa.data.encoding import Encoding
from dfa.data.samples import Samples
from dfa.parallel.placement import Placement
from dfa.parallel.world import World

Order = NDArray[np.int32]
_MOST_FILLED = 0.6
_CHECKED_AT_ONCE = 1 << 22  # numbers


class Arrays(NamedTuple):
    """Encoded samples. A rank has None for what it never reads."""

    rows: int
    inputs: Array | None = None
    targets: Array | None = None

    @staticmethod
    def encode(samples: Samples, encoding: Encoding, dtype: str) -> Arrays:
        targets = None if samples.targets is None else np.ascontiguousarray(encoding.targets.encode(samples), dtype)
        return Arrays(len(samples), encoding.inputs(samples, dtype), targets)

    def spread(self, world: World, placement: Placement, all_score: bool = False) -> Arrays:
        """From rank 0. A host keeps one copy: in a shared window, or in its page cache if the file is mapped."""
        if world.size == 1:
            return self
        readers = sorted(rank for piece in placement.layers[0] for rank in placement.twins(placement.owner[piece]))
        if path := world.from_root(lambda: _whole_file(self.inputs)):
            inputs: Array | None = world.attempt(lambda: mapped(path), readers)
        else:
            inputs = world.spread(self.inputs, readers)
        scorers = list(range(world.size) if all_score else placement.twins(placement.helper))
        return Arrays(self.rows, inputs, world.spread(self.targets, scorers))


class Fingerprint(NamedTuple):
    """Checksums by which a resumed run knows its data."""

    outline: int
    """Of all targets, the scaling and up to a thousand of the samples."""
    inputs: int
    """Of all the samples."""


class Zeros(NamedTuple):
    """How the first layer can save time on samples that are mostly zeros."""

    filled: float = 1.0
    """The share of its inputs that it cannot skip."""
    late_offsets: Array | None = None
    """The inputs' offsets that would hide the zeros, and so are added after its matmuls."""


def _whole_file(inputs: Array | None) -> str | None:
    name = str(getattr(inputs, "filename", ""))
    return name if inputs is not None and name.endswith(".npy") and isinstance(inputs.base, mmap.mmap) else None


@dataclass(frozen=True)
class Dataset:
    encoding: Encoding
    train: Arrays
    """Holds the validation samples too."""
    test: Arrays
    held_out: NDArray[np.bool]
    """Which of `train` are for validation."""
    notes: list[str]
    """What was understood of the files."""

    @property
    def validation_rows(self) -> int:
        return int(np.count_nonzero(self.held_out))

    @property
    def training_rows(self) -> int:
        return self.train.rows - self.validation_rows

    def fingerprint(self) -> Fingerprint:
        """On rank 0."""
        inputs, targets = self.train.inputs, self.train.targets
        assert inputs is not None and targets is not None
        with np.errstate(over="ignore"):
            parts = targets, self.encoding.scaling.astype(np.float32), self._some_inputs()
        checksum, rows = 0, max(1, _CHECKED_AT_ONCE // inputs[0].size)
        for first in range(0, len(inputs), rows):
            checksum = crc32(np.ascontiguousarray(inputs[first : first + rows]).data, checksum)
        return Fingerprint(crc32(b"".join(part.tobytes() for part in parts)), checksum)

    def mean_target(self) -> float:
        """On rank 0. Over all outputs, as the loss sees them."""
        assert self.train.targets is not None
        coding = self.encoding.targets
        return float(self.train.targets[~self.held_out].mean(dtype=float)) if coding.dense else 1 / coding.outputs

    def zeros(self) -> Zeros:
        """On rank 0. An input that is seldom zero keeps its offset, which may dwarf it and would cost digits later."""
        inputs, offsets = self._some_inputs(), self.encoding.device_scaling[1]
        zeros = (inputs.reshape(len(inputs), -1) == 0).mean(axis=0)
        late = zeros > 0.1
        filled = 1 - float((zeros * late).mean())
        return Zeros() if filled > _MOST_FILLED else Zeros(filled, offsets * late if offsets[late].any() else None)

    def _some_inputs(self) -> Array:
        inputs = self.train.inputs
        assert inputs is not None
        return np.ascontiguousarray(inputs[:: max(1, len(inputs) // 1000, inputs.size >> 22)])

    def without_arrays(self) -> Dataset:
        return replace(self, train=Arrays(self.train.rows), test=Arrays(self.test.rows))

    def spread(self, world: World, placement: Placement, all_score: bool) -> Dataset:
        """With `all_score`, every rank gets the training targets."""
        train = self.train.spread(world, placement, all_score)
        return replace(self, train=train, test=self.test.spread(world, placement))

    def training_arrays(self, seed: int, epoch: int) -> Arrays:
        """A text's windows start somewhere else in each epoch. Those that validate come first, and are not met."""
        if not self.encoding.tokens:
            return self.train
        rows, (context,) = self.train.rows, self.encoding.shape
        shift = int(generator(WINDOWS, seed, epoch).integers(context))

        def shifted(windows: Array | None) -> Array | None:
            return None if windows is None else windows.ravel()[shift:][: rows * context].reshape(rows, context)

        return Arrays(rows, shifted(self.train.inputs), shifted(self.train.targets))

    def orders(self, settings: Settings, epoch: int) -> tuple[Order, Order]:
        """The training samples of an epoch, shuffled, and its validation samples."""
        random = generator(SHUFFLE, settings.seed, epoch)
        held_out = random.permutation(self.held_out) if settings.redraw_validation else self.held_out
        return random.permutation(np.flatnonzero(~held_out)).astype(np.int32), np.flatnonzero(held_out).astype(np.int32)
