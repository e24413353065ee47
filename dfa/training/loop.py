"""The epochs of a run."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np

from dfa.basics.files import write_text
from dfa.basics.parts import ceil_div
from dfa.basics.seeds import STEP_DRAWS, generator
from dfa.data.dataset import Arrays, Order
from dfa.errors import SharedError
from dfa.formulas.rates import SCHEDULES
from dfa.runs.checkpoints import Progress, save_checkpoint
from dfa.runs.folder import BEST, DIAGNOSTICS, METRICS, TRACE, Row, RunFolder
from dfa.runs.model_file import save_model
from dfa.training import scoring, tracking
from dfa.training.console import Console
from dfa.training.diagnostics import diagnose
from dfa.training.run import Run
from dfa.training.selection import has_overfitted, merit
from dfa.training.stopping import Stopping
from dfa.training.trace import traced_leg

LEG_SECONDS = 0.25
"""Ranks run this long between two agreements on whether to go on."""
STEPS_A_DELAY = 128
"""With a delay, each leg's end drains the pipeline and so affects the weights. Legs then have a fixed length."""
DIVERGED_LOSS = 1e5

Watcher = Callable[[Run, Row], bool]
"""Called on every rank after each epoch. True stops the run."""


class Loop:
    def __init__(self, run: Run, folder: RunFolder, console: Console, progress: Progress, stopping: Stopping) -> None:
        self._run, self._folder, self._console, self._stopping = run, folder, console, stopping
        self._world, self._targets = run.worker.world, run.data.encoding.targets
        self.progress, batch = progress, run.training.schedule.whole_batch
        # Batch normalisation would get poor statistics from a short last batch, so it leaves that out.
        rows = run.data.training_rows
        self._epoch_steps = rows // batch if run.worker.network.mixes_samples else ceil_div(rows, batch)
        if steps := run.settings.steps:
            self.epochs = len(progress.rows) + ceil_div(steps - self._earlier_steps, self._epoch_steps)
        else:
            self.epochs = int(run.settings.epochs or 0)
        self._all_steps = steps or self._earlier_steps + (self.epochs - len(progress.rows)) * self._epoch_steps
        self.stopped = 0
        """Why the run stopped before its end, if it did."""
        self.steps_taken = 0
        """Since it began or resumed."""
        self._leg, self._saved = 4, perf_counter()

    def train(self, watcher: Watcher | None = None) -> None:
        progress = self.progress
        while len(progress.rows) < self.epochs and not self.stopped and not self.out_of_patience:
            epoch = len(progress.rows) + 1
            order, held_out = self._run.data.orders(self._run.settings, epoch)
            steps = min(self._epoch_steps, self._all_steps - self._earlier_steps)
            order = order[: steps * self._run.training.schedule.whole_batch]
            if self._epoch(epoch, order):
                self._finish_epoch(epoch, len(order), held_out)
                if watcher and watcher(self._run, progress.rows[-1]):
                    break
        if len(progress.rows) == self.epochs:
            self.stopped = 0

    @property
    def _earlier_steps(self) -> int:
        """Those of the finished epochs."""
        return self.progress.steps - self.progress.epoch_steps

    @property
    def out_of_patience(self) -> bool:
        best, patience = self.progress.best_epoch, self._run.settings.patience
        return bool(best and patience and len(self.progress.rows) - best >= patience)

    @property
    def kept_epoch(self) -> int | None:
        """The epoch whose model the run keeps. None is the last step's, within an epoch."""
        progress, keep = self.progress, self._run.settings.keep
        if progress.best_epoch and keep != "last":
            last, best = progress.rows[-1], progress.rows[progress.best_epoch - 1]
            if keep == "best" or has_overfitted(last, best, self._run.data.validation_rows):
                return progress.best_epoch
        return None if progress.epoch_steps else len(progress.rows)

    def kept_validation(self) -> Row:
        """Its score on the validation data. The worker must hold its weights."""
        if epoch := self.kept_epoch:
            row = self.progress.rows[epoch - 1]
            return {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
        held_out = self._run.data.orders(self._run.settings, len(self.progress.rows) + 1)[1]
        return self.evaluate(self._run.data.train, held_out)

    def checkpoint(self) -> None:
        save_checkpoint(self._run.worker, self._run.saved_names, self._folder, self.progress)
        self._saved = perf_counter()

    def evaluate(self, arrays: Arrays, order: Order) -> Row:
        score = scoring.evaluate(self._run, arrays, order)
        if len(order):
            self._check(score["loss"], math.inf)
        return score

    def _epoch(self, epoch: int, order: Order) -> bool:
        """Trains what is left of an epoch. False if it is stopped first."""
        run, progress, began = self._run, self.progress, perf_counter()
        arrays = run.data.training_arrays(run.settings.seed, epoch)
        steps, batch = self._begin(epoch, arrays, order), run.training.schedule.whole_batch
        while progress.epoch_steps < len(steps):
            left = self._after_tracking(steps) if run.tracker else steps[progress.epoch_steps :]
            leg = self._run_leg(left, epoch == self.epochs and not progress.epoch_steps)
            samples, own = len(order[leg.start * batch : leg.stop * batch]), scoring.sums(run, leg, arrays)
            due = perf_counter() - self._saved >= run.settings.checkpoint_seconds
            news = np.array([perf_counter() - began, due, self._stopping.reason(), *own.ravel()])
            seconds, due, stop, *scores = self._world.largest(news).tolist()
            loss, accuracy = (np.reshape(scores, (2, -1)).sum(axis=1) / samples).tolist()
            progress.steps, progress.epoch_steps = progress.steps + len(leg), leg.stop
            progress.epoch_seconds += seconds
            self.steps_taken += len(leg)
            progress.epoch_loss += loss * samples
            progress.epoch_hits += accuracy * samples
            self._check(loss, DIVERGED_LOSS if run.settings.scale != "none" or self._targets.labels else math.inf)
            if len(leg) == self._leg:
                self._leg = max(1, min(16 * len(leg), int(len(leg) * LEG_SECONDS / seconds)))
            self._console.progress(epoch, self.epochs, leg.stop / len(steps), loss)
            self.stopped = int(stop)
            if stop:
                break
            if due:
                self.checkpoint()
            began = perf_counter()
        return progress.epoch_steps == len(steps)

    def _begin(self, epoch: int, arrays: Arrays, order: Order) -> range:
        settings, sweep, done = self._run.settings, self._run.training, self._earlier_steps
        if self._run.tracker:
            self._run.tracker.begin(arrays.inputs, arrays.targets, order)
        steps = sweep.begin(arrays.inputs, arrays.targets, order)
        sweep.set_rates(done, SCHEDULES[str(settings.lr_schedule)](done + np.arange(len(steps)), self._all_steps))
        if sweep.buffers.has("keys") or settings.flip or settings.crop:
            random, crop = generator(STEP_DRAWS, settings.seed, epoch), settings.crop
            keys = random.integers(0, 1 << 24, len(steps))
            rows = len(steps) * sweep.schedule.whole_batch
            moves = random.integers([-crop, -crop, 0], [crop, crop, settings.flip], (rows, 3), endpoint=True)
            sweep.set_draws(keys, moves)
        return steps

    def _after_tracking(self, steps: range) -> range:
        """Refreshes B if that is due. Gives the epoch's steps from now until it is due again."""
        run, first, since = self._run, self.progress.epoch_steps, self.progress.steps % tracking.EVERY
        if run.tracker and not since:
            tracking.refresh(run.worker, run.tracker, steps, first, run.settings.feedback_scale)
        return steps[first : first + tracking.EVERY - since]

    def _run_leg(self, left: range, may_trace: bool) -> range:
        settings, sweep = self._run.settings, self._run.training
        traced = settings.trace if may_trace else 0
        if settings.delay:
            leg = left[: STEPS_A_DELAY * settings.delay]
        elif traced:
            leg = left[:traced]
        else:
            leg = left[: self._leg]
        if traced:
            trace = traced_leg(self._run.worker, sweep, leg, traced)
            self._world.attempt(partial(write_text, self._folder.path / TRACE, trace), [0])
            return leg
        sweep.run(leg)
        return leg

    def _check(self, loss: float, limit: float) -> None:
        if not abs(loss) < limit:
            raise SharedError(
                f"the loss diverged (to {loss:.3g} by step {self.progress.steps:,}). Lower --lr, or scale the inputs"
            )

    def _finish_epoch(self, epoch: int, samples: int, held_out: Order) -> None:
        run, progress = self._run, self.progress
        row = {"epoch": epoch, "train_loss": progress.epoch_loss / samples}
        row |= {
            "train_accuracy": progress.epoch_hits / samples if self._targets.labels else math.nan,
            "val_accuracy": math.nan,
        }
        row |= {f"val_{name}": value for name, value in self.evaluate(run.data.train, held_out).items()}
        row |= {"train_seconds": progress.epoch_seconds, "steps": progress.steps}
        layers = [{"epoch": epoch, **layer} for layer in diagnose(run)] if run.probes else []
        progress.rows.append(row)
        progress.diagnostics += layers
        progress.epoch_steps, progress.epoch_seconds, progress.epoch_loss, progress.epoch_hits = 0, 0.0, 0.0, 0.0
        self._console.epoch(row, self.epochs)
        if self._world.rank == 0:
            self._folder.add_rows(METRICS, [row])
            self._folder.add_rows(DIAGNOSTICS, layers)
        if len(held_out) and (not progress.best_epoch or merit(row) > merit(progress.rows[progress.best_epoch - 1])):
            progress.best_epoch = epoch
            save_model(run.worker, run.description, self._folder.path / BEST)
