"""Times the contestants on one workload, taking turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from typing import Any

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.bench.contestants import process
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.workloads import Workload
from dfa.devices.opencl.limits import CoreLimits

OURS, ONE_CORE, NUMPY = "dfa", "dfa (1 core)", "dfa (NumPy)"
ROUNDS, PREDICTION_ROUNDS = 16, 8
SETTLE = 0.03  # seconds for the last contestant's threads to stop spinning
TURN = 0.08  # seconds that a turn should last


def entries(rule: str) -> list[Entry]:
    """On a CPU."""
    device, cores = "opencl:cpu", len(machine.usable_cores())
    counts = sorted({1, cores})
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
    """Contestants that take turns at one task."""

    def __init__(self, processes: Processes, task: Task, steps: Mapping[Entry, int]) -> None:
        """Each contestant gets an epoch of so many steps, and is warmed up on it."""
        self._processes, self._rule, self._steps = processes, task.rule, steps
        self.times: dict[Entry, list[float]] = {entry: [] for entry in steps}
        """Seconds a step, in each round."""

        def enter(entry: Entry) -> None:
            rows = steps[entry] * task.workload.batch
            processes.call(entry, process.enter, replace(task, images=task.images[:rows], labels=task.labels[:rows]))
            processes.call(entry, process.time_epoch, task.rule, 0)

        # Peers compile side by side. We go alone, since our threads would back off from a busy machine.
        with ThreadPoolExecutor(len(machine.usable_cores())) as pool:
            list(pool.map(enter, [entry for entry in steps if entry.library != "dfa"]))
        for entry in steps:
            if entry.library == "dfa":
                enter(entry)

    @staticmethod
    def on_cpu(processes: Processes, task: Task, field: Iterable[Entry]) -> Race:
        """With as many steps as fill a turn."""
        workload, steps = task.workload, {}
        work = workload.flop(task.rule) / 2e11 + workload.moved_bytes() / 5e10
        for entry in field:
            guess = work + (5e-6 if entry.name == OURS else 4e-5)
            guess *= 4 if entry.library == "sklearn" or entry.name == NUMPY else 1
            steps[entry] = min(task.steps, max(4, int(TURN / guess)))
        return Race(processes, task, steps)

    def run_round(self, field: Iterable[Entry] | None = None) -> None:
        for entry in self.times if field is None else field:
            time.sleep(SETTLE)
            seconds = self._processes.call(entry, process.time_epoch, self._rule, 1 + len(self.times[entry]))
            self.times[entry].append(seconds / self._steps[entry])

    def leave(self) -> None:
        for entry in self.times:
            self._processes.call(entry, process.leave, self._rule)

    def best(self, summary: Callable[[list[float]], float] = min) -> dict[str, float]:
        """Each library's time at its best setting."""
        return _by_name(self.times, summary)

    def settings(self) -> dict[str, float]:
        return {f"{e.name}: {e.variant}, {e.cores} cores": min(seconds) for e, seconds in self.times.items()}


def lead(times: dict[str, float]) -> float:
    """Ours over the fastest peer."""
    return min(peers_of(times).values()) / times[OURS]


class CpuRaces:
    """Times all libraries on this machine's cores, beside what those can do at best."""

    def __init__(self) -> None:
        self.processes, self._limits = Processes(), CoreLimits()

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
                for entry in entries(rule)
                if not (workload.convolutions and (entry.name == NUMPY or entry.library == "sklearn"))
            ]
            race = Race.on_cpu(self.processes, task, field)
            for turn in range(ROUNDS):
                limits.append(self._limits.flop_a_second())
                race.run_round(_contenders(race.times) if turn >= 2 else field)
            row["step"][rule], row["median_step"][rule] = race.best(), race.best(median)
            row["settings"][rule], row["flop"][rule] = race.settings(), workload.flop(rule)
            if predicts and rule == "dfa":
                row["prediction"] = {str(rows): self._prediction(field, images[:rows]) for rows in (1, 10_000)}
            race.leave()
        traffic = self._limits.bytes_a_second(workload.moved_bytes() // 2 // cores) * cores
        return row | {
            "core_flop_limit": max(limits),
            "cores": cores,
            "bytes": workload.moved_bytes(),
            "bandwidth_limit": traffic,
        }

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
