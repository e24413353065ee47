"""Times the contestants on one workload, taking turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from dfa import machine
from dfa.bench.contestants import process
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.workloads import Workload
from dfa.devices.base import Array
from dfa.devices.opencl.limits import CoreLimits

OURS, ONE_CORE, NUMPY = "dfa", "dfa (1 core)", "dfa (NumPy)"
ROUNDS, PREDICTION_ROUNDS = 16, 8
SETTLE = 0.03  # seconds for the last contestant's threads to stop spinning
TURN = 0.08  # seconds that a turn should last


def entries(rule: str, device: str) -> list[Entry]:
    cores = len(machine.usable_cores())
    counts = sorted({1, cores})
    if device == "opencl:gpu":
        return [
            Entry(OURS, "dfa", device, cores),
            *(Entry(f"PyTorch CUDA {mode}", "cuda", mode, cores) for mode in ("eager", "graph")),
        ]
    return [
        Entry(OURS, "dfa", device, cores),
        *(Entry("JAX", "jax", layout, count) for layout in ("in-out", "out-in") for count in counts),
        *(
            Entry(f"PyTorch {mode}", "torch", f"{mode} {count}", cores)
            for mode in ("eager", "compile")
            for count in counts
        ),
        *(Entry("scikit-learn", "sklearn", str(count), cores) for count in counts if rule == "backprop"),
        *(Entry(NUMPY, "dfa", f"numpy {count}", cores) for count in counts),
        Entry(ONE_CORE, "dfa", f"{device} 1", 1),
    ]


def peers_of(times: dict[str, float]) -> dict[str, float]:
    return {name: seconds for name, seconds in times.items() if name not in (OURS, ONE_CORE)}


class Race:
    def __init__(self, device: str) -> None:
        self.device, self.processes, self._limits = device, Processes(), CoreLimits()

    def steps(
        self, workload: Workload, images: Array, labels: Array, rules: Iterable[str], predicts: bool = False
    ) -> dict[str, Any]:
        """Seconds a step for each library, at its best setting and in its best round."""
        row: dict[str, Any] = {"workload": str(workload), "step": {}, "median_step": {}, "settings": {}, "flop": {}}
        cores, limits = len(machine.usable_cores()), []
        for rule in rules:
            task = Task(workload, rule, images, labels, ROUNDS + 2, workload.rate)
            field = [
                entry
                for entry in entries(rule, self.device)
                if entry.library in workload.libraries and not (workload.convolutions and entry.name == NUMPY)
            ]
            counts = {entry: self.enter(entry, task) for entry in field}
            times: dict[Entry, list[float]] = {entry: [] for entry in field}
            for turn in range(ROUNDS):
                limits.append(self._limits.flop_a_second())
                for entry in _contenders(times) if turn >= 2 else field:
                    time.sleep(SETTLE)
                    times[entry].append(self.processes.call(entry, process.time_epoch, rule, 1 + turn) / counts[entry])
            row["step"][rule], row["median_step"][rule] = _by_name(times, min), _by_name(times, median)
            row["settings"][rule] = {
                f"{e.name}: {e.variant}, {e.cores} cores": min(seconds) for e, seconds in times.items()
            }
            row["flop"][rule] = workload.flop(rule)
            if predicts and rule == "dfa":
                row["prediction"] = {str(rows): self._prediction(field, images[:rows]) for rows in (1, 10_000)}
            for entry in field:
                self.processes.call(entry, process.leave, rule)
        traffic = self._limits.bytes_a_second(workload.moved_bytes() // 2 // cores) * cores
        return row | {
            "core_flop_limit": max(limits),
            "cores": cores,
            "bytes": workload.moved_bytes(),
            "bandwidth_limit": traffic,
        }

    def enter(self, entry: Entry, task: Task) -> int:
        """Gives a contestant as many steps as fill a turn, and warms it up. Returns that number."""
        workload = task.workload
        guess = workload.flop(task.rule) / 2e11 + workload.moved_bytes() / 5e10 + (5e-6 if entry.name == OURS else 4e-5)
        guess *= 4 if entry.library == "sklearn" or entry.name == NUMPY else 1
        steps = min(task.steps, max(4, int(TURN / guess)))
        rows = steps * workload.batch
        self.processes.call(entry, process.enter, replace(task, images=task.images[:rows], labels=task.labels[:rows]))
        self.processes.call(entry, process.time_epoch, task.rule, 0)
        return steps

    def _prediction(self, field: list[Entry], images: Array) -> dict[str, float]:
        times: dict[Entry, list[float]] = {
            entry: [] for entry in field if entry.name not in (NUMPY, ONE_CORE, "PyTorch compile")
        }
        for turn in range(PREDICTION_ROUNDS):
            for entry in _contenders(times) if turn >= 2 else list(times):
                time.sleep(SETTLE)
                times[entry].append(self.processes.call(entry, process.time_prediction, "dfa", images))
        return _by_name(times, min)


def _contenders(times: dict[Entry, list[float]]) -> list[Entry]:
    """Drops the settings that are far behind their own library's best, and libraries four times slower than
    another peer.
    """
    best = _by_name(times, min)
    fastest = min(peers_of(best).values())
    return [
        entry
        for entry, seconds in times.items()
        if min(seconds) < 1.5 * best[entry.name] and best[entry.name] < 4 * fastest
    ]


def _by_name(times: dict[Entry, list[float]], summary: Callable[[list[float]], float]) -> dict[str, float]:
    names = dict.fromkeys(entry.name for entry in times)
    return {name: min(summary(seconds) for entry, seconds in times.items() if entry.name == name) for name in names}
