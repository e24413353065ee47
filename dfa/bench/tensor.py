"""An SGD step written by hand as `jit` of `grad`, with dfa.tensor and with JAX. Needs the `peers` extra."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any

import jax
import numpy as np

from dfa import tensor
from dfa.basics.arrays import Array
from dfa.bench import jobs
from dfa.bench.markdown import table

NETWORKS = [((20, 64, 64, 3), 32), ((196, 100, 50, 30, 10), 32), ((784, 128, 64, 10), 64), ((784, 800, 800, 10), 64)]
"""Sizes, and the batch."""
_RATE, _ROUNDS, _ROUND_SECONDS = 0.01, 7, 0.2
Weights = list[tuple[Any, Any]]


def _step(numpy: Any, grad: Callable[..., Any], relu: Callable[..., Any], softmax: Callable[..., Any]) -> Any:
    def loss(weights: Weights, x: Any, y: Any) -> Any:
        for w, b in weights[:-1]:
            x = relu(x @ w + b)
        w, b = weights[-1]
        return -numpy.sum(y * numpy.log(softmax(x @ w + b, axis=1))) / len(y)

    def step(weights: Weights, x: Any, y: Any) -> Weights:
        slopes = grad(loss)(weights, x, y)
        return [(w - _RATE * dw, b - _RATE * db) for (w, b), (dw, db) in zip(weights, slopes, strict=True)]

    return step


def _problem(sizes: Sequence[int], batch: int) -> tuple[Weights, Array, Array]:
    random = np.random.default_rng(0)
    weights = [
        (random.standard_normal((inputs, width), np.float32) / inputs**0.5, np.zeros(width, np.float32))
        for inputs, width in pairwise(sizes)
    ]
    labels = np.eye(sizes[-1], dtype=np.float32)[random.integers(0, sizes[-1], batch)]
    return weights, random.standard_normal((batch, sizes[0]), np.float32), labels


def _seconds_a_step(step: Callable[..., Weights], weights: Weights, x: Any, y: Any) -> float:
    began, steps = perf_counter(), 0
    while perf_counter() - began < _ROUND_SECONDS:
        for _ in range(10):
            weights = step(weights, x, y)
        jax.block_until_ready(weights)
        steps += 10
    return (perf_counter() - began) / steps


def measure() -> dict[str, Any]:
    """JAX keeps its arrays on its device, with and without donating them, and its better way counts."""
    ours = tensor.jit(_step(tensor, tensor.grad, tensor.relu, tensor.softmax))
    theirs = _step(jax.numpy, jax.grad, jax.nn.relu, jax.nn.softmax)
    peers, rows = [jax.jit(theirs), jax.jit(theirs, donate_argnums=0)], []
    for sizes, batch in NETWORKS:
        problem = _problem(sizes, batch)
        results = [step(*jax.tree.map(np.copy, problem))[0][0] for step in (ours, *peers)]
        np.testing.assert_allclose(results[0], results[1], atol=1e-6)
        rounds = [
            [
                _seconds_a_step(ours, *problem),
                *(_seconds_a_step(peer, *jax.tree.map(jax.numpy.array, problem)) for peer in peers),
            ]
            for _ in range(_ROUNDS)
        ]
        own, *others = map(median, zip(*rounds, strict=True))
        rows.append({"network": "-".join(map(str, sizes)), "batch": batch, "ours": own, "jax": min(others)})
    return {"hardware": jobs.hardware(), "jax": jax.__version__, "rows": rows}


def as_table(result: Mapping[str, Any]) -> str:
    cells = [
        [
            row["network"],
            str(row["batch"]),
            f"{row['ours'] * 1e6:,.0f}",
            f"{row['jax'] * 1e6:,.0f}",
            f"{row['jax'] / row['ours']:.2f}x",
        ]
        for row in result["rows"]
    ]
    return "\n\n".join(
        [
            "# A step written with dfa.tensor",
            f"Microseconds for a backprop step of SGD in float32, on dense inputs, beside JAX {result['jax']}, on "
            f"{result['hardware']}. Each is the median of {_ROUNDS} interleaved rounds. Ours includes copying NumPy "
            "arrays in and out; JAX keeps its own arrays, and donates them where that is faster. "
            "Written by `python -m dfa.bench tensor`.",
            table(["Network", "Batch", "dfa.tensor", "JAX", "Lead"], cells),
        ]
    )
