"""Times this trainer beside JAX, PyTorch and scikit-learn: the same data, network, batch and optimizer, in float32."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dfa.basics.arrays import Array
from dfa.bench import jobs
from dfa.bench.commands import time_commands
from dfa.bench.contestants import process
from dfa.bench.contestants.base import Task
from dfa.bench.race import OURS, CpuRaces, entries
from dfa.bench.workloads import (
    CONVOLUTIONAL,
    DENSE,
    RULES,
    STANDARD,
    UNSEEN_SEED,
    Workload,
    drawn,
    real_data,
    samples_for,
)

PARTS = ("standard", "dense", "runs", "convolution", "sweeps", "commands", "pipeline")
RUN_EPOCHS, _RUN_FLOP = 3, 1e11
"""A whole run has so many epochs, on as much of the data as takes this much arithmetic."""


def run(path: Path, saved: dict[str, Any], parts: Sequence[str], request: Mapping[str, Any]) -> dict[str, Any]:
    versions = jobs.peer_versions("jax", "torch", "scikit-learn")
    race, unseen = CpuRaces(), [*DENSE, *drawn(seed=UNSEEN_SEED)]

    def steps(workload: Workload, rules: Sequence[str]) -> dict[str, Any]:
        print("timing", workload, flush=True)
        return race.steps(workload, *samples_for(workload, request), rules, predicts=workload in STANDARD)

    measure: dict[str, Callable[[], Any]] = {
        "standard": lambda: [steps(workload, RULES) for workload in STANDARD],
        "dense": lambda: [steps(workload, ["dfa"]) for workload in unseen],
        "runs": lambda: [_whole_run(race, workload, request) for workload in unseen],
        "convolution": lambda: [steps(CONVOLUTIONAL, RULES)],
        "sweeps": lambda: _sweeps(race, *real_data(request["mnist"])),
        "commands": lambda: time_commands(request["mnist"]),
        "pipeline": lambda: _pipeline(request["mnist"]),
    }
    result = {name: value for name, value in saved.items() if name in PARTS} | {"versions": versions}
    for part in parts:
        result[part] = measure[part]()
        race.processes.close()
        jobs.save_result(path, "peers", result)
    return result


def _whole_run(race: CpuRaces, workload: Workload, sources: Mapping[str, str]) -> dict[str, Any]:
    """The median of three rounds. `torch.compile` takes longer to compile than any of these runs, and is left out."""
    images, labels = samples_for(workload, sources)
    steps = min(len(labels) // workload.batch, max(10, int(_RUN_FLOP / RUN_EPOCHS / workload.flop("dfa"))))
    rows = steps * workload.batch
    task = Task(workload, "dfa", images[:rows], labels[:rows], RUN_EPOCHS, workload.rate)
    every = entries("dfa")
    field = [each for each in every if each.name in (OURS, "JAX", "PyTorch eager") and each.cores == every[0].cores]
    times = np.median(
        [[race.processes.call(entry, process.time_run, task) for entry in field] for _ in range(3)], axis=0
    )
    seconds = {entry.name: min(times[[each.name == entry.name for each in field]]) for entry in field}
    return {"workload": str(workload), "samples": rows, "seconds": seconds}


def _sweeps(race: CpuRaces, images: Array, labels: Array) -> dict[str, list[dict[str, Any]]]:
    """DFA with Adam at batch 64, in the libraries that need no long compilation."""
    field = [entry for entry in entries("dfa") if entry.name in (OURS, "JAX", "PyTorch eager")]

    def point(size: int, hidden: Sequence[int], steps: int, whole: bool = False) -> dict[str, Any]:
        workload, rows = Workload((784, *hidden, 10), 64, "adam", "mnist"), np.arange(64 * steps) % len(labels)
        task, seconds = Task(workload, "dfa", images[rows], labels[rows], 4, 1e-4), dict[str, float]()
        for entry in [entry for entry in field if not whole or entry.variant not in ("in-out", "eager 1")]:
            race.processes.call(entry, process.enter, task)
            best = min([race.processes.call(entry, process.time_epoch, "dfa", epoch) for epoch in range(3)][1:])
            race.processes.call(entry, process.leave, "dfa")
            seconds[entry.name] = min(seconds.get(entry.name, np.inf), best / (1 if whole else steps))
        return {"size": size, "seconds": seconds}

    return {
        "samples": [point(64 * steps, [128, 64], steps, whole=True) for steps in (25, 250, 2500)],
        "width of two hidden layers": [
            point(width, [width] * 2, max(8, 12_800 // width)) for width in (32, 128, 512, 2048)
        ],
        "hidden layers of 240": [point(depth, [240] * depth, max(8, 200 // depth)) for depth in (1, 4, 16, 64)],
    }


def _pipeline(mnist: str) -> dict[str, Any]:
    """Two ranks of one thread, on 784-8×512-10 at batch 128. The libraries take turns, twice."""
    hidden, ours = [512] * 8, dict[str, float]()
    common = {
        "data": mnist,
        "layers": hidden,
        "batch_size": 128,
        "lr": 3e-4,
        "epochs": 3,
        "validation": 0.7,
        "threads": 1,
    }
    schedules: dict[str, dict[str, Any]] = {
        "dfa, 2 micro-batches": {"micro_batches": 2},
        "dfa, delay 1": {"delay": 1},
        "backprop, 2 micro-batches": {"rule": "backprop", "micro_batches": 2},
    }
    request = json.dumps({"sizes": [784, *hidden, 10], "batch": 128})
    rounds = []
    for _ in range(2):
        rounds.append(json.loads(jobs.python_module("dfa.bench.torch_pipeline", [request], 2).splitlines()[-1]))
        for name, flags in schedules.items():
            _, metrics = jobs.train(common | flags, 2)
            ours[name] = min(
                ours.get(name, np.inf), *(epoch["train_seconds"] / metrics[0]["steps"] for epoch in metrics)
            )
    return {"ours": ours, "torch": {name: min(times[name] for times in rounds) for name in rounds[0]}}
