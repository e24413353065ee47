"""CIFAR-10's binary batches: a label byte, then 32×32 bytes each of red, green and blue."""

from pathlib import Path

import numpy as np

from dfa.basics import machine
from dfa.data.samples import Samples, Splits
from dfa.errors import DfaError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_RECORD = 1 + 3 * 32 * 32


def cifar_folder(folder: Path) -> Path | None:
    for candidate in folder, folder / "cifar-10-batches-bin", folder / "cifar-10-batches-py":
        if any((candidate / name).is_file() for name in ("data_batch_1.bin", "test_batch.bin")):
            return candidate
        if (candidate / "data_batch_1").is_file():
            raise DfaError(
                f"{candidate} holds pickles, which can run code and are never loaded. "
                "Use CIFAR-10's binary version, or --data cifar10"
            )
    return None


def read_cifar(folder: Path) -> Splits:
    return Splits(*(_read(sorted(folder.glob(pattern))) for pattern in ("data_batch_*.bin", "test_batch.bin")))


def _read(paths: list[Path]) -> Samples | None:
    if not paths:
        return None
    machine.require_memory(2 * sum(path.stat().st_size for path in paths), str(paths[0].parent))
    batches = [np.fromfile(path, np.uint8) for path in paths]
    for path, batch in zip(paths, batches, strict=True):
        if not len(batch) or len(batch) % _RECORD or batch[::_RECORD].max() >= len(CLASSES):
            raise DfaError(
                f"{path} is damaged: it must be records of {_RECORD} bytes, each starting with a label below 10"
            )
    labels = np.concatenate([batch[::_RECORD] for batch in batches])
    images, start = np.empty((len(labels), 32, 32, 3), np.uint8), 0
    while batches:
        records = batches.pop(0).reshape(-1, _RECORD)
        images[start : start + len(records)] = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        start += len(records)
    return Samples(str(paths[0].parent), images, np.array(CLASSES)[labels])
