"""Whether the defaults hold up: on random architectures and tasks, in the weight explosion, and with a delay."""

import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from dfa.api import fit
from dfa.bench import tasks
from dfa.bench.accuracy import frozen_middle
from dfa.bench.markdown import table
from dfa.errors import DfaError
from dfa.runs.folder import DIAGNOSTICS, RunFolder

EXPLOSIVE = {"preset": "paper", "epochs": 10, "feedback_scale": 1, "weight_scale": 1}
REMEDIES: dict[str, dict[str, Any]] = {
    "The paper's recipe and 100-50-30, with B ~ N(0, 1/width)": EXPLOSIVE,
    "The same on 50-50-50": EXPLOSIVE | {"layers": "3x50"},
    "The same on 100-50-30, with B a third as large": EXPLOSIVE | {"feedback_scale": 0.316},
    "The same, with centred inputs and an aligned B": EXPLOSIVE | {"scale": "auto", "feedback": "aligned"},
    "All defaults, on 100-50-30": {},
    "All defaults, on 400-20-400-20-400": {"layers": "400,20,400,20,400"},
}


def _accuracy(*data: str, **flags: Any) -> float:
    """A run that diverges scores 0."""
    try:
        return 100 * float(fit(*data, **flags).summary["test_accuracy"])
    except DfaError as error:
        if "diverged" not in str(error):
            raise
        return 0.0


def architectures(count: int = 50) -> list[dict[str, Any]]:
    """2 to 30 hidden layers, each with a width of its own from 16 to 1,024, uniform on a log scale."""
    random, rows = np.random.default_rng(0), []
    for layers in [
        [64] * 20,
        *(
            np.exp(random.uniform(math.log(16), math.log(1024), random.integers(2, 31))).round().astype(int).tolist()
            for _ in range(count)
        ),
    ]:
        rows.append(
            {
                "layers": ",".join(map(str, layers)),
                **{rule: _accuracy(layers=layers, rule=rule) for rule in ("dfa", "backprop")},
                "frozen": _accuracy(layers=layers, rule=frozen_middle(len(layers))),
            }
        )
        print(rows[-1], flush=True)
    return rows


def explosion() -> dict[str, dict[str, Any]]:
    runs = {}
    for name, flags in REMEDIES.items():
        with tempfile.TemporaryDirectory() as out:
            accuracy = _accuracy(**flags, diagnostics=True, out=out)
            rows = RunFolder(Path(out)).metrics(DIAGNOSTICS) if Path(out, DIAGNOSTICS).exists() else []
        epochs = sorted({row["epoch"] for row in rows})
        runs[name] = {
            "accuracy": accuracy,
            "frozen": _accuracy(**flags, rule=frozen_middle(5 if "400" in name else 3)),
            "norms": [max(row["weight_norm"] for row in rows if row["epoch"] == epoch) for epoch in epochs],
        }
    return runs


def _with_and_without(delay: int) -> dict[str, dict[str, Any]]:
    """The delay is also the number of hidden layers."""
    return {"without": {}, "with": {"delay": delay}, "frozen": {"rule": frozen_middle(delay)}}


def delays(mnist: str) -> list[dict[str, Any]]:
    """A delay of one less than the layers more than fills a pipeline with a rank for each."""
    cases = [("mnist14", "100,50,30", 32, 3), (mnist, "100,50,30", 32, 3), (mnist, "7x240", 64, 7)]
    return [
        {"data": "mnist14" if data == "mnist14" else "MNIST", "layers": layers, "batch": batch, "delay": delay}
        | {
            key: [_accuracy(data, layers=layers, batch_size=batch, seed=seed, **flags) for seed in range(3)]
            for key, flags in _with_and_without(delay).items()
        }
        for data, layers, batch, delay in cases
    ]


PARTS: dict[str, Callable[[str], object]] = {
    "architectures": lambda mnist: architectures(),
    "explosion": lambda mnist: explosion(),
    "delay": delays,
    "tasks": lambda mnist: tasks.measure(),
}


def as_table(result: Mapping[str, Any]) -> str:
    parts = [
        "# Stability of the defaults",
        "Test accuracy in percent. DFA has an aligned B, built from the initial weights, unless a row says otherwise. "
        "Each control is the same network with its middle frozen: only the first hidden layer and the output layer "
        "learn. Written by `python -m dfa.bench stability`.",
    ]
    if rows := result.get("architectures"):
        gaps = [row["backprop"] - row["dfa"] for row in rows[1:]]
        gains = [row["dfa"] - row["frozen"] for row in rows[1:]]
        parts += [
            f"## {len(gaps)} random architectures on mnist14",
            f"DFA diverged on {sum(not row['dfa'] for row in rows[1:])}, "
            f"and its worst was {min(row['dfa'] for row in rows[1:]):.2f}. "
            f"Backprop led by a median of {median(gaps):.2f} points, and by {max(gaps):.2f} at most. "
            f"DFA led its control by a median of {median(gains):.2f}, and by {min(gains):.2f} at least. "
            f"On 20×64, DFA reached {rows[0]['dfa']:.2f}, backprop {rows[0]['backprop']:.2f} "
            f"and the control {rows[0]['frozen']:.2f}. "
            "stability.json lists them all.",
        ]
    if runs := result.get("explosion"):
        cells = [
            [
                name,
                f"{run['accuracy']:.2f}" if run["accuracy"] else "diverged",
                f"{run['frozen']:.2f}" if run["frozen"] else "diverged",
                f"{max(run['norms']):,.0f}" if run["norms"] else "",
            ]
            for name, run in runs.items()
        ]
        parts += [
            "## The weight explosion",
            table(["Recipe", "Accuracy", "Middle frozen", "Largest weight norm"], cells),
        ]
    if rows := result.get("delay"):
        cells = [
            [
                *(str(row[key]) for key in ("data", "layers", "batch", "delay")),
                *(f"{mean(row[key]):.2f}" for key in ("without", "with", "frozen")),
            ]
            for row in rows
        ]
        parts += [
            "## The cost of a delay: means of three seeds",
            table(["Data", "Layers", "Batch", "Delay", "Without", "With", "Middle frozen"], cells, 2),
        ]
    if rows := result.get("tasks"):
        parts.append(tasks.as_table(rows))
    return "\n\n".join(parts)
