"""Times whole commands, from launch to a scored MNIST test set."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

from dfa.bench import jobs
from dfa.bench.contestants.process import Entry, clean_environment
from dfa.bench.race import NUMPY, ONE_CORE, OURS, entries
from dfa.errors import DfaError
from dfa.runs.folder import RunFolder

TARGET = 0.975
RECIPES: dict[str, dict[str, Any]] = {
    rule: {"rule": rule, "layers": [256], "batch_size": 128, "lr": 6e-3, "epochs": epochs}
    for rule, epochs in {"dfa": 3, "backprop": 2}.items()
}
"""Of the recipes tried, the least work to reach 97.6% on a validation split. Adam, with warm-up and linear decay."""


def time_commands(mnist: str, device: str) -> list[dict[str, Any]]:
    """The first run of each finds empty compiler caches. The best of two more is its warm time."""
    clean_environment()
    field = [
        (entry, rule) for rule in RECIPES for entry in entries(rule, device) if entry.name not in (NUMPY, ONE_CORE)
    ]
    most = max(entry.cores for entry, _ in field)
    field = [
        (entry, rule) for entry, rule in field if entry.cores == most and not entry.variant.endswith("1") or most == 1
    ]
    with tempfile.TemporaryDirectory() as caches:
        rounds = [
            [
                _run(entry, RECIPES[rule] | {"data": mnist}, Path(caches, str(i)))
                for i, (entry, rule) in enumerate(field)
            ]
            for _ in range(3)
        ]
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for (entry, rule), (cold, *warm) in zip(field, zip(*rounds, strict=True), strict=True):
        row = min(warm, key=lambda run: run["seconds"]) | {
            "library": entry.name,
            "rule": rule,
            "cold_seconds": cold["seconds"],
        }
        rows[entry.name, rule] = min(rows.get((entry.name, rule), row), row, key=lambda run: run["seconds"])
    return list(rows.values())


def _run(entry: Entry, recipe: dict[str, Any], cache: Path) -> dict[str, Any]:
    variables = {name: str(cache) for name in ("DFA_CACHE", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")}
    variables |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "POCL_CACHE_DIR": str(cache / "pocl")}
    with tempfile.TemporaryDirectory() as out:
        ours = ["dfa.train", *jobs.as_flags(recipe | {"validation": 0, "device": entry.variant, "out": out})]
        words = ours if entry.name == OURS else ["dfa.bench.script", entry.library, entry.variant, json.dumps(recipe)]
        began = perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", *words], stdout=subprocess.PIPE, env=os.environ | variables
        ) as child:
            assert child.stdout
            printed = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = perf_counter() - began
        if status:
            raise DfaError(f"the script for {entry.name} failed")
        summary = RunFolder(Path(out)).summary() if entry.name == OURS else json.loads(printed.splitlines()[-1])
    return {"seconds": seconds, "peak_bytes": usage.ru_maxrss * 1024} | {
        name: summary[name] for name in ("train_seconds", "test_accuracy")
    }
