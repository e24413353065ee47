"""The GPU benchmark as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import geometric_mean
from typing import Any

from dfa.bench.markdown import microseconds, table
from dfa.bench.race import OURS, lead

Row = Mapping[str, Any]
_TITLES = {"standard": "The six workloads", "convolution": "Convolution", "drawn": "Shapes drawn from seed 0"}


def tables(result: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    parts = [
        f"# On a GPU\n\n{result['card']['name']}, driver {result['card']['driver']}. {versions}.\n"
        "Written by `python -m dfa.bench gpu`; the method is in docs/gpu.md."
    ]
    for part, title in _TITLES.items():
        if part in result:
            parts += [f"## {title}: µs a DFA step in float32", _steps(result[part])]
    if "wide" in result:
        parts += [f"## {result['wide'][0]['workload']}", _wide(result["wide"][0])]
    if "blocks" in result:
        about = "AdamW in float32, by medians. Each peer runs backprop and DFA, and its faster counts."
        parts += ["## Transformers and residual networks: µs a step", about, _blocks(result["blocks"])]
    if rows := [row for part in (*_TITLES, "wide") for row in result.get(part, [])]:
        about = "Each stage is timed alone, with its barrier. The widest network's are in bf16."
        parts += ["## Where our time goes", about, _stages(rows)]
    if "check" in result:
        about = "The largest difference, as a part of its tensor's largest entry. Each run also repeated to the bit."
        cells = [[f"`{row['flags']}`", str(row["ranks"]), f"{row['error']:.0e}"] for row in result["check"]]
        parts += ["## Against NumPy in float64", about, table(["Flags", "Ranks on the GPU", "Difference"], cells)]
    return "\n\n".join(parts)


def _steps(rows: Sequence[Row]) -> str:
    names = list(rows[0]["step"])

    def cells(row: Row) -> Iterable[str]:
        leads = f"**{lead(row['step']):.2f}x**", f"{lead(row['median_step']):.2f}x"
        rate = f"{row['flop'] / row['step'][OURS] / 1e12:.1f}"
        return row["workload"], *(microseconds(row["step"][name]) for name in names), *leads, rate

    lines = [*map(cells, rows)]
    if len(rows) > 1:
        means = (f"{geometric_mean(lead(row[key]) for row in rows):.2f}x" for key in ("step", "median_step"))
        lines.append(["Geometric mean", *[""] * len(names), *means, ""])
    return table(["Network, batch, optimizer", *names, "Lead", "Lead by medians", "Our TFLOP/s"], lines)


def _wide(row: Row) -> str:
    lines = []
    for name, seconds in row["step"].items():
        rate, limit = row["flop"] / seconds, row["matmul_rates"]["bf16" if "bf16" in name else "float32"]
        lines.append([name, microseconds(seconds), f"{rate / 1e12:.0f}", f"{limit / 1e12:.0f}", f"{rate / limit:.0%}"])
    return table(["Library", "µs a step", "TFLOP/s", "cuBLAS on one 8,192³ matmul", "Of that"], lines)


def _blocks(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> Iterable[str]:
        leads = (f"**{min(row['peers'].values()) / row['ours'][rule]:.2f}x**" for rule in ("dfa", "backprop"))
        return row["case"], *map(microseconds, [*row["ours"].values(), *row["peers"].values()]), *leads

    header = ["Network", "DFA", "Local", "Backprop", *rows[0]["peers"], "DFA's lead", "Backprop's lead"]
    return table(header, map(cells, rows))


def _stages(rows: Sequence[Row]) -> str:
    def text(row: Row) -> str:
        runs = groupby(row["stages"], key=lambda stage: stage["work"])
        return "; ".join(f"{work}: {' + '.join(microseconds(each['seconds']) for each in same)}" for work, same in runs)

    return table(["Network, batch, optimizer", "µs by stage"], [[row["workload"], text(row)] for row in rows], 2)
