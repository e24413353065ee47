"""Pen or mouse traces as a fixed number of features, after Šuflaj's "Gesture recognition using GPU"."""

from dataclasses import dataclass

import numpy as np

from dfa.basics.arrays import Array
from dfa.config.settings import FEATURE_SETS, SPACINGS
from dfa.data.samples import Samples
from dfa.data.table import Table, distinct
from dfa.errors import DfaError


@dataclass(frozen=True)
class Sampler:
    features: str
    points: int
    spacing: str
    grid: int

    def __post_init__(self) -> None:
        if (
            self.features not in FEATURE_SETS
            or self.spacing not in SPACINGS
            or not 2 <= self.points <= 10_000
            or self.grid < 2
        ):
            raise ValueError("not a stroke sampler")

    def __call__(self, trace: Array) -> Array:
        """From rows of (t, x, y). Where the stroke lies and how large it is make no difference."""
        points = self._resampled(trace[np.argsort(trace[:, 0], kind="stable")])
        if self.features == "sincos":
            steps = np.diff(points, axis=0)
            lengths = np.hypot(*steps.T)[:, None]
            return np.asarray(steps[:, ::-1] / np.where(lengths > 0, lengths, 1)).ravel()
        low, high = points.min(axis=0), points.max(axis=0)
        points = (points - (low + high) / 2) / ((high - low).max() or 1) + 0.5
        if self.features == "coordinates":
            return np.asarray(points).ravel()
        across, down = np.clip(points * self.grid, 0, self.grid - 1).astype(int).T
        return np.asarray((down * self.grid + across) / (self.grid**2 - 1))

    def _resampled(self, trace: Array) -> Array:
        times, places = trace[:, 0], trace[:, 1:]
        by_time = self.spacing == "time" and times[-1] > times[0]
        progress = times if by_time else np.append(0, np.hypot(*np.diff(places, axis=0).T).cumsum())
        wanted = np.linspace(progress[0], progress[-1], self.points)
        # Of points at the same moment or place, the last counts.
        last = np.append(np.diff(progress) > 0, True)
        return np.column_stack([np.interp(wanted, progress[last], places[last, axis]) for axis in (0, 1)])


def stroke_samples(table: Table, sampler: Sampler) -> Samples:
    """From the columns stroke, t, x and y, and label if there is one."""
    table = table.rows(table.filled_rows())
    names, which = distinct(table.text(table.require("stroke")))
    points = np.column_stack([table.numbers(table.require(name)) for name in "txy"]).astype(float)
    if "" in names or not np.isfinite(points).all():
        row = np.argmax(~np.isfinite(points).all(axis=1) | ~table.filled(table.require("stroke")))
        raise DfaError(f"{table.origin}: data row {row + 1} lacks its stroke, t, x or y")
    _check_names(table, names, which)
    order = np.argsort(which, kind="stable")
    starts = np.searchsorted(which[order], np.arange(len(names)))
    labels = table.targets
    if labels is None and (label := table.find("label")) and table.filled(label).any():
        cells = table.text(label)
        labels = cells[order[starts]].astype(str)
        if (wrong := (cells != labels[which]) | (cells == "")).any():
            raise DfaError(f"{table.origin}: stroke {names[which[wrong.argmax()]]} needs one label on all its points")
    inputs = np.array([sampler(trace) for trace in np.split(points[order], starts[1:])])
    return Samples(table.origin, inputs, labels, names)


def _check_names(table: Table, names: list[str], which: Array) -> None:
    """Rows may be in any order. But where they come stroke by stroke, a name that returns is from another recording."""
    starts = np.flatnonzero(np.diff(which, prepend=-1))
    if len(names) < len(starts) < len(which) / 3:
        row = starts[np.argmax(which[starts] != np.arange(len(starts)))]
        raise DfaError(
            f"{table.origin}: stroke {names[which[row]]} starts again in data row {row + 1}. "
            "Give each stroke a name of its own, or put its rows together"
        )
