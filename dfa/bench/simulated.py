"""Simulated speed-up curves, and the settings to recommend."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dfa.bench.forecast import Forecaster, Plan, Wires
from dfa.bench.markdown import table
from dfa.parallel.simulator import Wire

CURVES = ("dfa synchronous", "dfa micro-batches", "dfa delay", "backprop synchronous", "backprop micro-batches")
WORTH_IT = 1.05
"""More ranks, micro-batches or delay are recommended only for this much gain."""


def candidates(curve: str, ranks: int, layers: int, batch: int) -> Iterator[Plan]:
    """From the plainest to the most elaborate."""
    rule, schedule = curve.split()
    stages = min(ranks, layers + 1)
    for placement in ["paper", "balanced"] if layers < ranks <= 2 * layers else ["paper"]:
        if schedule == "synchronous" or ranks == 1:
            yield Plan(ranks, rule, placement=placement)
        elif schedule == "delay":
            yield from (Plan(ranks, rule, 1, delay, placement) for delay in sorted({(stages + 1) // 2, stages - 1}))
        else:
            counts = (2, 4) if stages <= 3 else (4, 8) if stages <= 10 else (8, 16)
            yield from (Plan(ranks, rule, min(count, batch), 0, placement) for count in counts)


def simulate_curves(
    forecaster: Forecaster,
    wires: Wires,
    machines: Mapping[str, Wire | None],
    rank_counts: Sequence[int],
    ranks_a_host: int,
) -> dict[str, Any]:
    rows = []
    for name, remote in machines.items():
        for curve in CURVES:
            single = forecaster.step_seconds(Plan(1, curve.split()[0]), wires.cluster(None, 1, 1))
            for ranks in rank_counts:
                cluster, best, chosen = wires.cluster(remote, ranks, ranks_a_host), float("inf"), None
                for plan in candidates(curve, ranks, len(forecaster.network.layers), forecaster.batch):
                    if (step := forecaster.step_seconds(plan, cluster)) * WORTH_IT < best:
                        best, chosen = step, plan
                if chosen:
                    rows.append(
                        {"machine": name, "curve": curve, **chosen._asdict(), "step": best, "speedup": single / best}
                    )
    return {
        "network": str(forecaster.network),
        "batch": forecaster.batch,
        "ranks_a_host": ranks_a_host,
        "wires": {"window": wires.auto, "messages": wires.messages, **machines},
        "paper_model": [[ranks, forecaster.paper_speedup(ranks)] for ranks in rank_counts],
        "rows": rows,
    }


def as_table(result: Mapping[str, Any]) -> str:
    counts = [ranks for ranks, _ in result["paper_model"]]
    curves: dict[tuple[str, str], list[str]] = {
        ("any", "the paper's model"): [f"{bound:.1f}" for _, bound in result["paper_model"]]
    }
    for row in result["rows"]:
        curves.setdefault((row["machine"], row["curve"]), []).append(f"{row['speedup']:.1f}")
    title = f"Simulated speed-up of {result['network']}, batch {result['batch']}, over one thread, by ranks."
    advice = "\n".join(f"- {line}" for line in _recommendations(result))
    grid = table(["Machine", "Schedule", *map(str, counts)], [[*key, *cells] for key, cells in curves.items()], 2)
    return f"{title}\n\n{grid}\n\n{advice}"


def _recommendations(result: Mapping[str, Any]) -> Iterator[str]:
    goals = {"same weights as one process": CURVES[:2], "fastest, with stale errors": CURVES[:3]}
    for machine in dict.fromkeys(row["machine"] for row in result["rows"]):
        for goal, curves in goals.items():
            rows = [row for row in result["rows"] if row["machine"] == machine and row["curve"] in curves]
            fastest = min(row["step"] for row in rows)
            row = min((row for row in rows if row["step"] <= fastest * WORTH_IT), key=lambda row: row["ranks"])
            flags = f" --micro-batches {row['micro_batches']}" if row["micro_batches"] > 1 else ""
            if row["delay"]:
                flags += f" --delay {row['delay']}"
            if row["placement"] == "balanced":
                flags += " --placement balanced"
            yield (
                f"{machine}, {goal}: mpiexec -n {row['ranks']} python -m dfa.train{flags}  "
                f"({row['speedup']:.1f}x, simulated)"
            )
