"""Runs contestants in processes of their own, so that their thread pools and memory stay apart."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from dfa.basics.arrays import Array
from dfa.bench.contestants.base import Contestant, Task

_CLASSES = {
    "dfa": "ours.Ours",
    "jax": "with_jax.Jax",
    "torch": "with_torch.Torch",
    "torch bf16": "with_torch_bf16.TorchBf16",
    "cuda": "with_cuda.Cuda",
    "cuda bf16": "with_cuda.CudaBf16",
    "sklearn": "with_sklearn.Sklearn",
}


class Entry(NamedTuple):
    name: str
    """The table's column. Entries that share a name are settings of one peer, and the best one counts."""
    library: str
    variant: str
    cores: int
    """How many cores its process may use."""


def create(entry: Entry, task: Task) -> Contestant:
    module, name = _CLASSES[entry.library].split(".")
    contestant: Contestant = getattr(importlib.import_module(f"dfa.bench.contestants.{module}"), name)(
        task, entry.variant
    )
    return contestant


def confine(cores: int) -> None:
    """Libraries size their pools from the affinity, once nothing in the environment holds them back."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def clean_environment() -> None:
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX would take most of a GPU's memory


class Processes:
    """One process for each library and core count. Only one of them works while any is timed."""

    def __init__(self, gpu: bool = False) -> None:
        clean_environment()
        if not gpu:
            os.environ["JAX_PLATFORMS"] = "cpu"
        self._pools: dict[tuple[str, int], ProcessPoolExecutor] = {}
        self._starting = threading.Lock()

    def call(self, entry: Entry, function: Callable[..., Any], *arguments: Any) -> Any:
        key = entry.library, entry.cores
        with self._starting:
            if key not in self._pools:
                self._pools[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), confine, (entry.cores,))
        return self._pools[key].submit(function, entry, *arguments).result()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown()


# These run in the contestants' processes.
_entered: dict[tuple[Entry, str], Contestant] = {}
_predictors: dict[tuple[Entry, int], Callable[[], Array]] = {}


def enter(entry: Entry, task: Task) -> None:
    _entered[entry, task.rule] = create(entry, task)


def leave(entry: Entry, rule: str) -> None:
    del _entered[entry, rule]
    _predictors.clear()


def time_epoch(entry: Entry, rule: str, epoch: int) -> float:
    run = _entered[entry, rule].epoch(epoch)
    began = perf_counter()
    run()
    return perf_counter() - began


def time_run(entry: Entry, task: Task) -> float:
    """From arrays in memory to trained weights: setting up, any compiling for these shapes, shuffling and all steps."""
    began = perf_counter()
    if entry.library == "dfa":
        from dfa.bench.contestants.ours import fit_as_a_user

        fit_as_a_user(task)
    else:
        contestant = create(entry, task)
        for epoch in range(task.epochs):
            contestant.epoch(epoch)()
    return perf_counter() - began


def flop_a_second(entry: Entry) -> float:
    """The most that all of this process's cores can do together."""
    from dfa.devices.opencl.limits import CoreLimits

    return CoreLimits(entry.cores).flop_a_second()


def ask(entry: Entry, rule: str, method: str) -> Any:
    return getattr(_entered[entry, rule], method)()


def time_prediction(entry: Entry, rule: str, images: Array) -> float:
    """Seconds a call, over about a twentieth of a second."""
    if (entry, len(images)) not in _predictors:
        _predictors[entry, len(images)] = _entered[entry, rule].predictor(images)
    run, calls = _predictors[entry, len(images)], 0
    run()
    began = perf_counter()
    while perf_counter() - began < 0.05:
        run()
        calls += 1
    return (perf_counter() - began) / calls
