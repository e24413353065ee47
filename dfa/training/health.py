"""Whether a finished run has learnt anything, and if not, whether a layer has died."""

import math

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div
from dfa.data.dataset import Order
from dfa.runs.folder import Row
from dfa.training import scoring
from dfa.training.run import JUDGED_ROWS, Run

_FEWEST_HELD_OUT = 30
"""With fewer validation samples, a good model can look no better than chance, so training samples judge it."""
_EVIDENCE = 3.0
"""A model must make the targets e³ ≈ 20 times as likely as a constant does. Chance seldom gives that."""


def problems(run: Run, validation: Row) -> list[str]:
    """`validation` is the score of the weights as they are now."""
    world, data = run.worker.world, run.data
    training, held_out = data.orders(run.settings, 0)
    if len(held_out) >= _FEWEST_HELD_OUT and not run.settings.redraw_validation:
        split, order, score = "validation", held_out, validation
    else:
        split, order = "training", training[: ceil_div(JUDGED_ROWS, run.worker.network.positions)]
        score = scoring.evaluate(run, data.train, order)
    helper = run.worker.placement.helper
    failure = world.gather_all(_against_a_constant(run, score, order) if world.rank == helper else None)[helper]
    if not failure:
        return []
    found = [f"the model is no better than a constant prediction, beyond chance: on {split} data, {failure}"]
    if dead := _dead_layers(run, training):
        found.append(
            f"the units of hidden layer {dead[0] + 1} are all dead: they give the same for every sample. "
            "Lower --lr or --l2, or try --activation tanh"
        )
    return found


def _against_a_constant(run: Run, score: Row, order: Order) -> str | None:
    """On the helper, which has the targets. None if the model is better."""
    assert run.data.train.targets is not None
    coding, wanted = run.data.encoding.targets, run.data.train.targets[order]
    if coding.labels is None:
        variances = wanted.var(axis=0, dtype=float) * np.square(coding.units)
        varying = float(np.mean(variances > 0))  # each of the others adds an R² of 1 at most
        if not varying:
            return "the targets are all the same"
        explained = max(1 - (1 - score["r2"]) / varying, 1 - score["rmse"] ** 2 / float(variances.mean()))
        better = explained > 1 - math.exp(-2 * _EVIDENCE / len(order))
        return None if better else f"its R² is {score['r2']:.3f}"
    classes = wanted.ravel() if run.worker.network.is_language else coding.classes(wanted)
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    commonest = float(shares.max())
    if score["accuracy"] > commonest + math.sqrt(2 * _EVIDENCE * commonest * (1 - commonest) / len(classes)):
        return None
    # With a rare class, the probabilities can be telling although the commonest class always wins.
    if run.settings.loss == "cross-entropy" and (_entropy(shares) - score["loss"]) * len(classes) > _EVIDENCE:
        return None
    return f"it gets {score['accuracy']:.2%} right, and the commonest class has {commonest:.2%}"


def _entropy(shares: Array) -> float:
    return float(-(shares * np.log(shares)).sum())


def _dead_layers(run: Run, training: Order) -> list[int]:
    """The hidden layers whose outputs are the same for a batch of different samples."""
    worker, sweep, train = run.worker, run.evaluation, run.data.train
    order = training[: sweep.schedule.batch]
    sweep.run_all(train.inputs, train.targets, order)
    varying = set()
    for piece in worker.parameters:
        view = sweep.buffers.of_samples(sweep.buffers.output(piece.layer), range(len(order)))
        outputs = worker.device.read(view.cut(None, piece.neurons)).reshape(len(order), -1)
        if (outputs != outputs[0]).any():
            varying.add(piece.layer)
    alive = set().union(*worker.world.gather_all(varying))
    return [layer for layer in range(worker.network.last) if layer not in alive]
