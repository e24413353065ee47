"""The model file: a network's tensors, with its description in the metadata."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from dfa.basics.arrays import Array
from dfa.engine.worker import Worker
from dfa.network import Network, Slice
from dfa.runs.description import Description
from dfa.runs.folder import MODEL
from dfa.runs.tensor_file import Shapes, TensorFile, write_tensors


def tensor_shapes(network: Network, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return {
        f"layers.{index}.{name}": shape
        for index in range(len(network.layers))
        for name in names
        if (shape := network.tensor_shape(name, index))
    }


def stream_to_file(
    worker: Worker,
    writer: int,
    path: Path,
    shapes: Shapes,
    parts: Iterable[Array],
    metadata: dict[str, str],
    durable: bool,
) -> None:
    try:
        if worker.world.rank == writer:
            write_tensors(path, shapes, worker.device.dtype, metadata, parts, durable)
    finally:
        deque(parts, maxlen=0)  # even when the disk is full, the other ranks must finish sending


def save_model(worker: Worker, description: Description, path: Path, durable: bool = False) -> None:
    """Every rank streams its slices to rank 0, which writes them as they come."""
    shapes = tensor_shapes(worker.network, worker.tensor_names)
    keys = (name.split(".") for name in shapes)
    parts = (part for _, layer, name in keys for part in worker.collect(name, worker.placement.layers[int(layer)]))
    worker.world.attempt(lambda: stream_to_file(worker, 0, path, shapes, parts, description.metadata, durable))


class ModelFile(TensorFile):
    def __init__(self, source: str | Path) -> None:
        """`source` is a model file or a run folder."""
        path = Path(source).expanduser()
        super().__init__(path / MODEL if path.is_dir() else path)

    def __call__(self, name: str, piece: Slice) -> Array:
        return self.rows(f"layers.{piece.layer}.{name}", piece.start, piece.stop)

    def description(self) -> Description:
        description = Description.parse(self.metadata, self.path)
        self.require(tensor_shapes(description.network, description.network.parameter_names()))
        return description
