"""Trains or resumes, and writes the run folder."""

import json
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dfa.basics.files import replacing, write_text
from dfa.config.settings import Settings, as_text, flag
from dfa.config.sources import as_toml
from dfa.data.preparation import load
from dfa.errors import DfaError, SharedError, explain
from dfa.parallel.world import World
from dfa.runs.checkpoints import Checkpoint, Progress
from dfa.runs.folder import BEST, CONFIG, DIAGNOSTICS, ENCODING, ERROR, INIT, METRICS, MODEL, RunFolder
from dfa.runs.model_file import ModelFile, save_model
from dfa.training.console import Console
from dfa.training.health import problems
from dfa.training.loop import Loop, Watcher
from dfa.training.precedent import saved_settings, supplies_feedback
from dfa.training.run import Loader, Run
from dfa.training.stopping import Stopping
from dfa.training.summary import summarise

CHANGEABLE = {
    "epochs", "steps", "patience", "keep", "data", "test_data", "micro_batches", "placement", "transport", "device",
    "replicas", "gpus", "kernels", "threads", "checkpoint_seconds", "max_seconds", "diagnostics", "trace",
}  # fmt: skip
"""What a resumed run may do differently. The data may have moved, but must be the same."""


class Outcome(NamedTuple):
    folder: RunFolder
    summary: dict[str, Any]
    signal: int
    """The one that a rank caught, or 0. It may have come too late to stop the run."""


class Hooks(NamedTuple):
    loader: Loader = load
    watcher: Watcher | None = None
    lasting: bool = True
    """False is for a folder that is about to be thrown away, and needs no last checkpoint."""


def train(world: World, settings: Settings, console: Console, hooks: Hooks = Hooks()) -> Outcome:  # noqa: B008
    stopping = Stopping(settings.max_seconds)
    world.attempt(lambda: RunFolder.check_free(settings.out), [0])
    run = Run.build(world, settings, console, hooks.loader)
    folder = world.from_root(lambda: RunFolder.create(settings.out, settings.rule, as_toml(run.settings)))
    with ExitStack() as stack:
        world.attempt(lambda: stack.enter_context(folder.lock()), [0])
        if hooks.lasting:
            world.attempt(lambda: _save_encoding(run, folder), [0])
        if settings.init and hooks.lasting:  # resuming needs its encoding, whatever becomes of the original
            world.attempt(lambda: shutil.copyfile(ModelFile(str(settings.init)).path, folder.path / INIT), [0])
        return _carry_out(run, folder, console, Progress(*run.fingerprint), stopping, hooks)


def resume(world: World, path: str, changes: Mapping[str, Any], console: Console, hooks: Hooks = Hooks()) -> Outcome:  # noqa: B008
    folder, stopping = RunFolder(Path(path)), Stopping(changes.get("max_seconds"))
    with ExitStack() as stack:
        settings = world.from_root(lambda: _resumed_settings(folder, changes))
        world.attempt(lambda: stack.enter_context(folder.lock()), [0])
        checkpoint = world.attempt(lambda: Checkpoint.latest(folder), [0])
        saved = world.from_root(lambda: checkpoint and checkpoint.progress)
        if saved and settings.steps and saved.steps > settings.steps:
            raise SharedError(f"{path} has already trained more than {settings.steps} steps")
        if saved and settings.epochs and saved.epochs_begun > settings.epochs:
            raise SharedError(f"{path} has already trained more than {settings.epochs} epochs")
        run = Run.build(world, settings, console, hooks.loader, checkpoint)
        progress = saved or Progress(*run.fingerprint)
        if not saved:
            world.attempt(lambda: _save_encoding(run, folder), [0])
        world.attempt(lambda: _rewind(folder, run.settings, checkpoint, progress), [0])
        console.say(f"resuming {path} at step {progress.steps:,}")
        return _carry_out(run, folder, console, progress, stopping, hooks)


def _save_encoding(run: Run, folder: RunFolder) -> None:
    """Resuming takes it from here, so a later release may fit data differently."""
    write_text(folder.path / ENCODING, json.dumps(run.data.encoding.as_json()), durable=True)


def _resumed_settings(folder: RunFolder, changes: Mapping[str, Any]) -> Settings:
    if not (folder.path / CONFIG).is_file():
        raise DfaError(f"{folder.path} is not a run folder: it has no {CONFIG}")
    try:
        settings = Settings(**saved_settings(folder.path / CONFIG), out=changes.get("out") and str(folder.path))
    except DfaError as error:
        raise DfaError(f"{error}. A run that began with --plugin needs it again") from None
    for name, value in changes.items():
        if name not in CHANGEABLE and value != (saved := getattr(settings, name)):
            raise DfaError(
                f"a resumed run keeps its {flag(name)}, which is {as_text(saved)}. To change it, "
                f"start a new run; --init {folder.path} takes these weights along"
            )
    named = frozenset(changes.keys() & CHANGEABLE)
    if "device" in changes:  # the saved GPUs were a part of the saved choice
        changes = {"gpus": None, **changes}
    if changes.keys() & {"epochs", "steps"}:
        changes = {"epochs": None, "steps": None, **changes}
    if "patience" in changes and "keep" in settings.derived:
        changes = {"keep": None, **changes}
    if (folder.path / INIT).exists():
        changes = {**changes, "init": str(folder.path / INIT)}
        if settings.feedback != "tracking" and supplies_feedback(changes["init"], settings.rule):
            changes["feedback"] = "supplied"
    if not (folder.path / ENCODING).exists() and Checkpoint.latest(folder):  # before 0.5, NA was always missing
        changes = {**changes, "na_label": False}
    return replace(settings, **changes, derived=settings.derived - named, flagged=named)


def _rewind(folder: RunFolder, settings: Settings, checkpoint: Checkpoint | None, progress: Progress) -> None:
    """Makes the folder's files say what they said at the checkpoint."""
    write_text(folder.path / CONFIG, as_toml(settings))
    folder.add_rows(METRICS, progress.rows, afresh=True)
    folder.add_rows(DIAGNOSTICS, progress.diagnostics, afresh=True)
    for path in folder.path / ERROR, *folder.path.glob(".*.partial"):
        path.unlink(missing_ok=True)
    if checkpoint and progress.best_epoch:
        with (checkpoint.path / BEST).open("rb") as best, replacing(folder.path / BEST) as file:
            shutil.copyfileobj(best, file)


def _carry_out(
    run: Run, folder: RunFolder, console: Console, progress: Progress, stopping: Stopping, hooks: Hooks
) -> Outcome:
    world, loop = run.worker.world, Loop(run, folder, console, progress, stopping)
    try:
        with stopping.catching_signals():
            console.header(run)
            loop.train(hooks.watcher)
            if hooks.lasting:
                loop.checkpoint()
            if loop.kept_epoch and (loop.kept_epoch < len(progress.rows) or progress.epoch_steps):
                best = world.attempt(lambda: ModelFile(folder.path / BEST), [0])
                for name in run.worker.tensor_names:
                    run.worker.scatter(name, best)
                console.say(f"keeping the model of epoch {loop.kept_epoch}, the best on validation data")
            save_model(run.worker, run.description, folder.path / MODEL, durable=hooks.lasting)
            validation = loop.kept_validation()
            test = loop.evaluate(run.data.test, np.arange(run.data.test.rows, dtype=np.int32))
            summary = summarise(run, loop, validation, test, [] if loop.stopped else problems(run, validation))
            world.attempt(lambda: folder.write_summary(summary), [0])
    except Exception as error:
        if world.rank == 0 or not isinstance(error, SharedError):
            with suppress(OSError):  # the folder may be on another host, or the disk full
                (folder.path / ERROR).write_text(f"rank {world.rank}: {type(error).__name__}: {explain(error)}\n")
        raise
    console.summary(summary)
    if hooks.lasting:
        console.say(
            f"stopped with a checkpoint. Continue with --resume {folder.path}"
            if loop.stopped
            else f"saved in {folder.path}"
        )
    return Outcome(folder, summary, max(world.gather_all(stopping.signal)))
