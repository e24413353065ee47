"""How each layer is doing: its update's angle to the true gradient, its weight norm and its dead units."""

import math

import numpy as np

from dfa.runs.folder import Row
from dfa.training.run import Run

SAMPLES = 512


def diagnose(run: Run) -> list[Row]:
    """From the same training samples each time, with no dropout or augmentation."""
    worker, (own, true), train = run.worker, run.probes, run.data.train
    batch, read = own.schedule.batch, worker.device.read
    order = run.data.orders(run.settings, 0)[0][: max(SAMPLES, batch)]
    gradients = {piece: np.zeros((2, *each.weight.values.shape)) for piece, each in worker.parameters.items()}
    alive = {piece: np.zeros(piece.width, bool) for piece in worker.parameters}
    for first in range(0, len(order), batch):
        for index, sweep in enumerate((own, true)):
            sweep.run_all(train.inputs, train.targets, order[first : first + batch])
            for piece, parameters in worker.parameters.items():
                if sweep.schedule.route != "none" or piece.layer == worker.network.last:
                    gradients[piece][index] += read(sweep.buffers.gradient(parameters.weight.values))
        for piece in worker.parameters:
            alive[piece] |= read(true.buffers.gradient(worker.parameters[piece].bias.values))[0] != 0

    sums = np.zeros((len(worker.network.layers), 5))
    for piece, (update, gradient) in gradients.items():
        weights = read(worker.parameters[piece].weight.values).astype(float)
        products = (update, gradient), (update, update), (gradient, gradient), (weights, weights)
        sums[piece.layer] += [*(np.vdot(one, other) for one, other in products), np.count_nonzero(~alive[piece])]
    return [
        {
            "layer": index,
            "angle": math.degrees(math.acos(min(1, max(-1, dot / length))))
            if (length := math.sqrt(own2 * true2))
            else math.nan,
            "weight_norm": math.sqrt(weights2),
            "dead": dead / worker.network.layers[index].width,
        }
        for index, (dot, own2, true2, weights2, dead) in enumerate(
            np.sum(worker.world.gather_all(sums), axis=0).tolist()
        )
    ]
