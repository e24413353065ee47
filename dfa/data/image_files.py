"""One image file's pixels, with all of their bits."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from dfa.basics.arrays import Array
from dfa.data.samples import BYTES, FLOATS, LONG_INTEGERS
from dfa.errors import DfaError

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_BITS_TAG, _PNG_BITS_AT = 258, 24
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow makes colours grey


class Picture(NamedTuple):
    pixels: Array
    """[height, width, channels]."""
    kind: str


def read_image(path: Path, shape: Sequence[int] | None, as_bytes: bool) -> Picture:
    """Upright, with anything transparent on white. `as_bytes` keeps only the high byte of a deep image."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            return _read_bytes(path, shape) if as_bytes else _read(path, shape)
    except (
        OSError,
        ValueError,
        SyntaxError,
        RuntimeError,
        LookupError,
        Image.DecompressionBombError,
        Image.DecompressionBombWarning,
    ) as error:
        raise DfaError(f"{path} cannot be read as an image: {error}") from None


def _read(path: Path, shape: Sequence[int] | None) -> Picture:
    try:
        file = Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        if path.suffix.lower() not in (".tif", ".tiff"):
            raise
        return _deep(*_tiff(path), shape)
    with file:
        # Pillow holds one deep channel. Of several it keeps only the high bytes, and it has no unsigned 32 bits.
        if file.mode == "F" or file.mode.startswith("I;16") or (file.mode == "I" and file.format != "TIFF"):
            return _deep(np.asarray(ImageOps.exif_transpose(file)), False, shape)
        if file.format == "TIFF" and np.max(file.getexif().get(_BITS_TAG, 1)) > 8:
            return _deep(*_tiff(path), shape)
        if file.format == "PNG" and _png_bits(path) > 8:
            import imagecodecs

            values = imagecodecs.png_decode(path.read_bytes())
            return _deep(values, values.shape[-1] != 3, shape)
        return Picture(_bytes(ImageOps.exif_transpose(file), shape), BYTES)


def _read_bytes(path: Path, shape: Sequence[int] | None) -> Picture:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            return Picture(_bytes(ImageOps.exif_transpose(file), shape), FLOATS if file.mode == "F" else BYTES)
    except UnidentifiedImageError:
        pixels, kind = _read(path, shape)
        return Picture(pixels // 256, BYTES) if kind == LONG_INTEGERS else Picture(pixels, kind)


def _png_bits(path: Path) -> int:
    with path.open("rb") as file:
        return file.read(_PNG_BITS_AT + 1)[-1]


def _tiff(path: Path) -> tuple[Array, bool]:
    """The first page's values, and whether their last channel is opacity."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if math.prod(page.shape) > 4 * (Image.MAX_IMAGE_PIXELS or math.inf):
            raise ValueError(f"its shape, {page.shape}, is too large")
        values = page.asarray()
        channels_last = np.moveaxis(values, 0, -1) if page.axes == "SYX" else values
        return channels_last, tuple(page.extrasamples) in ((1,), (2,))


def _bytes(image: Image.Image, shape: Sequence[int] | None) -> Array:
    if shape and shape[2] not in (1, 3):
        raise ValueError(f"it is an ordinary picture, and {shape[2]} channels are needed")
    grey = shape[2] == 1 if shape else image.mode in ("1", "L", "LA", "I", "I;16")
    if image.mode.startswith("I"):  # converting would clip 16 bits to 8, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    return np.atleast_3d(np.asarray(image.resize((shape[1], shape[0])) if shape else image))


def _deep(values: Array, has_opacity: bool, shape: Sequence[int] | None) -> Picture:
    if values.dtype.kind not in "uif" or values.ndim > 3 or not values.size:
        raise ValueError(f"it holds {values.dtype} values of shape {values.shape}")
    pixels: Array = np.atleast_3d(values).astype(np.float32)
    kind = FLOATS
    if not np.isfinite(pixels).all():
        raise ValueError("it holds NaN or infinity")
    if values.dtype.kind != "f":
        kind = BYTES if values.itemsize == 1 else LONG_INTEGERS
    if has_opacity:
        white = 1.0 if kind == FLOATS else float(np.iinfo(values.dtype).max)
        opacity = pixels[..., -1:] / white
        pixels = pixels[..., :-1] * opacity + white * (1 - opacity)
    if shape:
        pixels = _with_channels(pixels, shape[2])
        planes = [Image.fromarray(plane).resize((shape[1], shape[0])) for plane in np.moveaxis(pixels, -1, 0)]
        pixels = np.stack(list(map(np.asarray, planes)), axis=-1)
    return Picture(pixels, kind)


def _with_channels(pixels: Array, channels: int) -> Array:
    own = pixels.shape[2]
    if own == channels:
        return pixels
    if own == 1:
        return np.repeat(pixels, channels, axis=2)
    if (own, channels) == (3, 1):
        return np.asarray(pixels @ _LUMA)[..., None]
    raise ValueError(f"it has {own} channels, and {channels} are needed")
