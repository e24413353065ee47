"""Times a DFA step in one process on 1, 2, 4… cores, beside JAX and PyTorch on 1, 4, 16… of them."""

import json
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from dfa.basics import machine
from dfa.bench import jobs
from dfa.bench.contestants import process
from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.markdown import microseconds, table
from dfa.bench.race import OURS, Race, lead, peers_of
from dfa.bench.workloads import CONVOLUTIONAL, STANDARD, samples_for

ROUNDS = 3


def measure(sources: Mapping[str, str]) -> dict[str, Any]:
    versions, most = jobs.peer_versions("jax", "torch"), len(machine.usable_cores())
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    field = [Entry(OURS, "dfa", "opencl:cpu", cores) for cores in counts]
    for cores in sorted({*counts[::2], most}):
        field += [Entry("JAX", "jax", "in-out", cores), Entry("PyTorch eager", "torch", f"eager {cores}", cores)]
    processes, rows = Processes(), []
    for workload in (*STANDARD, CONVOLUTIONAL):
        task = Task(workload, "dfa", *samples_for(workload, sources), ROUNDS + 2, workload.rate)
        race = Race.on_cpu(processes, task, field)
        for _ in range(ROUNDS):
            race.run_round()
        race.leave()
        steps = [{e.name: min(times) for e, times in race.times.items() if e.cores == cores} for cores in counts]
        rows.append({"workload": str(workload), "steps": steps})
        print(json.dumps(rows[-1]), flush=True)
    limits = [processes.call(entry, process.flop_a_second) for entry in field if entry.name == OURS]
    processes.close()
    return {"versions": versions, "cores": counts, "flop_limits": limits, "rows": rows}


def as_table(result: Mapping[str, Any]) -> str:
    header = ["Network, batch, optimizer", *(f"{cores} core{'s' if cores > 1 else ''}" for cores in result["cores"])]
    limits, rows = result["flop_limits"], result["rows"]
    ours = [
        [row["workload"], *(_with_gain(times[OURS], row["steps"][0][OURS]) for times in row["steps"])] for row in rows
    ]
    ours.append(["FMA limit, GFLOP/s", *(f"{limit / 1e9:,.0f} ({limit / limits[0]:.1f}x)" for limit in limits)])
    raced = [index for index, times in enumerate(rows[0]["steps"]) if peers_of(times)]
    best = [_best_so_far([row["steps"][index] for index in raced]) for row in rows]
    peers = [
        [row["workload"], *(f"{microseconds(min(peers_of(times).values()))} (**{lead(times):.2f}x**)" for times in own)]
        for row, own in zip(rows, best, strict=True)
    ]
    means = (f"**{geometric_mean(map(lead, column)):.2f}x**" for column in zip(*best, strict=True))
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    return "\n\n".join(
        [
            "# One process by cores",
            f"{jobs.hardware()}. {versions}.\nWritten by `python -m dfa.bench threads`; the method is in "
            "docs/performance.md.",
            "## Our µs a DFA step, and the gain over one core",
            table(header, ours),
            "## The fastest peer's µs on up to so many cores, and our lead",
            table([header[0], *(header[1 + index] for index in raced)], [*peers, ["Geometric mean", *means]]),
        ]
    )


def _with_gain(seconds: float, alone: float) -> str:
    return f"{microseconds(seconds)} ({alone / seconds:.1f}x)"


def _best_so_far(steps: list[dict[str, float]]) -> list[dict[str, float]]:
    """A peer may leave cores unused where that is faster. We have chosen our own number of threads."""
    return [
        {name: min(fewer[name] for fewer in steps[: index + 1]) for name in times} | {OURS: times[OURS]}
        for index, times in enumerate(steps)
    ]
