"""The peers benchmark as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from dfa.bench import jobs
from dfa.bench.commands import TARGET
from dfa.bench.markdown import microseconds, table
from dfa.bench.peers import RUN_EPOCHS
from dfa.bench.race import ONE_CORE, OURS, lead

Row = Mapping[str, Any]


def tables(result: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    parts = [
        f"# Against other libraries\n\n{jobs.hardware()}. {versions}.\nWritten by `python -m dfa.bench peers`; "
        "the method is in docs/performance.md."
    ]
    if rows := result.get("standard"):
        parts += ["## DFA: µs a step", _steps(rows, "dfa"), "## Backprop: µs a step", _steps(rows, "backprop")]
        if ONE_CORE in rows[0]["step"]["dfa"]:
            parts += ["## One core: DFA", _one_core(rows)]
        parts += ["## Prediction: µs a call", _prediction(rows)] if "prediction" in rows[0] else []
    if rows := result.get("dense"):
        parts += [
            "## Dense data: µs a DFA step",
            "Four networks on Fashion-MNIST, four on generated standardised tables, and twelve drawn shapes on random "
            "bytes. Nothing was tuned on these.",
            _steps(rows, "dfa"),
        ]
    if rows := result.get("runs"):
        parts += [
            f"## Dense data: seconds for a whole run of {RUN_EPOCHS} epochs",
            "From arrays in memory, with the libraries imported. Ours is `dfa.fit`. JAX compiles for each network.",
            _runs(rows),
        ]
    if rows := result.get("convolution"):
        parts += [
            "## Convolution: µs a DFA step",
            _steps(rows, "dfa"),
            "## Convolution: µs a backprop step",
            _steps(rows, "backprop"),
        ]
    if rows := result.get("commands"):
        parts += [f"## From launch to {TARGET:.1%} on MNIST", _commands(rows)]
    if pipeline := result.get("pipeline"):
        parts += ["## Two ranks, 784-8×512-10, batch 128", _pipeline(pipeline)]
    return "\n\n".join(parts) + "\n"


def _steps(rows: Sequence[Row], rule: str) -> str:
    names = [name for name in rows[0]["step"][rule] if name != ONE_CORE]

    def cells(row: Row) -> Iterable[str]:
        times = row["step"][rule]
        arithmetic = row["flop"][rule] / times[OURS] / (row["core_flop_limit"] * row["cores"])
        shares = f"{arithmetic:.0%}", f"{row['bytes'] / times[OURS] / row['bandwidth_limit']:.0%}"
        leads = f"**{lead(times):.2f}x**", f"{lead(row['median_step'][rule]):.2f}x"
        return row["workload"], *(microseconds(times[name]) for name in names), *leads, *shares

    means = (f"{geometric_mean(lead(row[key][rule]) for row in rows):.2f}x" for key in ("step", "median_step"))
    header = "Network, batch, optimizer", *names, "Lead", "Lead by medians", "Of FMA limit", "Of bandwidth limit"
    return table(
        header,
        [*map(cells, rows), *([["Geometric mean", *[""] * len(names), *means, "", ""]] if len(rows) > 1 else [])],
    )


def _runs(rows: Sequence[Row]) -> str:
    cells = [
        [
            row["workload"],
            f"{row['samples']:,}",
            *(f"{each:.2f}" for each in row["seconds"].values()),
            f"**{lead(row['seconds']):.2f}x**",
        ]
        for row in rows
    ]
    names, mean = list(rows[0]["seconds"]), geometric_mean(lead(row["seconds"]) for row in rows)
    last = ["Geometric mean", "", *[""] * len(names), f"{mean:.2f}x"]
    return table(["Network, batch, optimizer", "Samples", *names, "Lead"], [*cells, last])


def _one_core(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> Iterable[str]:
        ours, limit = row["step"]["dfa"][ONE_CORE], row["core_flop_limit"]
        eager = row["step"]["dfa"]["PyTorch eager"]
        return (
            row["workload"],
            microseconds(ours),
            f"{eager / ours:.1f}x",
            f"{limit / 1e9:.0f}",
            f"{row['flop']['dfa'] / ours / limit:.0%}",
        )

    return table(
        [
            "Network, batch, optimizer",
            "µs a step",
            "Lead over PyTorch eager's best",
            "Core's limit, GFLOP/s",
            "Of that limit",
        ],
        map(cells, rows),
    )


def _prediction(rows: Sequence[Row]) -> str:
    names = list(rows[0]["prediction"]["1"])
    cells = [
        [
            row["workload"].split(",")[0],
            f"{int(count):,}",
            *(microseconds(times[name]) for name in names),
            f"**{lead(times):.2f}x**",
            f"{int(count) / times[OURS]:,.0f}",
        ]
        for row in rows
        for count, times in row["prediction"].items()
    ]
    return table(["Network", "Rows", *names, "Lead", "Our rows a second"], cells)


def _commands(rows: Sequence[Row]) -> str:
    cells = [
        [
            row["library"],
            row["rule"],
            *(f"{row[key]:.2f}" for key in ("seconds", "cold_seconds", "train_seconds")),
            f"{row['peak_bytes'] / 2**20:,.0f}",
            f"{row['test_accuracy']:.2%}" + (" (short)" if row["test_accuracy"] < TARGET else ""),
        ]
        for row in rows
    ]
    return table(
        [
            "Library",
            "Rule",
            "Whole command, s",
            "With cold caches, s",
            "Training alone, s",
            "Peak memory, MiB",
            "Test accuracy",
        ],
        cells,
        2,
    )


def _pipeline(result: Row) -> str:
    best = min(result["torch"].values())
    rows = [[name, microseconds(seconds), f"**{best / seconds:.2f}x**"] for name, seconds in result["ours"].items()]
    rows += [
        [f"torch.distributed.pipelining: {name}", microseconds(seconds), ""]
        for name, seconds in result["torch"].items()
    ]
    return table(["Schedule", "µs a step", "Lead over PyTorch's best"], rows)
