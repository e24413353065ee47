"""Gives a worker its first weights and feedback matrices."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from dfa.config.settings import Settings, flag, parsed
from dfa.config.sources import chosen
from dfa.data.dataset import Fingerprint
from dfa.data.encoding import Encoding
from dfa.devices.base import Array
from dfa.engine.worker import Worker
from dfa.errors import DfaError
from dfa.formulas.losses import LOSSES
from dfa.initial import Draws, aligned_feedback
from dfa.layers import words_of
from dfa.network import Network, Slice
from dfa.runs.checkpoints import Checkpoint
from dfa.runs.description import Description
from dfa.runs.model_file import ModelFile, tensor_shapes


def _inherited(source: str | None) -> Description | None:
    """A plain safetensors file has only tensors to pass on."""
    model = ModelFile(source) if source else None
    return model.description() if model and model.metadata.get("format") == "dfa" else None


def inherited_encoding(settings: Settings) -> Encoding | None:
    """Weights mean something only on inputs that are encoded as they were in training."""
    description = _inherited(settings.init)
    return description.encoding if description else None


def starting_settings(given: Mapping[str, Any]) -> Settings:
    """With --init, the model's own architecture is the default."""
    named = chosen(given)
    if description := _inherited(named.get("init")):
        network = description.network
        own: dict[str, object] = {"layers": words_of(network), "output_activation": description.output_activation}
        own |= {"activation": [layer.activation for layer in network.layers[:-1]] or None}
        if not description.encoding.targets.dense:
            own |= {"loss": next(name for name, loss in LOSSES.items() if loss.link == description.link)}
        for name, value in _fixed_by(description.encoding).items():
            if named.get(name, value) != value:
                raise DfaError(f"{flag(name)} cannot change with --init: the model has {value or 'none'}")
            own[name] = value
        named = parsed({name: value for name, value in own.items() if name not in named}) | named
    return Settings(**named)


def _fixed_by(encoding: Encoding) -> dict[str, object]:
    fixed: dict[str, object] = {"coding": encoding.targets.coding, "strokes": None}
    if sampler := encoding.sampler:
        fixed |= {"strokes": sampler.features, "stroke_points": sampler.points}
        fixed |= {"stroke_spacing": sampler.spacing, "stroke_grid": sampler.grid}
    return fixed


def initialise(worker: Worker, settings: Settings) -> None:
    world, network = worker.world, worker.network
    feedback_seed = settings.seed if settings.feedback_seed is None else settings.feedback_seed
    draws = Draws(
        network, settings.seed, settings.weight_scale, feedback_seed, settings.feedback_scale, str(settings.initialiser)
    )
    model = world.attempt(partial(ModelFile, settings.init), [0]) if settings.init else None
    supplied = world.from_root(partial(_supplied, model, network, worker.tensor_names)) if settings.init else []
    for name in worker.tensor_names:
        if name in supplied:
            worker.scatter(name, model)
        elif name != "feedback" or settings.feedback == "independent":
            worker.draw(name, draws)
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


def _rows_of(matrix: Array, name: str, piece: Slice) -> Array:
    return matrix[piece.start : piece.stop]


def _supplied(model: ModelFile | None, network: Network, wanted: list[str]) -> list[str]:
    assert model
    names = [
        name for name in wanted if name in ("weight", "bias") or any(key.endswith(f".{name}") for key in model.shapes)
    ]
    model.require(tensor_shapes(network, names))
    if f"layers.{len(network.layers)}.weight" in model.shapes:
        raise DfaError(f"{model.path} has more layers than the network {network}")
    return names
