"""Default DFA on generated tasks of every size, beside backprop and the constant predictor."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dfa.api import fit
from dfa.basics.arrays import Array
from dfa.bench.accuracy import frozen_middle
from dfa.bench.markdown import table
from dfa.config.settings import DEFAULT_LAYERS
from dfa.errors import LearningWarning

_TEST_ROWS = 5000
_LEAST_A_CLASS = 10


class Task(NamedTuple):
    kind: str
    rows: int
    columns: int
    outputs: int
    seed: int

    def samples(self) -> tuple[Array, Array]:
        """Training rows and then test rows. Each column has a unit and an origin of its own."""
        random, count = np.random.default_rng(self.seed), self.rows + _TEST_ROWS
        inputs = random.normal(size=(count, self.columns))
        if self.kind == "clusters":
            targets = random.integers(0, self.outputs, count)
            inputs += random.normal(size=(self.outputs, self.columns))[targets] * 5 / self.columns**0.5
        else:
            hidden = inputs @ random.normal(size=(self.columns, 32)) / self.columns**0.5
            hidden = hidden if self.kind == "linear" else np.tanh(1.5 * hidden)
            targets = hidden @ random.normal(size=(32, self.outputs))
            targets += 0.3 * targets.std(axis=0) * random.normal(size=targets.shape)
            targets = targets.argmax(axis=1) if self.kind == "regions" else targets
        origins, units = random.normal(size=self.columns) * 100, 10 ** random.uniform(-4, 4, self.columns)
        return (inputs + origins) * units, targets

    @property
    def classifies(self) -> bool:
        return self.kind in ("clusters", "regions")


def drawn(count: int = 20, seed: int = 0) -> Iterator[Task]:
    """The four corners of 1 to 1,000 outputs and 100 to 100,000 rows, then sizes uniform on a log scale."""
    random = np.random.default_rng(seed)
    corners = [(100, 1), (100, 1000), (100_000, 1), (100_000, 1000)]
    for number in range(count):
        rows, columns, outputs = (round(10 ** random.uniform(*powers)) for powers in ((2, 5), (0.6, 2), (0, 3)))
        kind = ("linear", "clusters", "curved", "regions")[number % 4]
        if number < len(corners):
            (rows, outputs), kind = corners[number], "curved"
        task = Task(kind, rows, min(columns, rows // 8), outputs, int(random.integers(2**31)))
        yield task._replace(outputs=max(2, min(outputs, rows // _LEAST_A_CLASS))) if task.classifies else task


def scores(task: Task) -> dict[str, float]:
    """Accuracy or R² on the test rows."""
    inputs, targets = task.samples()
    train, test = (inputs[: task.rows], targets[: task.rows]), (inputs[task.rows :], targets[task.rows :])
    if task.classifies:
        found = {"constant": float(np.mean(test[1] == np.bincount(train[1]).argmax()))}
    else:
        found = {"constant": float(1 - (((test[1] - train[1].mean(axis=0)) ** 2).mean(0) / test[1].var(0)).mean())}
    for name, rule in {"dfa": "dfa", "backprop": "backprop", "frozen": frozen_middle(len(DEFAULT_LAYERS))}.items():
        with warnings.catch_warnings(action="ignore", category=LearningWarning):
            found[name] = fit(*train, rule=rule, task="classify" if task.classifies else "regress").score(*test)
    return found


def measure() -> list[dict[str, Any]]:
    rows = []
    for task in drawn():
        rows.append(task._asdict() | scores(task))
        print(rows[-1], flush=True)
    return rows


def as_table(rows: Sequence[Mapping[str, Any]]) -> str:
    gaps = [row["backprop"] - row["dfa"] for row in rows]
    cells = [
        [
            row["kind"],
            *(f"{row[size]:,}" for size in ("rows", "columns", "outputs")),
            *(f"{row[name]:.3f}" for name in ("constant", "frozen", "dfa", "backprop")),
        ]
        for row in rows
    ]
    return "\n\n".join(
        [
            f"## {len(rows)} generated tasks",
            "Accuracy for clusters and regions, and R² for the others, on 5,000 further rows. Every setting is the "
            f"default. DFA beats the constant on {sum(row['dfa'] > row['constant'] for row in rows)}. "
            f"Backprop leads by {math.fsum(gaps) / len(gaps):.3f} on average, and by {max(gaps):.3f} at most.",
            table(["Task", "Rows", "Columns", "Outputs", "Constant", "Middle frozen", "DFA", "Backprop"], cells),
        ]
    )
