"""How each layer is doing: its update's angle to the true gradient, its weight norm and its dead units."""

import math
from collections.abc import Callable

import numpy as np

from dfa.basics.arrays import Array
from dfa.devices.memory import View
from dfa.network import Slice
from dfa.runs.folder import Row
from dfa.training.run import Run

SAMPLES = 512


def diagnose(run: Run) -> list[Row]:
    """From the same training samples each time, with no dropout or augmentation.

    The weights are a block's matrices, and its units are the entries of its vectors, such as the bias.
    """
    worker, (own, true), train = run.worker, run.probes, run.data.train
    batch, order = own.schedule.batch, run.data.orders(run.settings, 0)[0][: max(SAMPLES, own.schedule.batch)]

    def flat(piece: Slice, vectors: bool, where: Callable[[View], View] = lambda values: values) -> Array:
        tensors = (worker.parameters[piece].tensors[name] for name in worker.network.layers[piece.layer].parameters(1))
        parts = [worker.device.read(where(each.values)).ravel() for each in tensors if each.is_vector == vectors]
        return np.concatenate([np.zeros(0), *parts])

    gradients = {piece: np.zeros((2, len(flat(piece, vectors=False)))) for piece in worker.parameters}
    alive = {piece: np.zeros(len(flat(piece, vectors=True)), bool) for piece in worker.parameters}
    for first in range(0, len(order), batch):
        for index, sweep in enumerate((own, true)):
            sweep.run_all(train.inputs, train.targets, order[first : first + batch])
            for piece in worker.parameters:
                if sweep.schedule.rule_of(piece.layer):
                    gradients[piece][index] += flat(piece, False, sweep.buffers.gradient)
        for piece in worker.parameters:
            alive[piece] |= flat(piece, True, true.buffers.gradient) != 0

    sums = np.zeros((len(worker.network.layers), 6))
    for piece, (update, gradient) in gradients.items():
        weights = flat(piece, vectors=False)
        products = (update, gradient), (update, update), (gradient, gradient), (weights, weights)
        sums[piece.layer] += [*(np.vdot(*pair) for pair in products), np.sum(~alive[piece]), len(alive[piece])]
    first_replica = worker.world.gather_all(sums)[: len(worker.placement.owned)]
    return [_row(index, *totals) for index, totals in enumerate(np.sum(first_replica, axis=0).tolist())]


def _row(layer: int, dot: float, own: float, true: float, weights: float, dead: float, units: float) -> Row:
    """`own`, `true` and `weights` are sums of squares."""
    length = math.sqrt(own * true)
    angle = math.degrees(math.acos(min(1, max(-1, dot / length)))) if length else math.nan
    return {"layer": layer, "angle": angle, "weight_norm": math.sqrt(weights), "dead": dead / max(units, 1)}
