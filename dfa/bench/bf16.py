"""Compares --precision bf16 with float32: the time of a step on large layers, and test accuracy."""

from collections.abc import Mapping
from statistics import geometric_mean, median
from typing import Any

from dfa.basics import machine
from dfa.bench import accuracy, jobs
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.markdown import microseconds, table
from dfa.bench.race import Race
from dfa.bench.workloads import DENSE, RULES, STANDARD, samples_for

PRECISIONS = ("float32", "bf16")
PRESETS = ("mnist-2x800", "mnist-7x240", "cifar10-1500-1000")
_ROUNDS = 7
LARGE = 500_000
"""Parameters of the workloads that are timed."""


def measure(sources: Mapping[str, str]) -> dict[str, Any]:
    jobs.peer_versions("jax", "torch")
    processes, steps = Processes(), {}
    for workload in [each for each in (*STANDARD, *DENSE) if each.network.parameters >= LARGE]:
        print("timing", workload, flush=True)
        data = samples_for(workload, sources)
        tasks = [Task(workload, rule, *data, _ROUNDS + 2, workload.rate) for rule in RULES]
        steps[str(workload)] = {task.rule: _step_times(processes, task) for task in tasks}
    processes.close()
    variants = {name: {"precision": name} for name in PRECISIONS}
    return {
        "instructions": machine.has_feature("avx512_bf16"),
        "steps": steps,
        "accuracy": {preset: accuracy.train_variants(preset, sources, variants) for preset in PRESETS},
    }


def _step_times(processes: Processes, task: Task) -> dict[str, float]:
    """The median of some rounds, in which all take turns."""
    cores = len(machine.usable_cores())
    field = [Entry(name, "dfa", f"opencl:cpu {name}", cores) for name in PRECISIONS]
    field += [Entry("JAX", "jax", f"{layout} bf16", cores) for layout in ("in-out", "out-in")]
    field += [Entry("PyTorch", "torch bf16", f"{mode} {cores}", cores) for mode in ("eager", "compile")]
    race = Race.on_cpu(processes, task, field)
    for _ in range(_ROUNDS):
        race.run_round()
    race.leave()
    return race.best(median)


def as_table(result: Mapping[str, Any]) -> str:
    timed = [(workload, rule, times) for workload, rules in result["steps"].items() for rule, times in rules.items()]
    gains = [
        (times["float32"] / times["bf16"], min(times["JAX"], times["PyTorch"]) / times["bf16"]) for *_, times in timed
    ]
    steps = [
        [workload, rule, *map(microseconds, times.values()), *(f"**{gain:.2f}x**" for gain in own)]
        for (workload, rule, times), own in zip(timed, gains, strict=True)
    ]
    steps.append(
        ["Geometric mean", *[""] * 5, *(f"{geometric_mean(column):.2f}x" for column in zip(*gains, strict=True))]
    )
    scores = [
        [f"`{preset}`", *(accuracy.cell(row["runs"][name]) for name in PRECISIONS)]
        for preset, row in result["accuracy"].items()
    ]
    return "\n\n".join(
        [
            "# bf16 against float32, and against the peers' bf16",
            f"{jobs.hardware()}, {'with' if result['instructions'] else 'without'} bf16 instructions. "
            "The peers run in bf16, with float32 weights and optimizer state as we do, each at its best setting.",
            "## µs a step",
            f"The standard and dense workloads that have {LARGE:,} parameters or more. Each time is a median.",
            table(["Network, batch, optimizer", "Rule", *PRECISIONS, "JAX", "PyTorch", "Gain", "Lead"], steps, 2),
            "## DFA's test accuracy",
            "Percent, with the range of three seeds and the seconds of training. Both use the same recipe.",
            table(["Preset", *PRECISIONS], scores, 3),
        ]
    )
