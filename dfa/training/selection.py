"""Which epoch is the best on validation data, and whether the last one has overfitted."""

import math

from dfa.runs.folder import Row

_LOSS_NOISE_WITH_CLASSES, _LOSS_NOISE = 1.1, 1.01
"""A loss within this factor of the best epoch's is no worse. Cross-entropy rises a little while accuracy still does."""


def merit(row: Row) -> tuple[float, float]:
    return 0 if math.isnan(row["val_accuracy"]) else row["val_accuracy"], -row["val_loss"]


def has_overfitted(last: Row, best: Row, validation_rows: int) -> bool:
    """An epoch that leads only by chance is not worth going back to, since the last has settled at a low rate."""
    accuracy = best["val_accuracy"]
    if math.isnan(accuracy):
        return last["val_loss"] > _LOSS_NOISE * best["val_loss"]
    standard_error = math.sqrt(accuracy * (1 - accuracy) / validation_rows)
    less_accurate = last["val_accuracy"] < accuracy - standard_error
    return less_accurate or last["val_loss"] > _LOSS_NOISE_WITH_CLASSES * best["val_loss"]
