"""Trains every kind of layer, rule and schedule on a GPU, and compares the weights with NumPy's in float64."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.bench import jobs
from dfa.errors import DfaError
from dfa.runs.folder import MODEL


class Case(NamedTuple):
    flags: dict[str, Any]
    ranks: int = 1
    tolerance: float = 2e-4
    """As a part of each tensor's largest entry."""


_TEXT_FILE = "text.txt"
_SMOOTH = {"epochs": 1, "activation": "tanh", "optimizer": "momentum", "batch_size": 37, "layers": "83,7,133"}
"""With ReLU or Adam, a difference in the last bit can grow until it hides a fault."""
_IMAGES = {"layers": "conv8x3,pool2,conv5x3s2,20", "flip": True, "crop": 1}
_TEXT = {"task": "language", "context": 150, "batch_size": 5, "bias": False, "validation": 0}
_WIDE = {"layers": "2100,1900,2050", "batch_size": 900, "epochs": 2, "precision": "bf16"}
"""Large enough for Hopper's warp-groups."""
CASES = (
    Case({"layers": "100,50,30", "batch_size": 200}, ranks=15),
    Case({"rule": "dfa", "dropout": 0.2}),
    Case({"rule": "backprop", "layers": "700,530", "batch_size": 70}),
    Case({"rule": "fa", "loss": "squared-error", "lr": 1e-3}),
    Case({"rule": "dkp", "micro_batches": 3, "delay": 2}),
    Case({"rule": "drtp", "layers": "12x64"}),
    Case({"rule": "frozen", "activation": "relu"}),
    Case({"layers": "300,40", "batch_size": 1300}),
    Case({"rule": "dkp", **_IMAGES}),
    Case({"rule": "backprop", **_IMAGES}),
    Case({"optimizer": "adam", "precision": "float64"}, tolerance=1e-9),
    Case({"rule": "backprop", "layers": "520,390", "batch_size": 300, "precision": "bf16"}, tolerance=2e-2),
    Case({"rule": "dfa", **_WIDE}, tolerance=2e-2),
    Case({"rule": "backprop", "dropout": 0.1, **_WIDE}, tolerance=2e-2),
    Case({"feedback": "tracking"}),
    Case({"rule": "local", "layers": "res19,res1100+batchnorm,norm,11+norm", "bias": False}),
    Case({"rule": "dfa", "layers": "conv5x3+norm,resconv5x3,resconv18x3s2+batchnorm,avgpool", "bias": False}),
    Case({"rule": "backprop", "layers": "transformer21h3,avgpool", "clip": 1}),
    Case({"rule": "dfa", "layers": "2xtransformer64h2", **_TEXT}),
    Case({"rule": "local", "layers": "transformer160h1", **_TEXT}),
    Case({"rule": "backprop", "layers": "2xtransformer24h2", **_TEXT}, ranks=2),
    Case({"micro_batches": 2}, ranks=2),
    Case({"rule": "backprop", "replicas": 2, "clip": 1}, ranks=2),
    Case({"rule": "backprop", **_IMAGES}, ranks=2),
)


def check() -> list[dict[str, Any]]:
    """Raises an error at the first case that is wrong, or that does not repeat to the bit."""
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        random, data = np.random.default_rng(0), Path(folder, "data.npz")
        labels = np.arange(2000) % 7
        images = random.normal(size=(7, 9, 10, 3))[labels] + 3 * random.normal(size=(2000, 9, 10, 3))
        np.savez(data, x_train=images.astype(np.float32), y_train=labels)
        data.with_name(_TEXT_FILE).write_text("".join(random.choice(list("abcdefg \n"), 6000)), encoding="utf-8")
        with ThreadPoolExecutor(len(machine.usable_cores())) as pool:
            return list(pool.map(lambda case: _compare(case, data), CASES))


def _compare(case: Case, data: Path) -> dict[str, Any]:
    source = data.with_name(_TEXT_FILE) if "task" in case.flags else data
    flags = _SMOOTH | case.flags | {"data": source, "threads": 1}
    expected = _trained(flags | {"device": "numpy", "precision": "float64", "replicas": 1}, 1, data.parent)
    first, second = (_trained(flags | {"device": "opencl:gpu"}, case.ranks, data.parent) for _ in range(2))
    error = np.max(
        [np.abs(first[name] - values).max() / (np.abs(values).max() or 1) for name, values in expected.items()]
    )
    words = " ".join(jobs.as_flags(case.flags))
    if not error <= case.tolerance:
        raise DfaError(f"with {words} on {case.ranks} ranks, the GPU's weights are off by {error:.2g}")
    if not all(np.array_equal(first[name], second[name]) for name in first):
        raise DfaError(f"with {words} on {case.ranks} ranks, two runs on the GPU differ")
    return {"flags": words, "ranks": case.ranks, "error": float(error)}


def _trained(flags: dict[str, Any], ranks: int, folder: Path) -> dict[str, Array]:
    out = tempfile.mkdtemp(dir=folder)
    jobs.python_module("dfa.train", jobs.as_flags(flags | {"out": out}), ranks)
    return load_file(Path(out, MODEL))
