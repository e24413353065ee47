"""Measures the real speed-up on each rank count, beside the paper's ideal bound and the forecast."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from dfa.basics import machine
from dfa.bench import jobs
from dfa.bench.markdown import microseconds, table
from dfa.config.settings import Settings
from dfa.planning.forecast import Forecaster, Hosts, Plan

NOISY = 0.15
"""The spread of a configuration's repeats above which its figures are not to be trusted."""


class Trial(NamedTuple):
    plan: Plan
    threads: int | None = 1
    """None lets the run choose."""
    is_weak: bool = False
    """Whether the batch grows with the ranks."""


def schedule_name(trial: Trial) -> str:
    plan, parts = trial.plan, []
    if plan.replicas > 1:
        parts.append("a replica a rank")
    if plan.micro_batches > 1:
        parts.append(f"{plan.micro_batches} micro-batches")
    if plan.delay:
        parts.append(f"delay {plan.delay}")
    return (", ".join(parts) or "synchronous") + (", batch × ranks" if trial.is_weak else "")


def measure(
    given: Mapping[str, Any], plans: Sequence[Plan], repeats: int, launcher: str | None, weak: bool
) -> dict[str, Any]:
    """Every configuration runs once in each round. A run's best epoch counts, and then the rounds' median."""
    threads, forecasters = Settings(**given).threads or 1, {1: Forecaster(Settings(**given))}
    rules, batch = dict.fromkeys(plan.rule for plan in plans), forecasters[1].batch
    trials = [Trial(Plan(1, rule), count) for rule in rules for count in (1, None)]
    for is_weak in [False, True] if weak else [False]:
        trials += [Trial(plan, threads, is_weak) for plan in plans if plan.ranks > 1]
    runs: dict[Trial, list[dict[str, Any]]] = {trial: [] for trial in trials}
    for _ in range(repeats):
        for trial, own in runs.items():
            growth = trial.plan.ranks if trial.is_weak else 1
            flags = {**given, "batch_size": batch * growth}
            own.append(_run(flags, trial, launcher))
            if growth not in forecasters:
                forecasters[growth] = Forecaster(Settings(**flags))
            if own[-1]["hosts"] == 1:
                forecasters[growth].forget_timings()
                hosts = Hosts(trial.plan.ranks, min(own[-1]["cores"], trial.plan.ranks * own[-1]["threads"]))
                own[-1]["simulated_step"] = forecasters[growth].forecast(trial.plan, hosts).step
    rows = {trial: _row(trial, own) for trial, own in runs.items()}
    for row in rows.values():
        one_thread, default = (rows[Trial(Plan(1, row["rule"]), count)]["step"] for count in (1, None))
        step = row["step"] * batch / row["batch"]
        row |= {"speedup": one_thread / step, "speedup_over_best": min(one_thread, default) / step}
    return {
        "network": str(forecasters[1].network),
        "batch": batch,
        "cores": len(machine.usable_cores()),
        "flags": jobs.as_flags({name: value for name, value in given.items() if name != "data"}),
        "repeats": repeats,
        "rows": list(rows.values()),
    }


def _run(flags: Mapping[str, Any], trial: Trial, launcher: str | None) -> dict[str, Any]:
    summary, metrics = jobs.train(
        {**flags, **trial.plan.settings(), "threads": trial.threads}, trial.plan.ranks, launcher
    )
    steps = np.diff([0, *(epoch["steps"] for epoch in metrics)]).tolist()
    return {name: summary[name] for name in ("threads", "cores", "hosts")} | {
        "step": min(epoch["train_seconds"] / taken for epoch, taken in zip(metrics, steps, strict=True)),
        "batch": summary["batch_size"],
        "crowded": trial.plan.ranks * summary["threads"] > summary["cores"] * summary["hosts"],
        "paper_model": summary["paper_model"]["speedup"],
        "rank_bytes": median(rank["peak_bytes"] for rank in summary["rank_seconds"]),
        "parameter_bytes": max(rank["parameter_bytes"] for rank in summary["rank_seconds"]),
    }


def _row(trial: Trial, runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    medians = {name: median(run[name] for run in runs) for name in ("step", "simulated_step") if name in runs[0]}
    steps = [run["step"] for run in runs]
    spread = (max(steps) - min(steps)) / medians["step"]
    return trial.plan._asdict() | {"schedule": schedule_name(trial), **runs[0], **medians, "spread": spread}


def as_table(result: Mapping[str, Any]) -> str:
    def cells(row: Mapping[str, Any]) -> list[str]:
        simulated, workers = row.get("simulated_step"), row["ranks"] * row["threads"]
        return [
            row["rule"],
            row["schedule"],
            f"{row['ranks']} × {row['threads']}" + (" (sharing cores)" if row["crowded"] else ""),
            microseconds(row["step"]) + (f" ±{row['spread'] / 2:.0%}" if result["repeats"] > 1 else ""),
            f"{row['speedup']:.2f}x",
            f"{row['speedup_over_best']:.2f}x",
            f"{row['speedup'] / workers:.0%}",
            f"{row['parameter_bytes'] / 2**20:,.1f} / {row['rank_bytes'] / 2**20:,.0f}",
            f"{row['paper_model']:.2f}x" if row["schedule"] == "synchronous" and row["ranks"] > 1 else "",
            f"{microseconds(simulated)} ({simulated / row['step'] - 1:+.0%})" if simulated else "",
        ]

    header = [
        "Rule",
        "Schedule",
        "Ranks × threads",
        "µs a step",
        "Against one thread",
        "Against the best single process",
    ]
    header += ["Efficiency", "MiB a rank", "The paper's ideal bound", "Forecast µs, simulated"]
    title = f"{result['network']}, batch {result['batch']}, on {jobs.hardware()}. Flags: `{' '.join(result['flags'])}`"
    about = (
        "Speed-ups compare samples a second, and efficiency divides them by all threads. Memory is the largest rank's "
        "weights and optimizer state, and then a median rank's peak. "
    )
    if result["repeats"] == 1:
        about += "Each configuration ran once, so the machine's noise is unknown."
    else:
        about += f"A time is the median of {result['repeats']} runs, with half of their range."
    if noisy := sum(row["spread"] > NOISY for row in result["rows"]):
        about += (
            f" **The machine was too noisy to trust {noisy} of these rows:** their runs differ by over {NOISY:.0%}."
        )
    return "\n\n".join([title, table(header, map(cells, result["rows"]), 3), about])
