"""Tracking feedback: every few steps, each B becomes the mean Jacobian of the outputs by its layer."""

from dataclasses import replace

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div
from dfa.engine.sweep import Job, Sweep
from dfa.engine.worker import Worker
from dfa.network import Slice
from dfa.parallel.schedule import Schedule

EVERY = 50
"""Steps."""
_ROWS, _FEWEST_SAMPLES, _MOST_SAMPLES = 320, 2, 32
"""Backward passes for a refresh, and the bounds on those for each output."""


def probing(training: Schedule, samples: int) -> Job:
    """Backprop with no loss and no updates. The host supplies each sample's error."""
    schedule = replace(training, rule="backprop", micro_batches=1, delay=0, splits=False)
    return Job(schedule, samples, skipped=("score", "update"), keeps_cotangents=True)


def refresh(worker: Worker, probe: Sweep, steps: range, first: int, scale: float) -> None:
    """The probe has begun the epoch's pass, and goes through a few of its `steps`, from `first` on."""
    for name in set(worker.tensor_names).intersection(worker.network.mirror_names()):
        _copy_weights(worker, name, scale)
    if "feedback" not in worker.tensor_names:
        return
    outputs, batch = worker.network.outputs, probe.schedule.batch
    turns = ceil_div(outputs * min(max(_ROWS // outputs, _FEWEST_SAMPLES), _MOST_SAMPLES), batch)
    asked = np.arange(turns * batch) % outputs
    hidden = [piece for piece in worker.parameters if piece.layer < worker.network.last]
    totals = {piece: np.zeros((outputs, worker.network.layers[piece.layer].pixels, piece.width)) for piece in hidden}
    for turn, chosen in enumerate(asked.reshape(turns, batch)):
        step, error = (first + turn) % len(steps), probe.buffers.error()
        if worker.is_helper:
            worker.device.write(error, chosen[:, None] == np.arange(outputs), step % error.matrix.slots)
        probe.run(range(step, step + 1))
        for piece, total in totals.items():
            cotangents = _cotangents(worker, probe, piece, step).reshape(batch, *total.shape[1:])
            for start in range(0, batch, outputs):
                total[chosen[start : start + outputs]] += cotangents[start : start + outputs]
    for piece, total in totals.items():
        worker.parameters[piece].load("feedback", piece, total.T * (scale / np.bincount(asked)))


def _cotangents(worker: Worker, probe: Sweep, piece: Slice, step: int) -> Array:
    views = [probe.buffers.passed_back(source, piece) for source in worker.placement.layers[piece.layer + 1]]
    return np.asarray(sum(worker.device.read(view, step % view.matrix.slots) for view in views))


def _copy_weights(worker: Worker, name: str, scale: float) -> None:
    """For feedback alignment, whose matrices stand in for the weights."""
    for piece, part in worker.portions(name, worker.parameters):
        own = worker.parameters[piece]
        own.load(name, part, scale * own.fetch(str(worker.network.mirrored(name, piece.layer)), part))
