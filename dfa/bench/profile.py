"""Halves and doubles each of the CPU's tuning constants, and times the workloads' steps against the profile's."""

from collections.abc import Mapping
from dataclasses import fields, replace
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any
from unittest.mock import patch

from dfa.bench import jobs
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.ours import Ours
from dfa.bench.markdown import table
from dfa.bench.workloads import CONVOLUTIONAL, STANDARD, Workload, drawn, samples_for
from dfa.devices import profile
from dfa.devices.profile import Profile

_ROUNDS, _TURN_FLOP = 7, 1e9
_FACTORS = {"halved": 0.5, "doubled": 2}


def measure(sources: Mapping[str, str]) -> dict[str, Any]:
    base = profile.this_machine()
    values = {field.name: getattr(base, field.name) for field in fields(base) if field.type is int}
    ratios: dict[str, dict[str, list[float]]] = {name: {change: [] for change in _FACTORS} for name in values}
    for workload in *STANDARD, CONVOLUTIONAL, *drawn()[2::3]:
        print("timing", workload, flush=True)
        task = _task(workload, sources)
        usual = _contestant(task, base)
        for name, value in values.items():
            for change, factor in _FACTORS.items():
                changed = _contestant(task, replace(base, **{name: round(value * factor)}))
                ratios[name][change].append(median(_seconds(changed) / _seconds(usual) for _ in range(_ROUNDS)))
    return {"values": values, "ratios": ratios}


def _task(workload: Workload, sources: Mapping[str, str]) -> Task:
    images, labels = samples_for(workload, sources)
    rows = workload.batch * min(len(labels) // workload.batch, max(3, int(_TURN_FLOP / workload.flop("dfa"))))
    return Task(workload, "dfa", images[:rows], labels[:rows], 100, workload.rate)


def _contestant(task: Task, constants: Profile) -> Ours:
    with patch.object(profile, "this_machine", lambda: constants):
        return Ours(task, "opencl:cpu")


def _seconds(contestant: Ours) -> float:
    run = contestant.epoch(0)
    began = perf_counter()
    run()
    return perf_counter() - began


def as_table(result: Mapping[str, Any]) -> str:
    rows = []
    for name, changes in result["ratios"].items():
        cells = (f"{geometric_mean(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in changes.values())
        rows.append([f"`{name}`", f"{result['values'][name]:,}", *cells])
    return "\n\n".join(
        [
            "# The CPU's tuning constants",
            f"{jobs.hardware()}. A DFA step's time with one constant changed, against the profile's: the geometric "
            "mean of the standard, convolutional and four drawn workloads, with their range. Each is the median of "
            f"{_ROUNDS} interleaved rounds. A constant that these workloads do not reach shows the noise. "
            "Written by `python -m dfa.bench profile`.",
            table(["Constant", "Value", *_FACTORS], rows),
        ]
    )
