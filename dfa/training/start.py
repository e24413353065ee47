"""Gives a worker its first weights and feedback matrices."""

import math
from functools import partial

from dfa.basics.arrays import Array
from dfa.config.settings import Settings
from dfa.data.dataset import Dataset, Fingerprint
from dfa.engine.worker import Source, Worker
from dfa.errors import DfaError
from dfa.formulas.activations import reach
from dfa.network import Network, Slice
from dfa.network.initial import Draws
from dfa.rules.local import READOUT
from dfa.runs.checkpoints import Checkpoint
from dfa.runs.model_file import ModelFile, tensor_shapes
from dfa.training.aligned import aligned_feedback


def initialise(worker: Worker, settings: Settings, data: Dataset) -> None:
    """Only rank 0's data has arrays."""
    world, network = worker.world, worker.network
    feedback_seed = settings.seed if settings.feedback_seed is None else settings.feedback_seed
    low, high = reach(settings.output_activation)
    can_die = low > -math.inf and high == math.inf
    first_output = world.from_root(data.mean_target) if can_die else None
    draws = Draws(
        network,
        settings.seed,
        settings.weight_scale,
        feedback_seed,
        settings.feedback_scale,
        str(settings.initialiser),
        first_output,
    )
    model = world.attempt(partial(ModelFile, settings.init), [0]) if settings.init else None
    supplied = world.from_root(partial(_supplied, model, worker, settings)) if settings.init else []
    for name in worker.tensor_names:
        if name in supplied:
            worker.scatter(name, model)
        elif name in (*network.parameter_names(), READOUT) or settings.feedback in ("independent", "tracking"):
            worker.draw(name, draws)
        elif name != "feedback":
            mirror = partial(_mirrored, network, model or draws, settings.feedback_scale)
            worker.scatter(name, mirror if world.rank == 0 else None)
        else:
            matrices = aligned_feedback(network, model or draws, settings.feedback_scale)
            for pieces in reversed(worker.placement.layers[:-1]):
                worker.scatter(name, partial(_rows_of, next(matrices)) if world.rank == 0 else None, pieces)


def restore(worker: Worker, names: list[str], checkpoint: Checkpoint | None, fingerprint: Fingerprint) -> None:
    """Only rank 0 has the checkpoint."""

    def check() -> None:
        assert checkpoint
        saved = checkpoint.progress
        if saved.fingerprint != fingerprint.outline or saved.inputs_checksum not in (None, fingerprint.inputs):
            raise DfaError(
                "the data is not the same as when the run began, so it cannot continue. "
                "Start a new run from it with --init"
            )
        checkpoint.require(worker.network, names)

    worker.world.attempt(check, [0])
    for name in names:
        worker.scatter(name, checkpoint)


def _mirrored(network: Network, weights: Source, scale: float, name: str, piece: Slice) -> Array:
    """Feedback alignment's aligned matrix is the layer's own initial weights."""
    return scale * weights(str(network.mirrored(name, piece.layer)), piece)


def _rows_of(matrix: Array, name: str, piece: Slice) -> Array:
    return matrix[piece.start : piece.stop]


def _supplied(model: ModelFile | None, worker: Worker, settings: Settings) -> list[str]:
    assert model
    network, names = worker.network, worker.network.parameter_names()
    if settings.feedback == "supplied":
        names = [name for name in worker.tensor_names if name != READOUT]
    if READOUT in worker.tensor_names and f"layers.0.{READOUT}" in model.shapes:
        names.append(READOUT)
    model.require(tensor_shapes(network, names))
    if any(key.startswith(f"layers.{len(network.layers)}.") for key in model.shapes):
        raise DfaError(f"{model.path} has more layers than the network {network}")
    return names
