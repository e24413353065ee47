"""A run's data: read and split on rank 0, then given to the ranks that need it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dfa.config.settings import Settings
from dfa.data.encoding import MOST_CLASSES, Encoding, class_labels
from dfa.data.samples import Array, Samples, Splits
from dfa.errors import DfaError
from dfa.initial import SHUFFLE, SPLIT, generator
from dfa.parallel.placement import Placement
from dfa.parallel.world import World

Order = NDArray[np.int32]


class Arrays(NamedTuple):
    """Encoded samples. A rank has None for what it never reads."""

    rows: int
    inputs: Array | None = None
    targets: Array | None = None

    @staticmethod
    def encode(samples: Samples, encoding: Encoding, dtype: str) -> Arrays:
        return Arrays(len(samples), encoding.inputs(samples, dtype), encoding.targets(samples, dtype))

    def spread(self, world: World, placement: Placement) -> Arrays:
        readers = [placement.owner[piece] for piece in placement.layers[0]]
        return Arrays(self.rows, world.spread(self.inputs, readers), world.spread(self.targets, [placement.helper]))


@dataclass(frozen=True)
class Dataset:
    encoding: Encoding
    train: Arrays
    """Holds the validation samples too."""
    test: Arrays
    held_out: NDArray[np.bool]
    """Which of `train` are for validation."""

    @property
    def validation_rows(self) -> int:
        return int(np.count_nonzero(self.held_out))

    @property
    def training_rows(self) -> int:
        return self.train.rows - self.validation_rows

    def without_arrays(self) -> Dataset:
        return replace(self, train=Arrays(self.train.rows), test=Arrays(self.test.rows))

    def spread(self, world: World, placement: Placement) -> Dataset:
        return replace(self, train=self.train.spread(world, placement), test=self.test.spread(world, placement))

    def orders(self, settings: Settings, epoch: int) -> tuple[Order, Order]:
        """The training samples of an epoch, shuffled, and its validation samples."""
        random = generator(SHUFFLE, settings.seed, epoch)
        held_out = random.permutation(self.held_out) if settings.redraw_validation else self.held_out
        return random.permutation(np.flatnonzero(~held_out)).astype(np.int32), np.flatnonzero(held_out).astype(np.int32)


def prepare(splits: Splits, settings: Settings, labels: Array | None = None) -> Dataset:
    """`labels` lists the classes, if the training data may lack some."""
    train, test = splits
    if train is None:
        raise DfaError(f"{settings.data} has test data but no training data")
    found, classes = np.unique(class_labels(train), return_inverse=True)
    labels = found if labels is None else labels
    if not 2 <= len(labels) <= MOST_CLASSES:
        raise DfaError(
            f"{train.origin}: classifying needs 2 to {MOST_CLASSES:,} classes, and the targets have {len(labels):,}"
        )
    held_out = stratified(classes, settings.validation, settings.seed)
    encoding = Encoding.fit(train, np.flatnonzero(~held_out), labels, settings.scale)
    scored = test is not None and test.targets is not None
    encoded_test = Arrays.encode(test, encoding, settings.precision) if test and scored else Arrays(0)
    return Dataset(encoding, Arrays.encode(train, encoding, settings.precision), encoded_test, held_out)


def stratified(classes: Array, fraction: float, seed: int) -> NDArray[np.bool]:
    """Holds out that fraction of each class, to within a sample, but never a class's only sample."""
    shuffled = generator(SPLIT, seed).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    taken = np.diff(np.round(np.arange(len(classes) + 1) * fraction)) > 0
    held_out = np.empty(len(classes), bool)
    held_out[by_class] = taken
    lost = np.flatnonzero(np.bincount(classes, ~held_out) == 0)
    held_out[by_class[np.searchsorted(classes[by_class], lost)]] = False
    return held_out
