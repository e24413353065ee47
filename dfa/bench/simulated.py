"""Simulated speed-up curves, and the settings to recommend."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dfa.bench.markdown import table
from dfa.parallel.simulator import Wire
from dfa.planning.advice import WORTH_IT, as_flags, best_plan, candidates
from dfa.planning.forecast import Forecaster, Hosts, Plan

CURVES = (
    "dfa synchronous",
    "dfa micro-batches",
    "dfa replicas",
    "dfa delay",
    "dfa delay and replicas",
    "backprop synchronous",
    "backprop micro-batches",
    "backprop replicas",
)


def _curve_of(plan: Plan) -> str:
    if plan.delay:
        return f"{plan.rule} delay" + (" and replicas" if plan.replicas > 1 else "")
    if plan.replicas > 1:
        return f"{plan.rule} replicas"
    return f"{plan.rule} {'micro-batches' if plan.micro_batches > 1 else 'synchronous'}"


def simulate_curves(
    forecaster: Forecaster, machines: Mapping[str, Wire | None], rank_counts: Sequence[int], ranks_a_host: int
) -> dict[str, Any]:
    """Each rank has a core. A machine with no wire is one host."""
    rows = []
    for name, link in machines.items():
        for curve in CURVES:
            alone = Plan(1, curve.split()[0])
            single = forecaster.forecast(alone, Hosts(1, 1)).step
            for ranks in rank_counts:
                each = min(ranks, ranks_a_host) if link else ranks
                hosts = Hosts(each, each, link) if link else Hosts(each, each)
                every = candidates(forecaster, alone._replace(ranks=ranks), hosts, stale=True)
                plans = [plan for plan in every if _curve_of(plan) == curve] or [alone._replace(ranks=ranks)]
                plan, step = best_plan(forecaster, iter(plans), hosts)
                rows.append({"machine": name, "curve": curve, **plan._asdict(), "step": step, "speedup": single / step})
    return {
        "network": str(forecaster.network),
        "batch": forecaster.batch,
        "ranks_a_host": ranks_a_host,
        "wires": machines,
        "paper_model": [[n, forecaster.ideal_bound(Plan(n))] for n in rank_counts],
        "rows": rows,
    }


def as_table(result: Mapping[str, Any]) -> str:
    counts = [ranks for ranks, _ in result["paper_model"]]
    curves: dict[tuple[str, str], list[str]] = {
        ("any", "the paper's ideal bound"): [f"{bound:.1f}" for _, bound in result["paper_model"]]
    }
    for row in result["rows"]:
        curves.setdefault((row["machine"], row["curve"]), []).append(f"{row['speedup']:.1f}")
    title = f"Simulated speed-up of {result['network']}, batch {result['batch']}, over one thread, by ranks. "
    title += f"Each rank has a core, and on a network a host has {result['ranks_a_host']} ranks."
    advice = "\n".join(f"- {line}" for line in _recommendations(result))
    grid = table(["Machine", "Schedule", *map(str, counts)], [[*key, *cells] for key, cells in curves.items()], 2)
    return f"{title}\n\n{grid}\n\n{advice}"


def _recommendations(result: Mapping[str, Any]) -> Iterator[str]:
    goals = {"same weights as one process": CURVES[:3], "fastest, with stale errors": CURVES[:5]}
    for machine in dict.fromkeys(row["machine"] for row in result["rows"]):
        for goal, curves in goals.items():
            rows = [row for row in result["rows"] if row["machine"] == machine and row["curve"] in curves]
            fastest = min(row["step"] for row in rows)
            row = min((row for row in rows if row["step"] <= fastest * WORTH_IT), key=lambda row: row["ranks"])
            flags = " " + as_flags(Plan(*(row[name] for name in Plan._fields)))
            yield (
                f"{machine}, {goal}: mpiexec -n {row['ranks']} python -m dfa.train{flags.rstrip()}  "
                f"({row['speedup']:.1f}x, simulated)"
            )
