"""Training from Python: in a script, in a notebook, or on every rank under mpiexec."""

from __future__ import annotations

import signal
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dfa.basics.arrays import Array
from dfa.config.settings import Settings
from dfa.config.sources import chosen, flagged, resolve
from dfa.data.dataset import Dataset
from dfa.data.in_memory import read_object
from dfa.data.preparation import Precedent, prepare
from dfa.data.preparation import load as load_data
from dfa.data.samples import Splits
from dfa.data.sources import ARRAYS
from dfa.errors import DfaError, LearningWarning
from dfa.model import Data, Model
from dfa.network import Slice
from dfa.parallel.ending import ending_together
from dfa.parallel.world import World, join_world
from dfa.runs.folder import METRICS, Row
from dfa.training.console import Console
from dfa.training.precedent import starting_settings
from dfa.training.run import Run
from dfa.training.trainer import Hooks, Outcome, train
from dfa.training.trainer import resume as resume_run


@dataclass(frozen=True)
class Epoch:
    """What a callback sees. Each list has an array for each layer that has one."""

    metrics: dict[str, float]
    weights: list[Array]
    biases: list[Array]
    feedback: list[Array]
    deltas: list[Array]
    """δa of the epoch's last batch, as [samples, neurons], or [samples × pixels, channels]."""


Callback = Callable[[Epoch], bool | None]


def fit(
    data: Data = "mnist14",
    targets: ArrayLike | None = None,
    *,
    test: tuple[ArrayLike, ArrayLike] | None = None,
    callback: Callback | None = None,
    verbose: bool = False,
    resume: str | Path | None = None,
    **settings: Any,
) -> Model:
    """Trains, and returns the model on every rank.

    `settings` are dfa.train's flags, with underscores. A run folder is kept only if `out` names one.
    Rank 0's data is used. Rank 0 calls `callback` after each epoch, and stops the run if it returns True.
    """
    world, from_file = join_world(), isinstance(data, str | Path)
    lasting = bool(resume or settings.get("out"))

    def from_arrays(full: Settings, precedent: Precedent) -> Dataset:
        splits = Splits(read_object("the data", data, targets), test and read_object("the test data", *test))
        return prepare(splits, full, precedent)

    def check() -> bool:
        if from_file and (targets is not None or test is not None):
            raise DfaError("a file brings its own targets: name them with target=, and a test file with test_data=")
        if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
            raise DfaError("test= takes a pair of arrays, (inputs, targets). For a file, use test_data=")
        if test is not None and settings.get("test_data"):
            raise DfaError("the test data is given twice: by test= and by test_data=")
        for name in sorted(flagged(settings) & {"diagnostics", "trace", "checkpoint_seconds"}):
            if settings.get(name) and not lasting:
                raise DfaError(f"{name}= would have no effect without out=, which keeps the run folder")
        return from_file

    with ending_together(world), ExitStack() as stack:
        from_file = world.from_root(check)
        given = settings | {"data": ARRAYS if not from_file else None if data == "mnist14" else data}
        hooks = Hooks(load_data if from_file else from_arrays, callback and partial(_watch, callback), lasting)
        console = Console(verbose and world.rank == 0)
        if resume:
            outcome = resume_run(world, str(resume), world.from_root(lambda: chosen(given)), console, hooks)
        else:
            if not lasting:
                scratch = world.from_root(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
                given |= {"out": scratch, "checkpoint_seconds": 1e12}
            outcome = train(world, world.from_root(lambda: starting_settings(given)), console, hooks)
        model = _shared_model(world, outcome)
    if outcome.signal:  # the run is saved, so the signal can now do what it would have done
        signal.raise_signal(outcome.signal)
    for problem in outcome.summary["warnings"]:  # on every rank, in case warnings are errors
        warnings.warn(problem, LearningWarning, stacklevel=2)
    model.settings = Settings(**chosen({name: settings.get(name) for name in ("device", "gpus", "kernels", "threads")}))
    return model


def load(source: str | Path, device: str = "auto", threads: int | None = None) -> Model:
    """From a run folder or a model file."""
    return replace(Model.read(source), settings=resolve({"device": device, "threads": threads}))


def _shared_model(world: World, outcome: Outcome) -> Model:
    model = world.attempt(lambda: Model.read(outcome.folder.path), [0])
    description, names = world.from_root(lambda: (model.description, list(model.tensors)))
    tensors = {}
    for name in names:
        copies = [world.move(model.tensors[name] if model else None, 0, rank) for rank in range(world.size)]
        tensors[name] = np.asarray(copies[world.rank])
    metrics = world.from_root(lambda: outcome.folder.metrics() if (outcome.folder.path / METRICS).exists() else [])
    return Model(description, tensors, metrics=metrics, summary=outcome.summary)


def _watch(callback: Callback, run: Run, row: Row) -> bool:
    worker, sweep = run.worker, run.training
    layers = worker.placement.layers

    def whole(name: str) -> list[Array]:
        found = [list(worker.collect(name, pieces)) for pieces in layers] if name in worker.tensor_names else []
        return [np.concatenate(parts) for parts in found if parts]

    def deltas(pieces: list[Slice]) -> list[Array]:
        own = {piece: sweep.last_delta(piece, run.data.training_rows) for piece in pieces if piece in worker.parameters}
        columns = []
        for piece in pieces:
            owners = worker.placement.twins(worker.placement.owner[piece])
            shares = (worker.world.move(own.get(piece), owner, 0) for owner in owners)
            columns.append([share for share in shares if share is not None])
        return [np.hstack([np.vstack(shares) for shares in columns])] if worker.world.rank == 0 else []

    trained = [
        pieces
        for index, pieces in enumerate(layers)
        if sweep.schedule.rule_of(index) and worker.network.layers[index].sliceable  # others have no one δa
    ]
    epoch = Epoch(
        dict(row), whole("weight"), whole("bias"), whole("feedback"), [d for each in trained for d in deltas(each)]
    )
    return worker.world.from_root(lambda: bool(callback(epoch)))
