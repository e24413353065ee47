"""Compares --precision bf16 with float32: the time of a step on large layers, and test accuracy."""

from collections.abc import Mapping
from typing import Any

from dfa.basics import machine
from dfa.bench import accuracy, jobs
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.markdown import microseconds, table
from dfa.bench.race import OURS, ROUNDS, Race
from dfa.bench.workloads import RULES, STANDARD, drawn, samples_for

PRECISIONS = ("float32", "bf16")
PRESETS = ("mnist-2x800", "mnist-7x240", "cifar10-1500-1000")
LARGE = 500_000
"""Parameters of the workloads that are timed."""


def measure(sources: Mapping[str, str]) -> dict[str, Any]:
    processes, steps = Processes(), {}
    for workload in [each for each in (*STANDARD, *drawn()) if each.network.parameters >= LARGE]:
        print("timing", workload, flush=True)
        data = samples_for(workload, sources)
        tasks = [Task(workload, rule, *data, ROUNDS + 2, workload.rate) for rule in RULES]
        steps[str(workload)] = {task.rule: _step_times(processes, task) for task in tasks}
    processes.close()
    variants = {name: {"precision": name} for name in PRECISIONS}
    return {
        "instructions": machine.has_feature("avx512_bf16"),
        "steps": steps,
        "accuracy": {preset: accuracy.train_variants(preset, sources, variants) for preset in PRESETS},
    }


def _step_times(processes: Processes, task: Task) -> list[float]:
    """The best of some rounds, in which the precisions take turns."""
    field = [Entry(OURS, "dfa", f"opencl:cpu {name}", len(machine.usable_cores())) for name in PRECISIONS]
    race = Race.on_cpu(processes, task, field)
    for _ in range(ROUNDS):
        race.run_round()
    race.leave()
    return [min(times) for times in race.times.values()]


def as_table(result: Mapping[str, Any]) -> str:
    steps = [
        [workload, rule, microseconds(exact), microseconds(rounded), f"**{exact / rounded:.2f}x**"]
        for workload, rules in result["steps"].items()
        for rule, (exact, rounded) in rules.items()
    ]
    scores = [
        [f"`{preset}`", *(accuracy.cell(row["runs"][name]) for name in PRECISIONS)]
        for preset, row in result["accuracy"].items()
    ]
    return "\n\n".join(
        [
            "# bf16 against float32",
            f"{jobs.hardware()}, {'with' if result['instructions'] else 'without'} bf16 instructions. "
            "Both precisions are this trainer's; no other library is timed in bf16.",
            "## µs a step",
            f"The benchmark's workloads and drawn shapes that have {LARGE:,} parameters or more.",
            table(["Network, batch, optimizer", "Rule", *PRECISIONS, "Gain"], steps, 2),
            "## DFA's test accuracy",
            "Percent, with the range of three seeds and the seconds of training. Both use the same recipe.",
            table(["Preset", *PRECISIONS], scores, 3),
        ]
    )
