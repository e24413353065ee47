"""The epochs of a run."""

from __future__ import annotations

import math
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dfa.data.dataset import Arrays, Order
from dfa.devices.base import Array
from dfa.errors import SharedError
from dfa.formulas.rates import SCHEDULES
from dfa.runs.folder import BEST, TRACE, RunFolder, write_text
from dfa.runs.model_file import save_model
from dfa.training.console import Console
from dfa.training.run import Run
from dfa.training.trace import traced_leg

LEG_SECONDS = 0.25
"""Ranks run this long between two agreements on whether to go on."""
STEPS_A_DELAY = 64
"""With a delay, each leg's end drains the pipeline and so affects the weights. Legs then have a fixed length."""
DIVERGED_LOSS = 1e5


class Score(NamedTuple):
    loss: float = math.nan
    accuracy: float = math.nan


class Loop:
    def __init__(self, run: Run, folder: RunFolder, console: Console) -> None:
        self._run, self._folder, self._console = run, folder, console
        self._world = run.worker.world
        assert run.settings.epochs
        self.epochs = run.settings.epochs
        self.steps = 0
        self.seconds = 0.0
        self.rows: list[dict[str, float]] = []
        self.best: dict[str, float] | None = None
        self._leg = 4

    def train(self) -> None:
        run = self._run
        for epoch in range(1, self.epochs + 1):
            began = perf_counter()
            order, held_out = run.data.orders(run.settings, epoch)
            steps = self._epoch(epoch, order)
            seconds = float(self._world.largest(np.array([perf_counter() - began]))[0])
            self.seconds += seconds
            results = run.training.results(steps) if run.worker.is_helper else None
            train, validation = self._score(results, run.data.train, order), self.evaluate(run.data.train, held_out)
            row = {"epoch": epoch, "train_loss": train.loss, "train_accuracy": train.accuracy}
            row |= {"val_loss": validation.loss, "val_accuracy": validation.accuracy}
            self._record(row | {"train_seconds": seconds, "steps": self.steps})

    def evaluate(self, arrays: Arrays, order: Order) -> Score:
        if not len(order):
            return Score()
        score = self._score(self._run.evaluation.run_all(arrays.inputs, arrays.targets, order), arrays, order)
        self._check(score.loss)
        return score

    def _epoch(self, epoch: int, order: Order) -> range:
        run, sweep = self._run, self._run.training
        steps = sweep.begin(run.data.train.inputs, run.data.train.targets, order)
        numbers = self.steps + np.arange(len(steps))
        sweep.set_rates(self.steps, SCHEDULES[run.settings.lr_schedule](numbers, self.epochs * len(steps)))
        done = 0
        while done < len(steps):
            leg = steps[done : done + (STEPS_A_DELAY * run.settings.delay or self._leg)]
            began = perf_counter()
            if run.settings.trace and epoch == self.epochs and not done:
                leg = leg if run.settings.delay else steps[: run.settings.trace]
                trace = traced_leg(run.worker, sweep, leg, run.settings.trace)
                self._world.attempt(partial(write_text, self._folder.path / TRACE, trace), [0])
            else:
                sweep.runner.run(leg)
            loss = float(sweep.results(leg)[:, 0].mean(dtype=float)) if run.worker.is_helper else 0.0
            loss, seconds = self._world.largest(
                np.array([math.inf if math.isnan(loss) else loss, perf_counter() - began])
            )
            done, self.steps = leg.stop, self.steps + len(leg)
            self._check(loss)
            if len(leg) == self._leg:
                self._leg = max(1, min(16 * len(leg), int(len(leg) * LEG_SECONDS / seconds)))
            self._console.progress(epoch, self.epochs, done / len(steps), loss)
        return steps

    def _check(self, loss: float) -> None:
        if not loss < DIVERGED_LOSS:
            raise SharedError(
                f"the loss diverged (to {loss:.3g} by step {self.steps:,}). Lower --lr, or scale the inputs"
            )

    def _score(self, results: Array | None, arrays: Arrays, order: Order) -> Score:
        """The helper's results, as a score on every rank."""
        score = [-math.inf, -math.inf]
        if results is not None and arrays.targets is not None:
            loss = results[:, 0].mean(dtype=float)
            score = [math.inf if math.isnan(loss) else loss, (results[:, 1] == arrays.targets[order, 0]).mean()]
        return Score(*self._world.largest(np.array(score)).tolist())

    def _record(self, row: dict[str, float]) -> None:
        self.rows.append(row)
        self._console.epoch(row, self.epochs)
        if self._world.rank == 0:
            self._folder.add_metrics({name: "" if math.isnan(value) else value for name, value in row.items()})
        if not math.isnan(row["val_loss"]) and (not self.best or _merit(row) > _merit(self.best)):
            self.best = row
            save_model(self._run.worker, self._run.description, self._folder.path / BEST)


def _merit(row: dict[str, float]) -> tuple[float, float]:
    return row["val_accuracy"], -row["val_loss"]
