"""What a run prints."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dfa.training.run import Run

_QUIET_SECONDS = 10  # between progress lines in a log
_BAR = 30


class Console:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._live = speaks and sys.stdout is not None and sys.stdout.isatty()
        self._last, self._is_language = perf_counter(), False

    def say(self, text: str) -> None:
        if self._speaks:
            clear_bar = "\r\x1b[K" if self._live else ""
            _write(f"{clear_bar}{printable(text)}\n")
            self._last = perf_counter()

    def header(self, run: Run) -> None:
        settings, data, worker = run.settings, run.data, run.worker
        world, network, schedule = worker.world, worker.network, run.training.schedule
        self.say(
            f"data     {settings.data}: {data.training_rows:,} training, {data.validation_rows:,} validation and "
            f"{data.test.rows:,} test samples of shape {data.encoding.shape}"
        )
        self._is_language = network.is_language
        for note in data.notes:
            self.say(f"         {note}")
        activations = f"{'/'.join(settings.activation)}, " if network.last else ""
        self.say(f"network  {network}, {activations}{network.parameters:,} parameters, {settings.loss}")
        rule = f"{settings.rule} with {settings.feedback} B" if run.has_feedback else settings.rule
        rates = sorted(set(settings.lr or ()))
        rate = f"{rates[0]:.3g} to {rates[-1]:.3g}" if len(rates) > 1 else f"{rates[0]:.3g}"
        pipeline = f", {len(schedule.micro_rows)} micro-batches" if settings.micro_batches > 1 else ""
        if settings.delay:
            pipeline += f", delay {settings.delay}"
        if settings.replicas > 1:
            pipeline += f", shared by {settings.replicas} replicas"
        self.say(
            f"rule     {rule}, {settings.optimizer} at {rate} ({settings.lr_schedule}), "
            f"batch {schedule.whole_batch}{pipeline}"
        )
        threads = f", {_count(worker.device.threads, 'thread')} a rank" if worker.device.shares_memory else ""
        for device in dict.fromkeys(world.gather_all(worker.device.name + threads)):
            self.say(f"device   {device}")
        if rounded := run.training.learning.rounded:
            slow = not all(world.gather_all(worker.device.has_bf16))
            warning = ". This device has no bf16 instructions, so float32 would be faster" if slow else ""
            self.say(f"bf16     in {len(rounded)} of {_count(len(network.layers), 'layer')}{warning}")
        elif worker.device.rounds:
            self.say("bf16     in no layer: none would gain from it")
        for rank in range(world.size):
            self.say(f"rank {rank:<3} {worker.placement.describe(rank)}")
        if world.size > 1:
            self.say("         the helper scores the outputs against the targets, and sends the error to the others")
            window = "an MPI shared-memory window" + (
                " in each host, and messages between them" if world.spans_hosts else ""
            )
            self.say(f"link     {window if worker.links.mail else 'MPI messages'}")
        if world.crowded:
            self.say(
                f"note     {len(world.neighbours)} ranks share {_count(world.node_cores, 'core')}. "
                "They take turns, so expect "
                "this to be slower than one process. The result is the same."
            )

    def ideal_bound(self, speedup: float, ranks: int) -> None:
        if ranks > 1:
            self.say(
                f"the paper's model predicts an ideal speed-up of {speedup:.2f}x for a synchronous step on {ranks} "
                "ranks, given a core each and free messages"
            )

    def progress(self, epoch: int, epochs: int, done: float, loss: float) -> None:
        if self._live:
            filled = round(done * _BAR)
            _write(f"\repoch {epoch}/{epochs} [{'#' * filled:<{_BAR}}] {done:4.0%}  loss {loss:.4f}\x1b[K")
        elif done < 1 and perf_counter() - self._last > _QUIET_SECONDS:
            self.say(f"  ... {done:.0%} of epoch {epoch}, loss {loss:.4f}")

    def epoch(self, row: Mapping[str, float], epochs: int) -> None:
        loss = f"validation loss {row['val_loss']:.4f}  " if self._is_language and row["val_loss"] > 0 else ""
        self.say(
            f"epoch {row['epoch']:>{len(str(epochs))}}/{epochs}  loss {row['train_loss']:.4f}  {loss}"
            f"{_quality('training', row, 'train')}{_quality('validation', row, 'val')}{row['train_seconds']:.3f} s"
        )

    def summary(self, summary: Mapping[str, Any]) -> None:
        parts = "forward", "update", "communication", "waiting"
        self.say("\nseconds  " + "".join(f"{part:>15}" for part in parts))
        for rank in summary["rank_seconds"]:
            self.say(f"rank {rank['rank']:<4}" + "".join(f"{rank[part]:15.4f}" for part in parts))
        model, step = summary["paper_model"], summary["train_seconds"] / max(1, summary["steps"])
        self.say(f"\n{summary['steps']:,} steps in {summary['train_seconds']:.3f} s: {step * 1e6:,.0f} µs a step")
        self.ideal_bound(model["speedup"], summary["ranks"])
        if summary["ranks"] > summary["cores"] * summary["hosts"]:
            self.say("these ranks shared cores. Run without mpiexec for speed")
        if summary["ranks"] > 1:
            self.say(f"--plan {summary['ranks']} forecasts the real speed-up, and --advise finds faster flags")
        if summary["best_epoch"]:
            self.say(f"{_quality('best validation', summary, 'best_val')}at epoch {summary['best_epoch']}")
        if test := _quality("test accuracy" if summary["test_accuracy"] is not None else "test", summary, "test"):
            self.say(test.rstrip())
        if self._is_language and summary["test_loss"]:
            self.say(f"test loss {summary['test_loss']:.4f}")
        for warning in summary["warnings"]:
            self.say(f"warning: {warning}")


def _quality(label: str, row: Mapping[str, Any], split: str) -> str:
    accuracy, rmse = (row.get(f"{split}_{name}") for name in ("accuracy", "rmse"))
    if accuracy is not None and not math.isnan(accuracy):
        return f"{label} {accuracy:.2%}  "
    return "" if rmse is None or math.isnan(rmse) else f"{label} RMSE {rmse:.4g}, R² {row[f'{split}_r2']:.3f}  "


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError:  # a terminal has closed, or a reader such as `head` has left, and the run is still worth saving
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def printable(text: str) -> str:
    """Labels and column names come from files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
