"""Labels or quantities as a network's targets, and its outputs as predictions again."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dfa.basics.arrays import EXACT_IN_FLOAT64, Array
from dfa.data.columns import FEW
from dfa.data.samples import Samples
from dfa.data.scaling import column_statistics
from dfa.data.table import numbered
from dfa.errors import DfaError
from dfa.formulas.activations import Reach

MOST_CLASSES, MOST_CORNERS = 100_000, 2000
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


@dataclass(frozen=True)
class Targets:
    labels: list[Any] | None = None
    """The classes. None is regression."""
    coding: str = "one-hot"
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    """In regression, a quantity is output * deviation + mean. One that was constant has a deviation of 0."""

    @staticmethod
    def of_classes(origin: str, found: Array, coding: str) -> Targets:
        limit = MOST_CLASSES if coding == "one-hot" else MOST_CORNERS
        if len(found) < 2:
            raise DfaError(f"{origin}: the targets have 1 class, {found[0]}, and classifying needs at least 2")
        if len(found) > limit:
            raise DfaError(f"{origin} has {len(found):,} classes, and the limit for {coding} coding is {limit:,}")
        labels = found.tolist()
        if found.dtype.kind == "U" and all(_INTEGER.fullmatch(label) for label in labels):
            labels = sorted(map(int, labels))
        return Targets(labels, coding)

    @staticmethod
    def of_quantities(samples: Samples, rows: Array, scale: str, reach: Reach) -> Targets:
        """From these rows alone. They are brought within the `reach` of the output activation."""
        columns = column_statistics(samples.origin, quantities(samples), rows)
        if scale == "none":
            if columns.low.min() < reach.low - 1e-6 or columns.high.max() > reach.high + 1e-6:
                raise DfaError(
                    f"{samples.origin}: the targets go from {columns.low.min():g} to {columns.high.max():g}, and "
                    f"--output-activation only from {reach.low:.3g} to {reach.high:.3g}. Leave out --scale none"
                )
            return Targets(mean=[0.0] * len(columns.mean), deviation=[1.0] * len(columns.mean))
        bounded = math.isfinite(reach.high - reach.low)
        spread = (columns.high - columns.low) / (reach.high - reach.low) if bounded else columns.spread
        deviation, mean = np.where(columns.spread > 0, spread, 0), columns.mean
        if math.isfinite(reach.low):
            mean = columns.low - reach.low * deviation
        elif math.isfinite(reach.high):
            mean = columns.high - reach.high * deviation
        return Targets(mean=mean.tolist(), deviation=deviation.tolist())

    @property
    def dense(self) -> bool:
        """Whether a target is a row of numbers, rather than the number of a class."""
        return self.labels is None or self.coding == "equilateral"

    @property
    def outputs(self) -> int:
        return len(self.labels) - self.dense if self.labels else len(self.mean)

    @cached_property
    def corners(self) -> Array:
        """Of a regular simplex: a unit vector for each of N classes, in N - 1 dimensions."""
        count = self.outputs + 1
        axis, corner = np.arange(1, count), np.arange(count)[:, None]
        helmert = np.where(corner < axis, 1, np.where(corner == axis, -axis, 0)) / np.sqrt(axis * (axis + 1))
        return np.asarray(helmert * np.sqrt(count / (count - 1)))

    @cached_property
    def units(self) -> Array:
        """What an encoded 1 is in each quantity."""
        return np.where(self.deviation, self.deviation, 1)

    def encode(self, samples: Samples) -> Array:
        """A row a sample. A label that training never saw is class -1, or no corner, and is never predicted."""
        if self.labels is None:
            values = quantities(samples)
            if values.shape[1] != self.outputs:
                raise DfaError(
                    f"{samples.origin} has {values.shape[1]} targets a sample, and the model has {self.outputs}"
                )
            return np.asarray((values - self.mean) / self.units)
        found, which = np.unique(class_labels(samples), return_inverse=True)
        known = numbered(self.labels, found.tolist())
        if known.max() < 0:
            raise DfaError(f"{samples.origin}: none of its labels, such as {found[0]}, is among the model's")
        return np.asarray(
            np.vstack([self.corners, np.zeros(self.outputs)])[known[which]] if self.dense else known[which, None]
        )

    def class_scores(self, outputs: Array) -> Array:
        """The nearest corner is the one with the largest product, since all are equally long."""
        return np.asarray(outputs @ self.corners.T) if self.dense else outputs

    def classes(self, encoded: Array) -> Array:
        return (
            np.where(encoded.any(axis=1), self.class_scores(encoded).argmax(axis=1), -1)
            if self.dense
            else encoded[:, 0].astype(int)
        )

    def decode(self, answers: Array) -> Array:
        """Labels from the numbers of classes, or quantities from outputs."""
        if self.labels is None:
            return np.asarray(answers * np.array(self.deviation) + self.mean)
        return np.asarray(self._label_array[answers])

    @cached_property
    def _label_array(self) -> Array:
        return np.array(self.labels)

    def score(self, answers: Array, encoded: Array) -> dict[str, float]:
        if self.labels is not None:
            return {"accuracy": float(np.mean(answers == self.classes(encoded)))}
        answers = np.where(self.deviation, answers, 0)
        squares, variance = np.mean((answers - encoded) ** 2, axis=0, dtype=float), encoded.var(axis=0, dtype=float)
        explained = np.where(variance > 0, 1 - squares / np.where(variance > 0, variance, 1), squares == 0)
        return {"rmse": float(np.sqrt(np.mean(squares * np.square(self.units)))), "r2": float(explained.mean())}


def _columns(samples: Samples) -> Array:
    if samples.targets is None:
        raise DfaError(f"{samples.origin} has no targets")
    if samples.targets.dtype.kind not in "buifUSO" or not samples.targets.size:
        raise DfaError(f"{samples.origin}: the targets must be numbers or text")
    targets = samples.targets.reshape(len(samples), -1)
    if targets.dtype == object:
        if any(value is None or str(value) in ("nan", "<NA>") and not isinstance(value, str) for value in targets.flat):
            raise DfaError(f"{samples.origin}: some targets are missing. Leave those samples out")
        return np.array(targets.tolist())
    return targets


def _one_hot(targets: Array) -> bool:
    return targets.dtype.kind in "buif" and bool((((targets == 1).sum(1) == 1) & ((targets != 0).sum(1) == 1)).all())


def task_for(samples: Samples) -> str:
    targets = _columns(samples)
    if targets.shape[1] > 1:
        return "classify" if _one_hot(targets) else "regress"
    if targets.dtype.kind == "f" and np.isnan(targets).any():
        raise DfaError(f"{samples.origin}: some targets are missing. Leave those samples out")
    if targets.dtype.kind == "f" and (targets != targets.round()).any():
        return "regress"
    if targets.dtype.kind not in "uif":
        return "classify"
    found = np.unique(targets)
    # Classes are numbered from 0 or 1, with few gaps.
    if len(found) > FEW and (found[0] not in (0, 1) or found[-1] > 2 * len(found)):
        raise DfaError(
            f"{samples.origin}: the targets are {len(found):,} different whole numbers, "
            f"from {found[0]:g} to {found[-1]:g}. Say --task classify or --task regress"
        )
    return "classify"


def class_labels(samples: Samples) -> Array:
    """One label for each sample, as integers or text. One-hot rows become their column numbers."""
    labels = _columns(samples)
    if labels.shape[1] != 1:
        if not _one_hot(labels):
            raise DfaError(f"{samples.origin}: the targets have {labels.shape[1]} columns, and are not one-hot labels")
        return np.asarray(labels.argmax(axis=1))
    if labels.dtype.kind == "f":
        if not (np.abs(labels) < EXACT_IN_FLOAT64).all() or (labels != labels.round()).any():
            raise DfaError(
                f"{samples.origin}: class labels must be whole numbers or text. For quantities, say --task regress"
            )
        return labels[:, 0].astype(np.int64)
    return labels[:, 0] if labels.dtype.kind in "bui" else labels[:, 0].astype(str)


def quantities(samples: Samples) -> Array:
    values = _columns(samples)
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise DfaError(f"{samples.origin}: the targets of regression must be finite numbers")
    return values.astype(float, copy=False)
