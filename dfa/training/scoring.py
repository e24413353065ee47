"""Turns a pass's results into its loss, and its accuracy or error."""

import math

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import even_parts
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


def sums(run: Run, leg: range, arrays: Arrays) -> Array:
    """The leg's total loss and hits, with a column for each replica. Its helper fills that, and the rest is -∞."""
    sweep, placement = run.training, run.worker.placement
    found = np.full((2, placement.replicas), -math.inf)
    if run.worker.is_helper:
        samples = sweep.samples_of(leg)
        means = score(run, sweep.results(leg), arrays, samples) if len(samples) else {"loss": 0.0}
        loss = math.inf if math.isnan(means["loss"]) else means["loss"]
        found[:, placement.replica(run.worker.world.rank)] = (
            loss * len(samples),
            means.get("accuracy", 0) * len(samples),
        )
    return found


def _results(run: Run, arrays: Arrays, order: Order) -> Array | None:
    """Replicas share the samples, and the first one's helper gets all the results."""
    world, placement = run.worker.world, run.worker.placement
    shares, replica = even_parts(range(len(order)), placement.replicas), placement.replica(world.rank)
    own = None
    if replica < len(shares):
        own = run.evaluation.run_all(arrays.inputs, arrays.targets, order[shares[replica].start : shares[replica].stop])
    parts = [world.move(own, helper, placement.helper) for helper in placement.twins(placement.helper)[: len(shares)]]
    return np.concatenate([part for part in parts if part is not None]) if world.rank == placement.helper else None


def evaluate(run: Run, arrays: Arrays, order: Order) -> Row:
    """Runs these samples forward, and gives every rank their score. With no samples, it is NaN."""
    names = ["loss", *(["accuracy"] if run.data.encoding.targets.labels else ["rmse", "r2"])]
    if not len(order):
        return dict.fromkeys(names, math.nan)
    results = _results(run, arrays, order)
    own = [-math.inf] * len(names) if results is None else [*score(run, results, arrays, order).values()]
    shared = run.worker.world.largest(np.where(np.isnan(own), math.inf, own))
    return dict(zip(names, shared.tolist(), strict=True))
