"""Compares the three sets of stroke features, under Rprop and plain gradient descent, in the original recipe."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from dfa.api import fit
from dfa.bench.markdown import table
from dfa.config.settings import FEATURE_SETS

OPTIMIZERS: dict[str, dict[str, Any]] = {
    "Rprop": {},
    "gradient descent": {"optimizer": "sgd", "lr": 0.5, "lr_schedule": "constant", "batch_size": "full"},
}


def measure(data: str, test_data: str) -> dict[str, Any]:
    runs = []
    for features, (optimizer, flags) in product(FEATURE_SETS, OPTIMIZERS.items()):
        model = fit(data, test_data=test_data, preset="gestures", strokes=features, epochs=300, **flags)
        curve = [100 * row["val_accuracy"] for row in model.metrics[4::5]]
        runs.append(
            {
                "features": features,
                "optimizer": optimizer,
                "validation": curve,
                "test": 100 * model.summary["test_accuracy"],
            }
        )
    defaults = {
        name: 100 * fit(data, test_data=test_data, strokes=name).summary["test_accuracy"] for name in FEATURE_SETS
    }
    return {"runs": runs, "defaults": defaults}


def as_table(result: Mapping[str, Any]) -> str:
    rows = [
        [name, f"{score:.2f}", *(f"{run['test']:.2f}" for run in result["runs"] if run["features"] == name)]
        for name, score in result["defaults"].items()
    ]
    header = ["Features", "DFA, default settings", *(f"`--preset gestures`, {name}" for name in OPTIMIZERS)]
    return "# Gestures\n\nTest accuracy in percent. Written by `python -m dfa.bench gestures`.\n\n" + table(
        header, rows
    )
