"""Checkpoints. Each rank writes a shard into a hidden folder, and one rename makes them all count at once."""

from __future__ import annotations

import json
import os
import re
import shutil
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.files import read_json, write_text
from dfa.engine.worker import Worker
from dfa.errors import DfaError, explain
from dfa.network import Network, Slice
from dfa.runs.folder import BEST, Row, RunFolder
from dfa.runs.model_file import stream_to_file
from dfa.runs.tensor_file import TensorFile

FORMAT_VERSION = 1
KEPT = 2
_STATE = "state.json"
_KEY = re.compile(r"layers\.(\d+)\.([a-z_][a-z0-9_]*(?:\.\d+)?)\[(\d+):(\d+)\]")


@dataclass
class Progress:
    """Where a run has got to. Nothing is in flight at a checkpoint, so with the tensors this is all of its state."""

    fingerprint: int
    inputs_checksum: int | None = None
    """These two are the data's `Fingerprint`. A checkpoint may lack the second."""
    steps: int = 0
    epoch_steps: int = 0
    """Steps done in the epoch after the last of `rows`. The next three are that epoch's so far."""
    epoch_seconds: float = 0.0
    epoch_loss: float = 0.0
    epoch_hits: float = 0.0
    rows: list[Row] = field(default_factory=list)
    diagnostics: list[Row] = field(default_factory=list)
    best_epoch: int = 0

    @property
    def epochs_begun(self) -> int:
        return len(self.rows) + 1 if self.epoch_steps else len(self.rows)


def save_checkpoint(worker: Worker, names: list[str], folder: RunFolder, progress: Progress) -> None:
    world, home = worker.world, folder.path / "checkpoints"
    staging = home / ".partial"

    def prepare() -> Path:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        (token := staging / f"token-{os.urandom(8).hex()}").touch()
        return token

    def write(rank: int, writer: int) -> None:
        network, shapes, found = worker.network, {}, []
        pieces = () if worker.placement.replica(rank) else worker.placement.pieces(rank)  # all replicas are alike
        for piece, name in product(pieces, names):
            shape, rows = network.tensor_shape(name, piece.layer), network.share(name, piece)
            if shape and rows:
                shapes[f"layers.{piece.layer}.{name}[{rows.start}:{rows.stop}]"] = (rows.width, *shape[1:])
                found.append((name, piece))
        parts = (part for name, piece in found for part in worker.collect(name, [piece], writer))
        if shapes and world.rank in (rank, writer):
            stream_to_file(worker, writer, staging / f"shard-{rank}.safetensors", shapes, parts, {}, durable=True)

    def commit() -> None:
        token.unlink()
        if progress.best_epoch:
            shutil.copyfile(folder.path / BEST, staging / BEST)
        write_text(staging / _STATE, json.dumps({"format_version": FORMAT_VERSION, **asdict(progress)}), durable=True)
        whole = _complete(folder)
        staging.rename(home / f"{1 + max((int(path.name) for path in whole), default=0):06d}")
        directory = os.open(home, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
        for path in whole[: 1 - KEPT]:
            shutil.rmtree(path)

    token = world.from_root(prepare)
    try:
        sees = world.gather_all(token.exists())
        world.attempt(lambda: write(world.rank, world.rank) if sees[world.rank] else None)
        for rank in (rank for rank, visible in enumerate(sees) if not visible):  # its host does not share the folder
            world.attempt(partial(write, rank, 0))
        world.attempt(commit, [0])
    except DfaError:
        if world.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
        raise


def _complete(folder: RunFolder) -> list[Path]:
    return sorted(
        (path for path in folder.path.glob("checkpoints/*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )


class Checkpoint:
    """Reads any neurons' rows from whichever shards hold them."""

    def __init__(self, path: Path) -> None:
        self.path, state = path, read_json(path / _STATE)
        if state.pop("format_version", None) != FORMAT_VERSION:
            raise DfaError(f"{path} needs a newer dfa")
        try:
            self.progress = Progress(**state)
        except TypeError as error:
            raise DfaError(f"{path / _STATE} is damaged: {error}") from None
        self._held: dict[tuple[int, str], list[tuple[range, TensorFile, str]]] = {}
        for file in map(TensorFile, path.glob("shard-*.safetensors")):
            for match in filter(None, map(_KEY.fullmatch, file.shapes)):
                self._held.setdefault((int(match[1]), match[2]), []).append(
                    (range(int(match[3]), int(match[4])), file, match[0])
                )

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    @staticmethod
    def latest(folder: RunFolder) -> Checkpoint | None:
        whole = _complete(folder)
        try:
            return Checkpoint(whole[-1]) if whole else None
        except (DfaError, OSError) as error:
            raise DfaError(f"{explain(error)}. Delete {whole[-1]} to go back to the checkpoint before it") from None

    def require(self, network: Network, names: list[str]) -> None:
        for index in range(len(network.layers)):
            for name in names:
                held = self._held.get((index, name), [])
                if shape := network.tensor_shape(name, index):
                    if sorted(neuron for neurons, _, _ in held for neuron in neurons) != list(range(shape[0])):
                        raise DfaError(f"{self.path} lacks some of layers.{index}.{name}: a shard is missing")
                    for neurons, file, key in held:
                        file.require({key: (len(neurons), *shape[1:])})

    def __call__(self, name: str, piece: Slice) -> Array:
        held = sorted(self._held[piece.layer, name], key=lambda entry: entry[0].start)
        spans = (
            (file, key, max(piece.start, own.start) - own.start, min(piece.stop, own.stop) - own.start)
            for own, file, key in held
        )
        return np.concatenate([file.rows(key, start, stop) for file, key, start, stop in spans if start < stop])
