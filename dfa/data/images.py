"""Folders of images: a folder for each class, perhaps under train/ and test/."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dfa import machine
from dfa.data.samples import Array, Samples, Splits
from dfa.data.table import tidy
from dfa.errors import DfaError

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_KEPT_SIDE, _REDUCED_SIDE = 128, 32


def read_image_folder(folder: Path, shape: Sequence[int] | None) -> Splits:
    """`shape` is (height, width), perhaps with channels.

    Without it, small images of one size keep it, and others become 32×32.
    """
    children = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    training = children.get("train") or children.get("training")
    if not training:
        return Splits(_read(folder, shape), None)
    train = _read(training, shape)
    test = next(
        (children[name] for name in ("test", "testing", "val", "valid", "validation") if name in children), None
    )
    return Splits(train, _read(test, train.inputs.shape[1:]) if test else None)


def _read(folder: Path, shape: Sequence[int] | None) -> Samples:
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
        looks = [read_image(path, None).shape for path in paths[:: max(1, len(paths) // 100)]]
        ((height, width, *_), _), *others = Counter(look[:2] for look in looks).most_common()
        size = shape or ((_REDUCED_SIDE,) * 2 if others or max(height, width) > _KEPT_SIDE else (height, width))
        shape = (*size, max(look[2] for look in looks))
    machine.require_memory(len(paths) * int(np.prod(shape)), str(folder), ". Lower --image-size")
    images = np.empty((len(paths), *shape), np.uint8)
    for image, path in zip(images, paths, strict=True):
        image[:] = read_image(path, shape)
    labels = None if loose else np.array([tidy(parts[0]) for parts in names])
    return Samples(str(folder), images, labels, ["/".join(parts) for parts in names])


def read_image(path: Path, shape: Sequence[int] | None) -> Array:
    """Upright, with anything transparent on white, as [height, width, channels]."""
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as file,
        ):
            image: Image.Image = ImageOps.exif_transpose(file)
            grey = shape[2] == 1 if shape else image.mode in ("1", "L", "LA", "I", "I;16")
            if image.mode.startswith("I"):  # converting would clip 16 bits to 8, not scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if grey else "RGB")
            return np.atleast_3d(np.asarray(image.resize((shape[1], shape[0])) if shape else image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DfaError(f"{path} cannot be read as an image: {error}") from None
