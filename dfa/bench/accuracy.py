"""Test accuracy beside published results. Each row is a preset, whose recipe was fixed on validation data."""

from collections.abc import Mapping
from functools import cache
from statistics import mean
from typing import Any, NamedTuple

from dfa.api import fit
from dfa.bench import jobs
from dfa.bench.markdown import table
from dfa.config.sources import resolve
from dfa.data.sources import read_arrays


class Row(NamedTuple):
    published: str
    target: str


ROWS = {
    "mnist14-100-50-30": Row("92 (Grahovac, DFA)", "95.5"),
    "mnist-32": Row("95 (Jovanović, backprop)", "95.5"),
    "mnist-128-64": Row("96.76 (Brekalo, backprop)", "97.8"),
    "mnist-3x100": Row("96.9 (Bařinka, backprop)", "97.6"),
    "mnist-200-250-200": Row("95.0 (Bařinka, backprop)", "98.0"),
    "mnist-2x800": Row("98.55 (Nøkland, DFA)", "98.7"),
    "mnist-7x240": Row("97.68 (Nøkland, DFA)", "98.0"),
    "mnist-100x240": Row("96.08 (Nøkland, DFA)", "96.5"),
    "cifar10-1500-1000": Row("43.0 (Bařinka, backprop)", "54"),
    "cifar10-conv": Row("61.9 (Jovanović, backprop)", "68; 73 with a learned B"),
}
FROZEN = "Middle frozen"
VARIANTS: dict[str, dict[str, Any]] = {
    "DFA, aligned B": {},
    "DFA, independent B": {"feedback": "independent"},
    "Backprop": {"rule": "backprop"},
    "Learned B": {"rule": "dkp"},
    "Local": {"rule": "local"},
    FROZEN: {},
}
_FOR_CONVOLUTIONS = "Learned B", "Local"
_read = cache(read_arrays)


def frozen_middle(hidden: int) -> str:
    """The control's --rule: of the hidden layers only the first learns. A lone one is frozen instead."""
    return f"dfa,{hidden - 1}xfrozen" if hidden > 1 else "frozen"


def measure_row(preset: str, sources: Mapping[str, str], known: Mapping[str, Any], hardware: str) -> dict[str, Any]:
    """The variants that are not `known` already. A table keeps only the times of its own `hardware`."""
    variants = VARIANTS | {FROZEN: {"rule": frozen_middle(len(jobs.hidden_layers(preset)))}}
    left_out = [*known.get("runs", ()), *(() if "conv" in preset else _FOR_CONVOLUTIONS)]
    row = train_variants(preset, sources, {name: flags for name, flags in variants.items() if name not in left_out})
    if hardware != jobs.hardware():
        row["runs"] = {name: [{"accuracy": run["accuracy"]} for run in runs] for name, runs in row["runs"].items()}
    return {**known, **row, "runs": known.get("runs", {}) | row["runs"]}


def train_variants(preset: str, sources: Mapping[str, str], variants: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Three seeds where a run takes under a minute."""
    name = resolve({"preset": preset}).data
    train, test = _read(sources.get(name, name))
    assert test and test.targets is not None
    row: dict[str, Any] = {"runs": {}}
    for variant, flags in variants.items():
        runs: list[dict[str, float]] = []
        while len(runs) < (3 if not runs or runs[0]["seconds"] < 60 else 1):
            summary = fit(
                train.inputs, train.targets, test=(test.inputs, test.targets), preset=preset, seed=len(runs), **flags
            ).summary
            runs.append({"accuracy": 100 * summary["test_accuracy"], "seconds": summary["train_seconds"]})
            print(preset, variant, runs[-1], flush=True)
            row |= {"network": summary["network"], "epochs": summary["epochs"]}
        row["runs"][variant] = runs
    return row


def cell(runs: list[dict[str, float]] | None) -> str:
    if not runs:
        return ""
    scores = [run["accuracy"] for run in runs]
    spread = f" ({min(scores):.2f}–{max(scores):.2f})" if len(runs) > 1 else ""
    seconds = f", {mean(run['seconds'] for run in runs):.3g} s" if "seconds" in runs[0] else ""
    return f"**{mean(scores):.2f}**{spread}{seconds}"


def as_table(result: Mapping[str, Any]) -> str:
    rows = [
        [
            f"`{preset}`",
            row["network"]
            + "".join(f", {name}" for name in ("flip", "crop") if getattr(resolve({"preset": preset}), name)),
            str(row["epochs"]),
            *ROWS[preset],
            *(cell(row["runs"].get(name)) for name in VARIANTS),
        ]
        for preset in ROWS
        if (row := result["rows"].get(preset))
    ]
    absent = [f"`{preset}`" for preset in ROWS if preset not in result["rows"]]
    return "\n\n".join(
        [
            "# Test accuracy",
            f"Percent, with seconds of training on {result['hardware']}. A score with no time is from another "
            "machine. A range is that of three seeds, after their mean.",
            table(["Preset", "Network, augmentation", "Epochs", "Published", "Target", *VARIANTS], rows, 11),
            "The published figures use their authors' own recipes. Nøkland's 7×240 and 100×240 are quoted second-hand. "
            "Each recipe was tuned for DFA with an aligned B, and the other columns reuse it. "
            "An aligned B is built from the initial weights, and then stays fixed. Learned B is `--rule dkp`. "
            "With its middle frozen, a network trains only its first hidden layer, by DFA, and its output layer. "
            "If it has one hidden layer, that is frozen.",
            *result["notes"],
            *([f"Not yet run on this machine: {', '.join(absent)}."] if absent else []),
        ]
    )
