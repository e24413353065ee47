"""Two hosts with a slow link: the time to a fixed validation loss, by layers and by replicas, beside PyTorch.

A link changes no weights. So the steps that each rule needs are counted once, on one host, and a step is then timed
across each link. PyTorch runs backprop, and is given our backprop's count.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dfa.bench import jobs
from dfa.bench.markdown import table
from dfa.config.sources import resolve
from dfa.errors import DfaError
from dfa.parallel.simulator import Wire
from dfa.planning.forecast import Forecaster, Hosts, Plan

RATES = {"1gbit": 1e9, "100mbit": 1e8}
"""As `tc` names them, in bits a second."""
_PAYLOAD, _LATENCY = 0.955, 30e-6
"""What TCP leaves of a link's rate, and a message's time between two namespaces."""
_GROWTH, _RUNGS, _SECONDS = 1.5, 7, 3


class Problem(NamedTuple):
    flags: dict[str, Any]
    peer: dict[str, Any]
    """The same network, for `torch_pipeline.py`."""
    target: float
    fewest_steps: int


PROBLEMS = {
    "dense": Problem(
        {"layers": "8x512", "batch_size": 256, "validation": 0.1},
        {"sizes": [784, *[512] * 8, 10], "batch": 256},
        0.37,
        100,
    ),
    "transformer": Problem(
        {"preset": "shakespeare", "validation": 0.02},
        {"sizes": [64, *[128] * 4, 65], "batch": 12, "heads": 4},
        2.25,
        200,
    ),
}
WIDE = {"layers": "2x2048", "batch_size": 4096, "validation": 0.1}, {"sizes": [784, 2048, 2048, 10], "batch": 4096}
_LAYERS = Plan(2, placement="layers", micro_batches=4)
PLANS = {
    "DFA": _LAYERS,
    "DFA, bf16 messages": _LAYERS._replace(transport="bf16"),
    "DFA, delay 1, bf16 messages": _LAYERS._replace(delay=1, transport="bf16"),
    "local": _LAYERS._replace(rule="local", micro_batches=1),
    "local, bf16 messages": _LAYERS._replace(rule="local", micro_batches=1, transport="bf16"),
    "backprop": _LAYERS._replace(rule="backprop"),
    "backprop, bf16 messages": _LAYERS._replace(rule="backprop", transport="bf16"),
    "backprop, replicas": Plan(2, "backprop", replicas=2),
    "backprop, replicas, bf16 messages": Plan(2, "backprop", replicas=2, transport="bf16"),
}


def measure(sources: Mapping[str, str], launcher: str) -> dict[str, Any]:
    """`launcher` has {rate} and {ranks} in it."""
    result: dict[str, Any] = {"versions": jobs.peer_versions("torch"), "rows": [], "targets": {}}
    for name, problem in PROBLEMS.items():
        flags = problem.flags | {"data": sources["text" if problem.peer.get("heads") else "fashion_mnist"]}
        recipes = dict.fromkeys((plan.rule, plan.delay) for plan in PLANS.values())
        steps = {
            (rule, delay): _steps_to_target(flags | {"rule": rule, "delay": delay}, problem) for rule, delay in recipes
        }
        forecaster, result["targets"][name] = Forecaster(resolve(flags)), problem.target
        for rate, bits in RATES.items():
            across, hosts = launcher.replace("{rate}", rate), Hosts(1, 1, Wire(_LATENCY, bits / 8 * _PAYLOAD))
            rows = []
            for label, plan in PLANS.items():
                forecast = forecaster.forecast(plan, hosts).step
                step = _step_seconds(flags | plan.settings(), forecast, 2, across)
                rows.append({"name": label, "steps": steps[plan.rule, plan.delay], "step": step, "forecast": forecast})
            for label, step in _peers(problem.peer | {"schedules": ["GPipe", "1F1B"]}, across).items():
                rows.append({"name": label, "steps": steps["backprop", 0], "step": step})
            result["rows"] += [{"problem": name, "rate": rate, **row} for row in rows]
            print(json.dumps(result["rows"][-len(rows) :]), flush=True)
    return result | {"wide": _wide(sources["fashion_mnist"])}


def _steps_to_target(flags: Mapping[str, Any], problem: Problem) -> int | None:
    """Runs grow until one ends below the target, each with its own schedule of rates. The count is interpolated."""
    before = math.inf
    for rung in range(_RUNGS):
        steps = round(problem.fewest_steps * _GROWTH**rung)
        loss = jobs.train({**flags, "steps": steps})[0]["val_loss"]
        print(flags["rule"], flags["delay"], steps, loss, flush=True)
        if loss <= problem.target and not rung:
            raise DfaError(f"{steps} steps already reach a loss of {problem.target}, so the count is unknown")
        if loss <= problem.target:
            return round(float(steps / _GROWTH ** ((problem.target - loss) / (before - loss))))
        before = loss
    return None


def _step_seconds(flags: Mapping[str, Any], guess: float, ranks: int, launcher: str | None = None) -> float:
    summary, _ = jobs.train({**flags, "threads": 1, "steps": max(6, round(_SECONDS / guess))}, ranks, launcher)
    return float(summary["train_seconds"] / summary["steps"])


def _peers(request: Mapping[str, Any], launcher: str | None) -> dict[str, float]:
    """The best setting of each of PyTorch's two ways."""
    printed = jobs.python_module("dfa.bench.torch_pipeline", [json.dumps({**request, "replicas": True})], 2, launcher)
    best: dict[str, float] = {}
    for setting, seconds in json.loads(printed.splitlines()[-1]).items():
        name = "PyTorch DDP" if setting.startswith("DDP") else "PyTorch pipelining"
        best[name] = min(seconds, best.get(name, math.inf))
    return best


def _wide(data: str) -> dict[str, float]:
    """On one host, with no link in the way."""
    times = {}
    for rule in "dfa", "backprop":
        for replicas in 1, 2:
            flags = WIDE[0] | {"data": data, "rule": rule, "replicas": replicas}
            times[f"{rule}, {'two replicas' if replicas > 1 else 'one thread'}"] = _step_seconds(flags, 1, replicas)
    return times | _peers(WIDE[1] | {"schedules": []}, None)


def as_table(result: Mapping[str, Any]) -> str:
    parts = [
        "# Slow links, and replicas",
        f"{jobs.hardware()}. torch {result['versions']['torch']}. Written by `python -m dfa.bench links`. "
        "Two network namespaces stand in for two hosts, with a rank and a thread each. "
        "The method is in docs/parallel.md.",
    ]
    for name, target in result["targets"].items():
        by_rate = [[row for row in result["rows"] if (row["problem"], row["rate"]) == (name, rate)] for rate in RATES]
        lines = [
            [same[0]["name"], str(same[0]["steps"] or "never"), *(cell for row in same for cell in _cells(row))]
            for same in zip(*by_rate, strict=True)
        ]
        lines.append(
            [
                "Our best, against PyTorch's",
                "",
                *(cell for rows in by_rate for cell in ("", "", f"**{_lead(rows):.2f}x**")),
            ]
        )
        header = ["", "Steps", *(f"{rate}: {what}" for rate in RATES for what in ("ms a step", "forecast", "seconds"))]
        flags = " ".join(jobs.as_flags(PROBLEMS[name].flags))
        parts += [f"## {name.capitalize()}: to a validation loss of {target}", f"`{flags}`", table(header, lines)]
    lines = [[name, f"{seconds * 1e3:,.0f}"] for name, seconds in result["wide"].items()]
    parts += ["## Replicas on one host", f"`{' '.join(jobs.as_flags(WIDE[0]))}`", table(["", "ms a step"], lines)]
    return "\n\n".join(parts)


def seconds_to_target(row: Mapping[str, Any]) -> float:
    return float((row["steps"] or math.inf) * row["step"])


def _cells(row: Mapping[str, Any]) -> list[str]:
    error = f"{row['forecast'] / row['step'] - 1:+.0%}" if "forecast" in row else ""
    return [f"{row['step'] * 1e3:.1f}", error, f"{seconds_to_target(row):.1f}" if row["steps"] else ""]


def _lead(rows: list[Mapping[str, Any]]) -> float:
    ours, theirs = (
        min(seconds_to_target(row) for row in rows if (row["name"] in PLANS) == own) for own in (True, False)
    )
    return theirs / ours
