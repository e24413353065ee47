"""The words of --layers, and the network that they build."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from dfa.errors import DfaError
from dfa.formulas.activations import formula_of
from dfa.graph import Shape
from dfa.graph.images import Pair, Window
from dfa.network import Network
from dfa.network.block import Block
from dfa.network.convolution import Convolution
from dfa.network.dense import Dense
from dfa.network.own_block import OwnBlock

Builder = Callable[..., Block]
"""builder(input shape, activation, *the pattern's numbers). A number left out is None."""


def convolution(
    shape: Shape, activation: str, channels: int, kernel: Pair, stride: Pair = (1, 1), padding: Pair = (0, 0)
) -> Block:
    """On samples of shape (height, width) or (height, width, channels)."""
    if len(shape) not in (2, 3):
        raise ValueError(f"needs an image, and its input has shape {list(shape)}")
    window = Window((shape[0], shape[1]), *((down, across) for down, across in (kernel, stride, padding)))
    return Convolution(math.prod(shape[2:]) * window.taps, channels, activation, formula_of(activation), window)


def _square_convolution(
    shape: Shape, activation: str, channels: int, size: int, stride: int | None, padding: int | None
) -> Block:
    if padding is None and size % 2 == 0:
        raise ValueError(f"cannot keep the size with an even kernel. Give its padding, as in conv{channels}x{size}p0")
    step, pad = 1 if stride is None else stride, size // 2 if padding is None else padding
    return convolution(shape, activation, channels, (size, size), (step, step), (pad, pad))


LAYERS: dict[str, Builder] = {
    r"([1-9]\d{0,6})": lambda shape, activation, width: Dense(math.prod(shape), width, activation),
    r"conv(\d{1,5})x(\d{1,3})(?:s(\d{1,3}))?(?:p(\d{1,3}))?": _square_convolution,
}
"""A regular expression for each kind of layer, with a group for each of its numbers."""
BLOCKS: dict[str, Callable[..., object]] = {}
"""The same for users' blocks, as function(x, parts, *the pattern's numbers)."""
_POOL = re.compile(r"pool([1-9]\d{0,2})")


def is_pool(word: str) -> bool:
    return bool(_POOL.fullmatch(word))


def is_layer(word: str) -> bool:
    return is_pool(word) or any(re.fullmatch(pattern, word) for pattern in (*LAYERS, *BLOCKS))


def build_network(
    shape: Sequence[int], words: Sequence[int | str], outputs: int, activations: Sequence[str]
) -> Network:
    """`activations` has one name for all hidden layers, or one for each.

    Pooling belongs to the convolution before it.
    """
    if len(shape) == 3 and shape[0] in (1, 3) and shape[1] == shape[2] > 4 and str(words[:1]).count("conv"):
        raise DfaError(f"the images have shape {list(shape)}, and a convolution needs their channels last")
    layers: list[Block] = []
    for word in map(str, words):
        try:
            if pool := _POOL.fullmatch(word):
                layers[-1] = _pooled(layers[-1] if layers else None, int(pool[1]))
                continue
            below = layers[-1].shape if layers else tuple(shape)
            layer = _built(word, below, activations[len(layers) % len(activations)])
            if layers and layer.input_frame and layer.input_shape != below:
                raise ValueError(f"needs an image with channels, and its input has shape {list(below)}")
            layers.append(layer)
        except ValueError as error:
            raise DfaError(f"--layers: {word} {error}") from None
    return Network((*layers, Dense(math.prod(layers[-1].shape if layers else shape), outputs, None)))


def _pooled(layer: Block | None, size: int) -> Block:
    if not isinstance(layer, Convolution) or layer.pool != (1, 1):
        raise ValueError("must follow a convolution")
    return replace(layer, pool=(size, size))


def _built(word: str, shape: Shape, activation: str) -> Block:
    pattern, match = next((each, found) for each in (*LAYERS, *BLOCKS) if (found := re.fullmatch(each, word)))
    numbers = [None if group is None else int(group) for group in match.groups()]
    if pattern in LAYERS:
        return LAYERS[pattern](shape, activation, *numbers)
    return OwnBlock.trace(BLOCKS[pattern], word, shape, activation, *numbers)


def words_of(network: Network) -> tuple[int | str, ...]:
    return tuple(word for layer in network.layers[:-1] for word in layer.words())
