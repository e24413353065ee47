"""Turns a pass's results into its loss, and its accuracy or error."""

import math

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.dataset import Arrays, Order
from dfa.runs.folder import Row
from dfa.training.run import Run


def score(run: Run, results: Array, arrays: Arrays, order: Order) -> Row:
    """On the helper, which has the results."""
    assert arrays.targets is not None
    targets, wanted = run.data.encoding.targets, arrays.targets[order]
    loss = {"loss": float(results[:, 0].mean(dtype=float))}
    if not targets.dense:
        return loss | {"accuracy": float(np.mean(results[:, 1] == wanted.ravel()))}
    if results.shape[1] == 2:  # training does not keep a regression's outputs
        return loss
    with np.errstate(all="ignore"):
        return loss | targets.score(run.description.answers(results[:, 2:]), wanted)


def evaluate(run: Run, arrays: Arrays, order: Order) -> Row:
    """Runs these samples forward, and gives every rank their score. With no samples, it is NaN."""
    names = ["loss", *(["accuracy"] if run.data.encoding.targets.labels else ["rmse", "r2"])]
    if not len(order):
        return dict.fromkeys(names, math.nan)
    results = run.evaluation.run_all(arrays.inputs, arrays.targets, order)
    own = [-math.inf] * len(names) if results is None else [*score(run, results, arrays, order).values()]
    shared = run.worker.world.largest(np.where(np.isnan(own), math.inf, own))
    return dict(zip(names, shared.tolist(), strict=True))
