"""The words of --layers, and the network that they build."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from dfa.errors import DfaError
from dfa.network import Layer, Network, Window

Shape = tuple[int, ...]
Builder = Callable[..., Layer]
"""builder(input shape, activation, *the pattern's numbers). A number left out is None."""


def convolution(
    shape: Shape,
    activation: str,
    channels: int,
    kernel: tuple[int, int],
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
) -> Layer:
    """On samples of shape (height, width) or (height, width, channels)."""
    if len(shape) not in (2, 3):
        raise ValueError(f"needs an image, and its input has shape {list(shape)}")
    layer = Layer(
        math.prod((*shape[2:], *kernel)), channels, activation, Window((shape[0], shape[1]), kernel, stride, padding)
    )
    check_window(layer)
    return layer


def check_window(layer: Layer) -> None:
    if window := layer.window:
        if min(layer.width, *window.image, *window.kernel, *window.stride, *window.pool) < 1 or min(window.pooled) < 1:
            raise ValueError(f"does not fit its input of {window.image[0]}×{window.image[1]}")
        if any(not 0 <= pad < size for pad, size in zip(window.padding, window.kernel, strict=True)):
            raise ValueError("has padding as large as its kernel")


def _square_convolution(
    shape: Shape, activation: str, channels: int, size: int, stride: int | None, padding: int | None
) -> Layer:
    if padding is None and size % 2 == 0:
        raise ValueError(f"cannot keep the size with an even kernel. Give its padding, as in conv{channels}x{size}p0")
    step, pad = 1 if stride is None else stride, size // 2 if padding is None else padding
    return convolution(shape, activation, channels, (size, size), (step, step), (pad, pad))


LAYERS: dict[str, Builder] = {
    r"([1-9]\d{0,6})": lambda shape, activation, width: Layer(math.prod(shape), width, activation),
    r"conv(\d{1,5})x(\d{1,3})(?:s(\d{1,3}))?(?:p(\d{1,3}))?": _square_convolution,
}
"""A regular expression for each kind of layer, with a group for each of its numbers."""
_POOL = re.compile(r"pool([1-9]\d{0,2})")


def is_pool(word: str) -> bool:
    return bool(_POOL.fullmatch(word))


def is_layer(word: str) -> bool:
    return is_pool(word) or any(re.fullmatch(pattern, word) for pattern in LAYERS)


def build_network(
    shape: Sequence[int], words: Sequence[int | str], outputs: int, activations: Sequence[str]
) -> Network:
    """`activations` has one name for all hidden layers, or one for each.

    Pooling belongs to the convolution before it.
    """
    if len(shape) == 3 and shape[0] in (1, 3) and shape[1] == shape[2] > 4 and str(words[:1]).count("conv"):
        raise DfaError(f"the images have shape {list(shape)}, and a convolution needs their channels last")
    layers: list[Layer] = []
    for word in map(str, words):
        below = layers[-1].shape if layers else tuple(shape)
        try:
            if pool := _POOL.fullmatch(word):
                if not layers or not (window := layers[-1].window) or window.pool != (1, 1):
                    raise ValueError("must follow a convolution")
                layers[-1] = replace(layers[-1], window=replace(window, pool=(int(pool[1]), int(pool[1]))))
                check_window(layers[-1])
                continue
            match, build = next(
                (found, build) for pattern, build in LAYERS.items() if (found := re.fullmatch(pattern, word))
            )
            numbers = (None if group is None else int(group) for group in match.groups())
            layers.append(build(below, activations[len(layers) % len(activations)], *numbers))
        except ValueError as error:
            raise DfaError(f"--layers: {word} {error}") from None
    return Network((*layers, Layer(math.prod(layers[-1].shape if layers else shape), outputs, None)))


def words_of(network: Network) -> tuple[int | str, ...]:
    """The --layers of a network whose kernels are square."""
    words: list[int | str] = []
    for layer in network.layers[:-1]:
        window = layer.window
        words.append(
            f"conv{layer.width}x{window.kernel[0]}s{window.stride[0]}p{window.padding[0]}" if window else layer.width
        )
        words += [f"pool{window.pool[0]}"] if window and window.pool != (1, 1) else []
    return tuple(words)
