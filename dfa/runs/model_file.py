"""The model file: a network's tensors, with its architecture and encoding in the metadata."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from dfa.data.encoding import Encoding
from dfa.devices.base import Array
from dfa.engine.worker import Worker
from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS
from dfa.formulas.losses import LOSSES
from dfa.network import Layer, Network, Slice
from dfa.runs.folder import MODEL
from dfa.runs.tensor_file import TensorFile, write_tensors

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Description:
    """All of a model but its tensors."""

    network: Network
    encoding: Encoding
    loss: str
    precision: str

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {
            "format": "dfa",
            "format_version": str(FORMAT_VERSION),
            "architecture": json.dumps([asdict(layer) for layer in self.network.layers]),
            "encoding": json.dumps(vars(self.encoding)),
            "loss": self.loss,
            "precision": self.precision,
        }


def tensor_shapes(network: Network, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return {
        f"layers.{index}.{name}": shape
        for index, layer in enumerate(network.layers)
        for name in names
        if (shape := network.tensor_shape(name, index))
    }


def save_model(worker: Worker, description: Description, path: Path, durable: bool = False) -> None:
    """Every rank streams its slices to rank 0, which writes them as they come."""
    shapes = tensor_shapes(worker.network, worker.tensor_names)
    keys = (name.split(".") for name in shapes)
    parts = (part for _, layer, name in keys for part in worker.collect(name, int(layer)))

    def stream() -> None:
        try:
            if worker.world.rank == 0:
                write_tensors(path, shapes, worker.device.dtype, description.metadata, parts, durable)
        finally:
            deque(parts, maxlen=0)  # even when the disk is full, the other ranks must finish sending

    worker.world.attempt(stream)


class ModelFile(TensorFile):
    def __init__(self, source: str | Path) -> None:
        """`source` is a model file or a run folder."""
        path = Path(source).expanduser()
        super().__init__(path / MODEL if path.is_dir() else path)

    def __call__(self, name: str, piece: Slice) -> Array:
        return self.rows(f"layers.{piece.layer}.{name}", piece.start, piece.stop)

    @property
    def described(self) -> bool:
        return self.metadata.get("format") == "dfa"

    def description(self) -> Description:
        if not self.described:
            raise DfaError(f"{self.path} was not saved by dfa, so it does not say how to use its tensors")
        try:
            if (version := int(self.metadata["format_version"])) > FORMAT_VERSION:
                raise DfaError(f"{self.path} has format version {version}: open it with a newer dfa")
            network = Network(tuple(Layer(**layer) for layer in json.loads(self.metadata["architecture"])))
            encoding = Encoding(**json.loads(self.metadata["encoding"]))
            description = Description(network, encoding, self.metadata["loss"], self.metadata["precision"])
            _check(description)
        except (KeyError, ValueError, TypeError, IndexError) as error:
            raise DfaError(f"{self.path} has damaged metadata: {error!r}") from None
        self.require(tensor_shapes(network, ["weight", "bias"]))
        return description


def _check(description: Description) -> None:
    network, encoding = description.network, description.encoding
    widths = [encoding.features, *(layer.width for layer in network.layers)]
    if [layer.inputs for layer in network.layers] != widths[:-1] or widths[-1] != encoding.outputs or min(widths) < 1:
        raise ValueError("the layers do not fit each other or the encoding")
    if unknown := {layer.activation for layer in network.layers[:-1]} - ACTIVATIONS.keys():
        raise ValueError(f"unknown activation {unknown.pop()}")
    if description.precision not in ("float32", "float64") or description.loss not in LOSSES:
        raise ValueError("unknown precision or loss")
    if encoding.scaling.astype(float).shape != (2, encoding.features):
        raise ValueError("the scaling does not fit the inputs")
