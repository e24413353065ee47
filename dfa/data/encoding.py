"""Turns samples into the numbers that a network sees. Fitted on the training split, and saved in the model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfa.data.samples import Array, Samples
from dfa.errors import DfaError

MOST_CLASSES = 100_000
_FITTED_NUMBERS = 1 << 22  # statistics come from at most this many numbers, or 4,096 samples if that is more


@dataclass(frozen=True)
class Encoding:
    shape: list[int]
    """Of one sample."""
    scale: list[float]
    offset: list[float]
    """The network's input is sample * scale + offset."""
    labels: list[Any]
    """The label of each output."""

    @staticmethod
    def fit(samples: Samples, rows: Array, labels: Array, scale: str) -> Encoding:
        features = math.prod(samples.inputs.shape[1:])
        every = math.ceil(len(rows) / max(4096, _FITTED_NUMBERS // features))
        inputs = samples.inputs[np.sort(rows[::every])].reshape(-1, features)
        _require_finite(samples.origin, inputs)
        factor, offset = _scaling(inputs, scale, pixels=samples.inputs.ndim > 2 or inputs.dtype == np.uint8)
        return Encoding(
            list(samples.inputs.shape[1:]),
            np.broadcast_to(factor, features).tolist(),
            np.broadcast_to(offset, features).tolist(),
            labels.tolist(),
        )

    @property
    def features(self) -> int:
        return len(self.scale)

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @property
    def scaling(self) -> Array:
        return np.array([self.scale, self.offset])

    def inputs(self, samples: Samples, dtype: str) -> Array:
        """A row a sample. Bytes stay bytes: the device scales them as it gathers a batch."""
        inputs = samples.inputs.reshape(len(samples), -1)
        if inputs.shape[1] != self.features:
            raise DfaError(
                f"{samples.origin}: a sample has shape {list(samples.inputs.shape[1:])}, and the model takes {self.shape}"
            )
        with np.errstate(over="ignore"):
            inputs = np.ascontiguousarray(inputs, np.uint8 if inputs.dtype in (np.uint8, np.bool) else dtype)
        _require_finite(samples.origin, inputs)
        return inputs

    def targets(self, samples: Samples, dtype: str) -> Array | None:
        """A column of output numbers. A label that training never saw is -1, which no prediction matches."""
        if samples.targets is None:
            return None
        found, codes = np.unique(class_labels(samples), return_inverse=True)
        numbers = {str(label): number for number, label in enumerate(self.labels)}
        known = np.array([numbers.get(str(label), -1) for label in found.tolist()], dtype)
        if known.max() < 0:
            raise DfaError(f"{samples.origin}: none of its labels, such as {found[0]}, is among the model's")
        result: Array = known[codes, None]
        return result


def class_labels(samples: Samples) -> Array:
    """One label for each sample, as integers or text. One-hot rows become their column numbers."""
    labels = samples.targets
    if labels is None:
        raise DfaError(f"{samples.origin} has no targets to train on")
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] != 1:
        if labels.dtype.kind not in "buif" or not (((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)).all():
            raise DfaError(f"{samples.origin}: the targets have {labels.shape[1]} columns, and are not one-hot labels")
        return np.asarray(labels.argmax(axis=1))
    if labels.dtype.kind == "f":
        if not (np.abs(labels) < 2**53).all() or (labels != labels.round()).any():
            raise DfaError(f"{samples.origin}: class labels must be whole numbers or text")
        return labels[:, 0].astype(np.int64)
    return labels[:, 0] if labels.dtype.kind in "bui" else labels[:, 0].astype(str)


def _scaling(inputs: Array, how: str, pixels: bool) -> tuple[Array | float, Array | float]:
    if how == "none":
        return 1.0, 0.0
    low, high = (inputs.min(axis=0).astype(float), inputs.max(axis=0).astype(float))
    # Pixels share one scale: one of their own would blow up those that are nearly always blank.
    pixels = pixels or (len(low) >= 32 and np.median(low) == low.min() and np.median(high) >= 0.9 * high.max() > 0)
    if pixels or how == "range":
        low, high = (low.min(), high.max()) if pixels else (low, high)
        spread = np.where(high > low, high - low, 1)
    else:
        spread = np.where(high > low, inputs.std(axis=0, dtype=float), 1)
    centre = (low + high) / 2 if how == "range" else inputs.mean(axis=0, dtype=float)
    return 1 / spread, -centre / spread


def _require_finite(origin: str, inputs: Array) -> None:
    if inputs.dtype.kind == "f" and not np.isfinite([inputs.min(), inputs.max()]).all():
        raise DfaError(f"{origin}: the inputs hold NaN, infinity or a number too large for {inputs.dtype}")
