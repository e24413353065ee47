"""Measures the real speed-up on each rank count, beside the paper's model and the simulator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dfa.basics import machine
from dfa.bench import jobs
from dfa.bench.forecast import Forecaster, Plan, Wires
from dfa.bench.markdown import microseconds, table
from dfa.config.settings import Settings
from dfa.parallel.simulator import Cluster


def schedule_name(plan: Plan) -> str:
    parts = []
    if plan.micro_batches > 1:
        parts.append(f"{plan.micro_batches} micro-batches")
    if plan.delay:
        parts.append(f"delay {plan.delay}")
    return ", ".join(parts) or "synchronous"


def measure(given: Mapping[str, Any], plans: Sequence[Plan], repeats: int, launcher: str | None) -> dict[str, Any]:
    """Every configuration runs once in each round. Its best epoch counts, since other load only ever adds time."""
    settings = Settings(**given)
    threads = settings.threads or 1
    singles = [Plan(1, rule) for rule in dict.fromkeys(plan.rule for plan in plans)]
    runs: list[tuple[Plan, int | None]] = [(plan, count) for plan in singles for count in (1, None)]
    runs += [(plan, threads) for plan in plans if plan.ranks > 1]
    forecaster, wires = Forecaster(settings), Wires.measure(settings.device, launcher)
    cluster = Cluster(wires.messages if settings.transport == "messages" else wires.auto)
    rows: dict[tuple[Plan, int | None], dict[str, Any]] = {}
    for _ in range(repeats):
        forecaster.forget_timings()
        for plan, count in runs:
            summary, metrics = jobs.train({**given, **plan.settings(), "threads": count}, plan.ranks, launcher)
            steps = np.diff([0, *(epoch["steps"] for epoch in metrics)]).tolist()
            step = min(epoch["train_seconds"] / taken for epoch, taken in zip(metrics, steps, strict=True))
            crowded = plan.ranks * summary["threads"] > summary["cores"] * summary["hosts"]
            row = rows.setdefault((plan, count), plan._asdict() | {"schedule": schedule_name(plan), "step": step})
            if step <= row["step"]:
                row |= {"step": step, "threads": summary["threads"], "crowded": crowded}
                row |= {"paper_model": summary["paper_model"]["speedup"]}
            if summary["threads"] == 1 and not crowded and summary["hosts"] == 1:
                simulated = forecaster.step_seconds(plan, cluster)
                row["simulated_step"] = min(simulated, row.get("simulated_step", simulated))
    for row in rows.values():
        one_thread, default = (rows[Plan(1, row["rule"]), count]["step"] for count in (1, None))
        row |= {"speedup": one_thread / row["step"], "speedup_over_best": min(one_thread, default) / row["step"]}
    return {
        "network": str(forecaster.network),
        "batch": forecaster.batch,
        "cores": len(machine.usable_cores()),
        "flags": jobs.as_flags({name: value for name, value in given.items() if name != "data"}),
        "rows": list(rows.values()),
    }


def as_table(result: Mapping[str, Any]) -> str:
    def cells(row: Mapping[str, Any]) -> list[str]:
        simulated = row.get("simulated_step")
        return [
            row["rule"],
            row["schedule"],
            f"{row['ranks']} × {row['threads']}" + (" (sharing cores)" if row["crowded"] else ""),
            microseconds(row["step"]),
            f"{row['speedup']:.2f}x",
            f"{row['speedup_over_best']:.2f}x",
            f"{row['paper_model']:.2f}x" if row["schedule"] == "synchronous" and row["ranks"] > 1 else "",
            f"{microseconds(simulated)} ({simulated / row['step'] - 1:+.0%})" if simulated else "",
        ]

    header = "Rule", "Schedule", "Ranks × threads", "µs a step", "Against one thread", "Against the best single process"
    title = f"{result['network']}, batch {result['batch']}, on {jobs.hardware()}. Flags: `{' '.join(result['flags'])}`"
    return f"{title}\n\n" + table([*header, "The paper's model", "Simulated µs"], map(cells, result["rows"]), 3)
