"""The words of --layers, and the network that they build."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeVar

from dfa.errors import DfaError
from dfa.formulas.activations import formula_of
from dfa.graph import Shape
from dfa.graph.images import Pair, Window
from dfa.network import Network
from dfa.network import standard_blocks as standard
from dfa.network.block import Block
from dfa.network.convolution import Convolution
from dfa.network.dense import Dense
from dfa.network.own_block import OwnBlock, Parts, Style
from dfa.tracing import Tensor
from dfa.tracing.networks import avg_pool, max_pool
from dfa.tracing.operations import mean

Function = TypeVar("Function")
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


_DENSE, _CONVOLUTION = r"([1-9]\d{0,6})", r"conv(\d{1,5})x(\d{1,3})(?:s(\d{1,3}))?(?:p(\d{1,3}))?"
LAYERS: dict[str, Builder] = {
    _DENSE: lambda shape, activation, width: Dense(math.prod(shape), width, activation),
    _CONVOLUTION: _square_convolution,
}
"""A regular expression for each kind of layer, with a group for each of its numbers."""
BLOCKS: dict[str, Callable[..., object]] = {}
"""The same for users' blocks, as function(x, parts, *the pattern's numbers)."""
_COUNT = r"([1-9]\d{0,4})"
_TAKING_NORMS: dict[str, Callable[..., Tensor]] = {
    _DENSE: standard.dense,
    _CONVOLUTION: standard.convolution,
    f"res{_COUNT}": standard.residual,
    rf"resconv{_COUNT}x([1-9]\d?)(?:s([1-9]\d?))?": standard.residual_convolution,
}
_NORMS: dict[str, standard.Norm] = {"norm": standard.layer_norm, "batchnorm": standard.batch_norm}
_STANDARD: dict[str, Callable[..., object]] = {
    **_TAKING_NORMS,
    **_NORMS,
    **{
        rf"{pattern}\+{name}": partial(function, norm=norm)
        for pattern, function in _TAKING_NORMS.items()
        for name, norm in _NORMS.items()
    },
    f"embed{_COUNT}": standard.embedding,
    f"transformer{_COUNT}h{_COUNT}": standard.transformer,
}
"""A user's word comes before these."""
_POOL = re.compile(r"pool([1-9]\d{0,2})|avgpool([1-9]\d{0,2})?")


def is_pool(word: str) -> bool:
    return bool(_POOL.fullmatch(word)) and not _found(word, BLOCKS)


def is_layer(word: str) -> bool:
    return is_pool(word) or any(_found(word, table) for table in (LAYERS, BLOCKS, _STANDARD))


def build_network(
    shape: Sequence[int],
    words: Sequence[int | str],
    outputs: int,
    activations: Sequence[str],
    style: Style = Style(),  # noqa: B008
    spreads_error: bool = False,
) -> Network:
    """`activations` has one name for all hidden layers, or one for each. Pooling belongs to the block before it.

    With `spreads_error`, a flat residual stream gets a head that broadcasts the error by its input.
    """
    if len(shape) == 3 and shape[0] in (1, 3) and shape[1] == shape[2] > 4 and str(words[:1]).count("conv"):
        raise DfaError(f"the images have shape {list(shape)}, and a convolution needs their channels last")
    layers: list[Block] = []
    below = tuple(shape)
    for word, *pools in _with_their_pools(words):
        try:
            layer = _built(word, pools, below, activations[len(layers) % len(activations)], style)
            if layers and layer.input_frame and layer.input_shape != below:
                raise ValueError(f"needs an image with channels, and its input has shape {list(below)}")
            if style.vocabulary and layer.shape[:-1] != tuple(shape):
                raise ValueError(
                    "does not keep a row for each position. Start a language model with embed or transformer"
                )
            if style.vocabulary and layer.mixes_samples:
                raise ValueError("would let a position see later ones, through the batch's statistics. Use norm")
        except ValueError as error:
            raise DfaError(f"--layers: {','.join([word, *pools])} {error}") from None
        layers.append(layer)
        below = layer.shape
        style = style._replace(has_positions=style.has_positions or "positions" in layer.parameters(layer.width))
    if style.vocabulary and not layers:
        raise DfaError("--layers: a language model needs a hidden block, such as embed64")
    has_stream = len(layers) > 1 and len(below) == 1 and layers[-1].is_residual
    if style.vocabulary or (spreads_error and has_stream):
        return Network((*layers, OwnBlock.trace(partial(standard.head, outputs=outputs), "head", below, None, style)))
    return Network((*layers, Dense(math.prod(below), outputs, None, bias=style.bias)))


def _with_their_pools(words: Sequence[int | str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in map(str, words):
        if not is_pool(word):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise DfaError(f"--layers: {word} must follow a convolution, or another block")
    return groups


def _found(word: str, table: Mapping[str, Function]) -> tuple[Function, list[int | None]] | None:
    """The function for a word, and the word's numbers."""
    for pattern, function in table.items():
        if match := re.fullmatch(pattern, word):
            return function, [None if group is None else int(group) for group in match.groups()]
    return None


def _built(word: str, pools: Sequence[str], shape: Shape, activation: str, style: Style) -> Block:
    """One that ranks can slice, if there is such."""
    if (layer := _found(word, LAYERS)) and not style.vocabulary:
        builder, numbers = layer
        block = builder(shape, activation, *numbers)
        if isinstance(block, Dense | Convolution):
            block = replace(block, bias=style.bias)
        if not pools:
            return block
        if isinstance(block, Convolution) and len(pools) == 1 and pools[0].startswith("pool"):
            size = int(pools[0].removeprefix("pool"))
            return replace(block, pool=(size, size))
    found = _found(word, BLOCKS) or _found(word, _STANDARD)
    if not found:
        raise ValueError("cannot be used here, since it comes from extend.layer. Use extend.block")
    function, numbers = found

    def whole(x: Tensor, parts: Parts) -> Any:
        return reduce(_pooled, pools, function(x, parts, *numbers))

    return OwnBlock.trace(whole, ",".join([word, *pools]), shape, activation, style)


def _pooled(x: Any, word: str) -> Tensor:
    kind, _, size = word.partition("pool")
    if x.ndim != 3 and (size or x.ndim == 1):
        raise ValueError("pooling must follow a convolution, or another block that gives an image")
    if not size:
        return mean(x.reshape(-1, x.shape[-1]), axis=0)
    return avg_pool(x, int(size)) if kind == "avg" else max_pool(x, int(size))


def words_of(network: Network) -> tuple[int | str, ...]:
    return tuple(word for layer in network.layers[:-1] for word in layer.words())
