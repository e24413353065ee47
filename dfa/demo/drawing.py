"""Turns a drawing into a model's input."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from dfa.basics.arrays import Array
from dfa.data.encoding import Encoding
from dfa.errors import DfaError

_SIDE, _BOX, _PEN = 28, 20, 2.5  # MNIST's image, the box that its digits were fitted to, and their usual line width
_FINE = 8


def drawing_kind(encoding: Encoding) -> str:
    if encoding.targets.labels and encoding.sampler:
        return "gesture"
    if encoding.targets.labels and _digit_side(encoding):
        return "digit"
    raise DfaError(
        "the page needs a classifier of --strokes or of small square grey images, "
        f"and this model takes {encoding.shape}"
    )


def model_input(encoding: Encoding, strokes: Sequence[Array]) -> Array:
    """Each stroke is rows of (t, x, y). A gesture is the last of them."""
    if encoding.sampler:
        return encoding.sampler(strokes[-1])[None]
    side = _digit_side(encoding)
    image = np.asarray(digit_image(strokes).resize((side, side), Image.Resampling.BOX))
    # A model whose pixels were not bytes had them between 0 and 1.
    return (image if max(encoding.scale) < 0.1 else image / 255).reshape(1, *encoding.shape)


def digit_image(strokes: Sequence[Array]) -> Image.Image:
    """As MNIST was made: scaled to fit 20×20, then placed in 28×28 with its centre of mass in the middle."""
    points = np.concatenate(strokes)[:, 1:]
    low, high, pen = points.min(axis=0), points.max(axis=0), _PEN * _FINE
    scale = (_BOX - _PEN) * _FINE / max((high - low).max(), 1e-9)
    image = Image.new("L", (2 * _SIDE * _FINE,) * 2)
    draw = ImageDraw.Draw(image)
    for stroke in strokes:
        path = [(x, y) for x, y in ((stroke[:, 1:] - (low + high) / 2) * scale + _SIDE * _FINE).tolist()]
        draw.line(path, fill=255, width=round(pen))
        for x, y in path:
            draw.ellipse((x - pen / 2, y - pen / 2, x + pen / 2, y + pen / 2), fill=255)
    top, left = (round(axis.mean()) - _SIDE * _FINE // 2 for axis in np.nonzero(np.asarray(image)))
    return image.crop((left, top, left + _SIDE * _FINE, top + _SIDE * _FINE)).reduce(_FINE)


def _digit_side(encoding: Encoding) -> int:
    side = round(encoding.features**0.5)
    square = encoding.shape in ([side, side], [side, side, 1]) or encoding.shape in ([196], [784])
    return side if square and 8 <= side <= 64 else 0
