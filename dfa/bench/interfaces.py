"""Times the features around training: loading tables, the estimators, users' formulas, and long or large runs."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from threadpoolctl import threadpool_limits

from dfa import extend, tensor
from dfa.api import fit
from dfa.basics import machine
from dfa.bench import commands, jobs
from dfa.bench.markdown import table
from dfa.config.sources import resolve
from dfa.data.preparation import load
from dfa.data.samples import Samples
from dfa.data.sources import read_arrays
from dfa.estimators import DFAClassifier

Line = tuple[str, str]
TABLES: dict[str, dict[str, Any]] = {
    "iris.csv": {},
    "penguins.csv": {"target": "species"},
    "winequality-red.csv": {"target": "quality"},
    "abalone.csv": {"task": "regress"},
}


def measure(mnist: str, tables: str | None) -> dict[str, Any]:
    train, test = read_arrays(mnist)
    assert test
    lines = []
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        parts = [
            _sizes(train, Path(scratch)),
            _csv(train, Path(scratch)),
            _estimators(train, test),
            _formulas(),
            _blocks(train),
            _long_runs(mnist),
        ]
        for part in parts + ([_tables(Path(tables))] if tables else []):
            for line in part:
                print(*line, sep=": ", flush=True)
                lines.append(line)
    return {"lines": lines}


def as_table(result: Mapping[str, Any]) -> str:
    return f"# Around training\n\n{jobs.hardware()}. Written by `python -m dfa.bench interfaces`.\n\n" + table(
        ["What", "Result"], result["lines"], 2
    )


def _seconds(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def _sizes(train: Samples, scratch: Path) -> Iterator[Line]:
    for copies in 1, 10:
        np.savez(
            scratch / "data.npz",
            x_train=np.tile(train.inputs, (copies, 1, 1)),
            y_train=np.tile(np.asarray(train.targets), copies),
        )
        run = commands.time_training({"data": scratch / "data.npz", "layers": [128, 64], "epochs": 1})
        figures = f"{run['train_seconds']:.2f} s an epoch; peak memory {run['peak_bytes'] >> 20} MiB"
        yield f"{copies * len(train):,} images ({copies * train.inputs.nbytes >> 20} MiB), 784-128-64-10", figures
    for layers in "100,50,30", "100x240":
        cold, warm = (commands.time_training({"layers": layers, "epochs": 1}, scratch / layers) for _ in range(2))
        yield (
            f"Time outside training, `--layers {layers}`",
            " and ".join(
                f"{run['seconds'] - run['train_seconds']:.1f} s {name}"
                for name, run in {"cold": cold, "warm": warm}.items()
            ),
        )


def _csv(train: Samples, scratch: Path) -> Iterator[Line]:
    path, words = scratch / "mnist.csv", np.array(list(map(str, range(256))), object)
    body = "".join(
        ",".join(row) + "\n"
        for row in words[np.column_stack([np.asarray(train.targets), train.inputs.reshape(len(train), -1)])]
    )
    for copies in 1, 10:
        with path.open("w") as file:
            file.writelines([",".join(["label", *(f"pixel{i}" for i in range(784))]) + "\n", *[body] * copies])
        seconds = min(_seconds(lambda: load(resolve({"data": path}))) for _ in range(3 if copies == 1 else 1))
        yield f"Reading and encoding MNIST as a CSV of {copies * len(train):,} rows", f"{seconds:.1f} s"


def _estimators(train: Samples, test: Samples) -> Iterator[Line]:
    x, x_test = (samples.inputs.reshape(len(samples), -1).astype(np.float32) / 255 for samples in (train, test))
    for batch in 32, 200:
        ours, times = DFAClassifier((100,), batch_size=batch, epochs=5), []
        theirs = MLPClassifier((100,), batch_size=batch, max_iter=5, alpha=0, random_state=0)
        for threads in sorted({1, len(machine.usable_cores())}):
            with threadpool_limits(threads):
                times.append(
                    [_seconds(partial(estimator.fit, x, np.asarray(train.targets))) for estimator in (ours, theirs)]
                )
        own, other = np.min(times, axis=0)
        scores = [f"{estimator.score(x_test, test.targets):.2%}" for estimator in (ours, theirs)]
        yield (
            f"`DFAClassifier` and `MLPClassifier`, 784-100-10, 5 epochs, batch {batch}",
            f"{own:.2f} s and {other:.2f} s ({other / own:.1f}x); {' and '.join(scores)}",
        )


def _formulas() -> Iterator[Line]:
    @extend.activation
    def own_relu(a: extend.Expr) -> extend.Expr:
        return extend.where(a > 0, a, 0)

    @extend.activation
    def own_tanh(a: extend.Expr) -> extend.Expr:
        return extend.tanh(a)

    for name in "relu", "tanh":
        rounds = [
            [
                min(row["train_seconds"] for row in fit(activation=each, threads=1).metrics)
                for each in (name, f"own_{name}")
            ]
            for _ in range(30)
        ]
        built_in, own = np.min(rounds, axis=0)
        yield f"An epoch with a user's own {name}, against the built-in one", f"{own / built_in - 1:+.1%}"


def _blocks(train: Samples) -> Iterator[Line]:
    @extend.block(r"own(\d+)")
    def own(x: tensor.Tensor, parts: extend.Parts, width: int) -> object:
        return tensor.relu(x.reshape(-1) @ parts.parameter("weight", (x.size, width)) + parts.parameter("bias", width))

    x, y = train.inputs[:12_800], np.asarray(train.targets)[:12_800]

    def seconds(layers: list[str]) -> tuple[float, float]:
        model = fit(x, y, layers=layers, epochs=4, validation=0)
        predicting = min(_seconds(partial(model.outputs, x)) for _ in range(4))
        return min(row["train_seconds"] for row in model.metrics), predicting

    for widths in (100, 50, 30), (800, 800):
        rounds = [[seconds([f"{word}{width}" for width in widths]) for word in ("", "own")] for _ in range(5)]
        built_in, theirs = np.min(rounds, axis=0)
        yield (
            f"Training and predicting with a user's own dense blocks of {widths}, against the built-in ones",
            " and ".join(f"{ratio - 1:+.1%}" for ratio in theirs / built_in),
        )


def _long_runs(mnist: str) -> Iterator[Line]:
    epochs = [row["train_seconds"] for row in fit(mnist, layers=[128, 64], epochs=60).metrics]
    yield (
        "Best of the first ten and last ten of 60 Adam epochs, 784-128-64-10",
        f"{min(epochs[:10]):.3f} s and {min(epochs[-10:]):.3f} s",
    )
    for ranks in 1, 2, 4, 8:
        summary, _ = jobs.train({"layers": "8x512", "epochs": 1, "validation": 0.95}, ranks)
        yield (
            f"Weights, B and optimizer state on the fullest of {ranks} ranks, 196-8×512-10",
            f"{max(rank['parameter_bytes'] for rank in summary['rank_seconds']) / 2**20:.1f} MiB",
        )


def _tables(folder: Path) -> Iterator[Line]:
    """scikit-learn's MLP gets our encoding and split, and runs until it converges.

    Neither side chooses an epoch on the rows that score it.
    """
    for name, flags in TABLES.items():
        scores = []
        for seed in range(5):
            data = load(resolve({"data": folder / name, "seed": seed, **flags}))
            scale, offset = data.encoding.device_scaling
            assert data.train.inputs is not None and data.train.targets is not None
            x, y, held = (
                data.train.inputs * scale + offset,
                data.train.targets[:, 0],
                data.held_out,
            )
            peer = (MLPClassifier if data.encoding.targets.labels else MLPRegressor)(
                max_iter=500, random_state=seed
            ).fit(x[~held], y[~held])
            summary = fit(folder / name, seed=seed, keep="last", **flags).summary
            scores.append([summary.get("val_r2") or summary["val_accuracy"], peer.score(x[held], y[held])])
        measure = "accuracy" if data.encoding.targets.labels else "R²"
        yield (
            f"{name}: held-out {measure}, ours and scikit-learn's MLP (mean of 5 splits)",
            " and ".join(f"{score:.3f}" for score in np.mean(scores, axis=0)),
        )
