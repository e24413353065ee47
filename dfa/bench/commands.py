"""Times whole commands, from launch to a scored MNIST test set."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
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


def time_commands(mnist: str) -> list[dict[str, Any]]:
    """The first run of each finds empty compiler caches. The best of two more is its warm time."""
    clean_environment()
    field = [(entry, rule) for rule in RECIPES for entry in entries(rule) if entry.name not in (NUMPY, ONE_CORE)]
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


def time_training(settings: dict[str, Any], cache: Path | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        run, _ = _timed(["dfa.train", *jobs.as_flags(settings | {"out": out})], cache)
        summary = RunFolder(Path(out)).summary()
    return run | {name: summary[name] for name in ("train_seconds", "test_accuracy")}


def _run(entry: Entry, recipe: dict[str, Any], cache: Path) -> dict[str, Any]:
    if entry.name == OURS:
        return time_training(recipe | {"validation": 0, "device": entry.variant}, cache)
    run, printed = _timed(["dfa.bench.script", entry.library, entry.variant, json.dumps(recipe)], cache)
    return run | dict(json.loads(printed))


# A child's peak memory starts from its parent's size, so a bare interpreter stands between.
_METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def _timed(words: list[str], cache: Path | None) -> tuple[dict[str, Any], str]:
    """The module's time and peak memory, and the last line that it printed."""
    names = "DFA_CACHE", "POCL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"
    variables = {name: str(cache / name) for name in names} if cache else {}
    variables |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run(
        [sys.executable, "-c", _METER, sys.executable, "-m", *words],
        capture_output=True,
        text=True,
        env=os.environ | variables,
    )
    if done.returncode:
        raise DfaError(f"{words[0]} failed: {done.stderr}")
    *_, printed, measured = done.stdout.splitlines()
    seconds, peak = measured.split()
    return {"seconds": float(seconds), "peak_bytes": int(peak)}, printed
