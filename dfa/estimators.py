"""scikit-learn estimators. They need the `sklearn` extra."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dfa.api import fit
from dfa.basics.arrays import Array
from dfa.errors import DfaError, LearningWarning
from dfa.parallel.world import join_world
from dfa.training.defaults import default_epochs

_KEPT_TYPES = [np.float64, np.float32, np.uint8]
"""Any other becomes the first, which keeps the detail of whole numbers such as timestamps."""
_FEWEST_ROWS, _MANY_ROWS = 25, 10_000
"""Too few to hold any out, and enough to spare a tenth."""
_MOST_HELD_OUT = 3000
_CHOOSES_LENGTH = {"epochs", "validation", "resume", "preset", "config"}
_OF_THE_FINAL_RUN = {"out", "callback", "verbose", "diagnostics", "trace", "checkpoint_seconds", "test", "test_data"}


def _with_length(inputs: Array, targets: Array, flags: dict[str, Any]) -> dict[str, Any]:
    """Unless the user has chosen a length, held-out rows do. Where rows are scarce, the model then trains on all."""
    rows = join_world().from_root(lambda: len(inputs))
    if "patience" in flags or flags.get("keep", "last") != "last":
        return {"validation": 0.1} | flags
    if _CHOOSES_LENGTH & flags.keys() or "keep" in flags or rows < _FEWEST_ROWS:
        return {"validation": 0} | flags
    if rows >= _MANY_ROWS:
        return flags | {"validation": min(0.1, _MOST_HELD_OUT / rows)}
    trial = {name: value for name, value in flags.items() if name not in _OF_THE_FINAL_RUN}
    longest = default_epochs(rows, flags.get("optimizer"))
    with warnings.catch_warnings(action="ignore", category=LearningWarning):
        model = fit(inputs, targets, **trial, epochs=longest, patience=max(10, longest // 5))
    if not model.summary["best_epoch"]:  # each class has one sample
        return flags | {"validation": 0}
    lowest_loss = 1 + int(np.argmin([row["val_loss"] for row in model.metrics]))
    return flags | {"validation": 0, "epochs": max(lowest_loss, model.summary["best_epoch"])}


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        layers: Sequence[int] | str | None = None,
        *,
        activation: str = "relu",
        rule: str = "dfa",
        optimizer: str = "adam",
        lr: float | None = None,
        batch_size: int | str | None = None,
        epochs: int | None = None,
        dropout: float = 0.0,
        l2: float = 0.0,
        random_state: int | np.random.RandomState | None = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Parameters are dfa.train's flags of the same names. `settings` takes any of the others."""
        self.layers, self.activation, self.rule, self.optimizer, self.lr = layers, activation, rule, optimizer, lr
        self.batch_size, self.epochs, self.dropout, self.l2 = batch_size, epochs, dropout, l2
        self.random_state, self.settings = random_state, settings

    def _fit(self, inputs: Array, targets: Array, task: str) -> Self:
        given = self.get_params()
        state, others = given.pop("random_state"), dict(given.pop("settings") or {})
        seed = state if isinstance(state, int) else check_random_state(state).randint(2**31)
        flags = {name: value for name, value in given.items() if value is not None} | {"seed": seed, "task": task}
        try:
            self.model_ = fit(inputs, targets, **_with_length(inputs, targets, flags | others))
        except DfaError as error:
            raise ValueError(str(error)) from None
        return self

    def _inputs(self, inputs: ArrayLike) -> Array:
        check_is_fitted(self)
        return np.asarray(validate_data(self, inputs, dtype=_KEPT_TYPES, reset=False))


class DFAClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A feed-forward classifier. It centres and scales its own inputs."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        inputs, labels = validate_data(self, X, y, dtype=_KEPT_TYPES)
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        return self._fit(inputs, numbers, "classify")

    def predict(self, X: ArrayLike) -> Array:
        inputs = self._inputs(X)
        return np.asarray(self.classes_[self.model_.predict(inputs)])

    def predict_proba(self, X: ArrayLike) -> Array:
        inputs = self._inputs(X)
        return self.model_.predict_proba(inputs)


class DFARegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A feed-forward regressor of one or several targets. It centres and scales its own inputs and targets."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        inputs, targets = validate_data(self, X, y, dtype=_KEPT_TYPES, y_numeric=True, multi_output=True)
        return self._fit(inputs, targets, "regress")

    def predict(self, X: ArrayLike) -> Array:
        inputs = self._inputs(X)
        return self.model_.predict(inputs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
