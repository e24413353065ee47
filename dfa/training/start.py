"""Gives a worker its first weights and feedback matrices."""

from functools import partial

from dfa.config.settings import Settings
from dfa.devices.base import Array
from dfa.engine.worker import Worker
from dfa.errors import DfaError
from dfa.initial import Draws, aligned_feedback
from dfa.network import Network, Slice
from dfa.runs.model_file import ModelFile, tensor_shapes


def initialise(worker: Worker, settings: Settings, model: ModelFile | None) -> None:
    """Only rank 0 has the model file, if there is one."""
    world, network = worker.world, worker.network
    feedback_seed = settings.seed if settings.feedback_seed is None else settings.feedback_seed
    draws = Draws(network, settings.seed, settings.weight_scale, feedback_seed, settings.feedback_scale)
    supplied = world.from_root(partial(_supplied, model, network, worker.tensor_names)) if settings.init else []
    for name in worker.tensor_names:
        if name in supplied:
            worker.scatter(name, model)
        elif name != "feedback" or settings.feedback == "independent":
            worker.draw(name, draws)
        else:
            matrices = aligned_feedback(network, model or draws, settings.feedback_scale)
            for layer in reversed(range(network.last)):
                worker.scatter(name, partial(_rows_of, next(matrices)) if world.rank == 0 else None, [layer])


def _rows_of(matrix: Array, name: str, piece: Slice) -> Array:
    return matrix[piece.start : piece.stop]


def _supplied(model: ModelFile | None, network: Network, wanted: list[str]) -> list[str]:
    assert model
    names = [name for name in wanted if name != "feedback" or any(key.endswith(".feedback") for key in model.shapes)]
    model.require(tensor_shapes(network, names))
    if f"layers.{len(network.layers)}.weight" in model.shapes:
        raise DfaError(f"{model.path} has more layers than the network {network}")
    return names
