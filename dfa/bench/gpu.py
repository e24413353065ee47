"""Checks a GPU's results against NumPy's in float64, then times DFA on it beside JAX and PyTorch."""

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from dfa.basics import machine
from dfa.bench import gpu_check, jobs
from dfa.bench.block_race import TIMED, BlockRace
from dfa.bench.contestants import process
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.race import OURS, Race
from dfa.bench.workloads import CONVOLUTIONAL, STANDARD, Workload, drawn, samples_for
from dfa.devices.opencl import runtime
from dfa.errors import DfaError

PARTS = ("check", "standard", "convolution", "drawn", "wide", "blocks")
WIDE = Workload((4096, 4096, 4096, 4096, 10), 4096, "sgd")
ROUNDS = 8
MOST_STEPS = 500
"""In an epoch. PyTorch captures them all."""
_WIDE_STEPS, _BLOCK_STEPS = 24, 100

_PEERS = [
    ("PyTorch eager", "cuda", "eager"),
    ("PyTorch compile", "cuda", "default"),
    ("JAX", "jax", "in-out unrolled"),
    ("JAX", "jax", "in-out unrolled graph"),
    ("JAX", "jax", "out-in unrolled"),
]
_BF16 = [("dfa, bf16", "dfa", "opencl:gpu bf16"), ("PyTorch compile, bf16", "cuda bf16", "default")]
_BLOCK_PEERS = [
    ("PyTorch eager", "torch", "cuda eager"),
    ("PyTorch compile", "torch", "cuda compile"),
    ("JAX", "jax", ""),
    ("JAX", "jax", "graph"),
]
_OURS = OURS, "dfa", "opencl:gpu"


class Card(NamedTuple):
    name: str
    driver: str


class _Heat(NamedTuple):
    """One workload's race, in processes of its own."""

    workload: Workload
    processes: Processes
    entering: Future[Race]


def card() -> Card:
    gpus = runtime.gpus_for(0, runtime.find_devices())
    if not gpus:
        raise DfaError("no OpenCL GPU device was found. `python -m dfa.doctor` names the fix")
    return Card(gpus[0].name.strip(), gpus[0].driver_version)


def run(path: Path, saved: dict[str, Any], parts: Sequence[str], sources: Mapping[str, str]) -> dict[str, Any]:
    """Compiling takes far longer than timing, so all of it is done first, side by side. Nothing else runs after."""
    result = saved | {"card": card()._asdict(), "versions": jobs.peer_versions("jax", "torch")}
    fields = {
        "standard": [(workload, [_OURS, *_PEERS]) for workload in STANDARD],
        "convolution": [(CONVOLUTIONAL, [_OURS, *_PEERS])],
        "drawn": [(workload, [_OURS, *_PEERS]) for workload in drawn()[:4]],
        "wide": [(WIDE, [_OURS, _PEERS[0], *_BF16])],
    }
    if "check" in parts:
        result["check"] = gpu_check.check()
        jobs.save_result(path, "gpu", result)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    with ThreadPoolExecutor(len(machine.usable_cores())) as pool:
        cases = TIMED[:4] if "blocks" in parts else ()
        block_races = [pool.submit(BlockRace, case, _BLOCK_STEPS, "opencl:gpu", _BLOCK_PEERS) for case in cases]
        heats = {part: [_enter(pool, *each, sources) for each in fields[part]] for part in parts if part in fields}
    for part, own in heats.items():
        result[part] = [_timed(heat) for heat in own]
        jobs.save_result(path, "gpu", result)
    if block_races:
        result["blocks"] = [race.result().timed() for race in block_races]
        jobs.save_result(path, "gpu", result)
    with ThreadPoolExecutor() as pool:
        pool.map(BlockRace.close, [race.result() for race in block_races])
        pool.map(Processes.close, [heat.processes for own in heats.values() for heat in own])
    return result


def _enter(
    pool: ThreadPoolExecutor, workload: Workload, field: Sequence[tuple[str, str, str]], sources: Mapping[str, str]
) -> _Heat:
    images, labels = samples_for(workload, sources)
    if workload == WIDE:
        repeated = np.arange(_WIDE_STEPS * workload.batch) % len(labels)
        images, labels = images[repeated], labels[repeated]
    task = Task(workload, "dfa", images, labels, ROUNDS + 2, workload.rate)
    steps = {Entry(*entry, len(machine.usable_cores())): min(task.steps, MOST_STEPS) for entry in field}
    processes = Processes(gpu=True)
    return _Heat(workload, processes, pool.submit(Race, processes, task, steps))


def _timed(heat: _Heat) -> dict[str, Any]:
    race = heat.entering.result()
    for _ in range(ROUNDS):
        race.run_round()
    print(
        heat.workload, json.dumps({name: round(seconds * 1e6, 1) for name, seconds in race.best().items()}), flush=True
    )
    ours = [entry for entry in race.times if entry.library == "dfa"]
    row = {
        "workload": str(heat.workload),
        "flop": heat.workload.flop("dfa"),
        "step": race.best(),
        "median_step": race.best(median),
        "settings": race.settings(),
        "stages": heat.processes.call(ours[-1], process.ask, "dfa", "stage_times"),
    }
    if heat.workload == WIDE:
        torch = next(entry for entry in race.times if entry.library == "cuda")
        row["matmul_rates"] = heat.processes.call(torch, process.ask, "dfa", "matmul_rates")
    return row
