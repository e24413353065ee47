"""Folders of images: a folder for each class, perhaps under train/ and test/."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.data.image_files import SUFFIXES, read_image
from dfa.data.samples import BYTE_TO_16_BITS, BYTES, FLOATS, LONG_INTEGERS, Samples, Splits
from dfa.data.table import tidy
from dfa.errors import DfaError

_KEPT_SIDE, _REDUCED_SIDE = 128, 32


def read_image_folder(folder: Path, shape: Sequence[int] | None, as_bytes: bool) -> Splits:
    """`shape` is (height, width), perhaps with channels.

    Without it, small images of one size keep it, and others become 32×32.
    """
    children = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    training = children.get("train") or children.get("training")
    if not training:
        return Splits(_read(folder, shape, as_bytes), None)
    train = _read(training, shape, as_bytes)
    test = next(
        (children[name] for name in ("test", "testing", "val", "valid", "validation") if name in children), None
    )
    return Splits(train, _read(test, train.inputs.shape[1:], as_bytes) if test else None)


def _read(folder: Path, shape: Sequence[int] | None, as_bytes: bool) -> Samples:
    names = sorted(
        path.relative_to(folder).parts
        for pattern in ("*", "*/**/*")
        for path in folder.glob(pattern)
        if path.suffix.lower() in SUFFIXES
    )
    names = [parts for parts in names if not any(part.startswith((".", "__MACOSX")) for part in parts)]
    if not names:
        raise DfaError(f"{folder} holds no images, IDX files, CIFAR-10 batches or x_train.npy")
    loose = [parts for parts in names if len(parts) == 1]
    if 0 < len(loose) < len(names):
        raise DfaError(f"{folder / loose[0][0]} lies outside the class folders: move it into one, or away")
    paths = [folder.joinpath(*parts) for parts in names]
    if shape is None or len(shape) == 2:
        looks = [read_image(path, None, as_bytes).pixels.shape for path in paths[:: max(1, len(paths) // 100)]]
        ((height, width, *_), _), *others = Counter(look[:2] for look in looks).most_common()
        size = shape or ((_REDUCED_SIDE,) * 2 if others or max(height, width) > _KEPT_SIDE else (height, width))
        shape = (*size, max(look[2] for look in looks))
    images, kind = _stacked(folder, paths, shape, as_bytes)
    labels = None if loose else np.array([tidy(parts[0]) for parts in names])
    return Samples(str(folder), images, labels, ["/".join(parts) for parts in names], kind)


def _stacked(folder: Path, paths: list[Path], shape: Sequence[int], as_bytes: bool) -> tuple[Array, str]:
    """The images and their kind. They stay bytes for as long as all are."""
    machine.require_memory(len(paths) * int(np.prod(shape)), str(folder), ". Lower --image-size")
    images, examples = np.zeros((len(paths), *shape), np.uint8), {}
    kinds = []
    for number, path in enumerate(paths):
        pixels, kind = read_image(path, shape, as_bytes)
        examples[kind] = path
        kinds.append(kind)
        if FLOATS in examples and len(examples) > 1 and not as_bytes:
            found = " and ".join(f"{kind} images, such as {path}," for kind, path in examples.items())
            raise DfaError(f"{folder} has {found} whose units differ. Save them all as one kind")
        if pixels.dtype != np.uint8 and images.dtype == np.uint8:
            machine.require_memory(4 * images.size, str(folder), ". Lower --image-size")
            images = images.astype(np.float32)
        images[number] = pixels
    if LONG_INTEGERS in examples:
        images[np.array(kinds) == BYTES] *= BYTE_TO_16_BITS
    return images, next(kind for kind in (FLOATS, LONG_INTEGERS, BYTES) if kind in examples)
