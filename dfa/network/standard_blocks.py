"""Residual, normalising and transformer blocks. They are written as a user's would be, and saved as graphs too."""

import math
from collections.abc import Callable

import numpy as np

from dfa.graph import modes
from dfa.network.own_block import Parts
from dfa.tracing import Tensor
from dfa.tracing.attention import attention
from dfa.tracing.networks import EPSILON, conv2d, dropout, normalise

Norm = Callable[[Tensor, Parts, str], Tensor]
_EMBEDDING_DEVIATION = 1.0
_WIDENING = 4
"""Of a transformer's hidden layer."""


def linear(x: Tensor, parts: Parts, name: str, width: int, deviation: float | None = None) -> Tensor:
    """Along the last axis. `name` starts its parameters' names."""
    weight = parts.parameter(f"{name}weight", (width, x.shape[-1]), deviation=deviation)
    return _biased(x @ weight.T, parts, name)


def convolved(
    x: Tensor,
    parts: Parts,
    name: str,
    channels: int,
    size: int,
    stride: int = 1,
    padding: int | None = None,
    deviation: float | None = None,
) -> Tensor:
    if x.ndim not in (2, 3):
        raise ValueError("needs an image")
    if padding is None and size % 2 == 0:
        raise ValueError("cannot keep the size with an even kernel")
    image = x.reshape(*x.shape[:2], -1)
    weight = parts.parameter(f"{name}weight", (channels, image.shape[2], size, size), deviation=deviation)
    return _biased(conv2d(image, weight, stride, size // 2 if padding is None else padding), parts, name)


def layer_norm(x: Tensor, parts: Parts, name: str = "") -> Tensor:
    return _biased(normalise(x) * parts.parameter(f"{name}gain", x.shape[-1], mean=1), parts, name)


def batch_norm(x: Tensor, parts: Parts, name: str = "") -> Tensor:
    width = x.shape[-1]

    def statistic(values: Tensor, running: Tensor) -> Tensor:
        of_batch = modes.batch_mean(values.reshape(-1, width).mean(axis=0).node)
        return Tensor(modes.statistic(of_batch, running.node))

    centred = x - statistic(x, parts.parameter(f"{name}mean", width))
    variance = statistic(centred * centred, parts.parameter(f"{name}variance", width, mean=1))
    gain = parts.parameter(f"{name}gain", width, mean=1)
    return _biased(centred * (gain * (variance + EPSILON) ** -0.5), parts, name)


def no_norm(x: Tensor, parts: Parts, name: str = "") -> Tensor:
    return x


def dense(x: Tensor, parts: Parts, width: int, *, norm: Norm = no_norm) -> Tensor:
    return parts.activation(norm(linear(_rows(x, parts), parts, "", width), parts, "norm_"))


def convolution(
    x: Tensor, parts: Parts, channels: int, size: int, stride: int | None, padding: int | None, *, norm: Norm = no_norm
) -> Tensor:
    return parts.activation(norm(convolved(x, parts, "", channels, size, stride or 1, padding), parts, "norm_"))


def residual(x: Tensor, parts: Parts, width: int, *, norm: Norm = no_norm) -> Tensor:
    """The branch starts at zero, so a network of any depth starts out as a shallow one.

    It reads the stream normalised. Otherwise the blocks' gains multiply, and under direct feedback they explode.
    """
    x = _rows(x, parts)
    stream = x if x.shape[-1] == width else linear(x, parts, "entry_", width)
    hidden = parts.activation(norm(linear(normalise(stream), parts, "up_", width), parts, "norm_"))
    return stream + linear(hidden, parts, "down_", width, deviation=0)


def residual_convolution(
    x: Tensor, parts: Parts, channels: int, size: int, stride: int | None, *, norm: Norm = no_norm
) -> Tensor:
    hidden = parts.activation(norm(convolved(x, parts, "up_", channels, size, stride or 1), parts, "norm_"))
    stream = x if x.shape == hidden.shape else convolved(x, parts, "entry_", channels, 1, stride or 1)
    return stream + convolved(hidden, parts, "down_", channels, size, deviation=0)


def embedding(x: Tensor, parts: Parts, width: int) -> Tensor:
    """Of each token, and of its position."""
    if not parts.style.vocabulary or x.ndim != 1:
        raise ValueError("must be the first block of a language model")
    is_token = x[:, None] == np.arange(parts.style.vocabulary)
    table = parts.parameter("tokens", (parts.style.vocabulary, width), deviation=_EMBEDDING_DEVIATION)
    return _placed(is_token @ table, parts)


def transformer(x: Tensor, parts: Parts, width: int, heads: int) -> Tensor:
    """Pre-norm. It is causal in a language model. Elsewhere each row or pixel of its input is a token."""
    if width % heads:
        raise ValueError(f"cannot share a width of {width} among {heads} heads")
    x = _tokens(x, parts, width)
    packed = linear(layer_norm(x, parts, "attention_norm_"), parts, "attention_", 3 * width)
    mixed = attention(packed, heads, causal=parts.style.vocabulary > 0)
    x = x + _dropped(linear(mixed, parts, "mixing_", width, deviation=0), parts)
    hidden = parts.activation(linear(layer_norm(x, parts, "norm_"), parts, "up_", _WIDENING * width))
    return x + _dropped(linear(hidden, parts, "down_", width, deviation=0), parts)


def head(x: Tensor, parts: Parts, outputs: int) -> Tensor:
    """An output layer that one rank keeps whole, so that it can broadcast the error by its input."""
    return linear(layer_norm(x, parts, "norm_") if parts.style.vocabulary else x, parts, "", outputs)


def _tokens(x: Tensor, parts: Parts, width: int) -> Tensor:
    if x.ndim == 1 and parts.style.vocabulary:
        return embedding(x, parts, width)
    if x.ndim == 1:
        raise ValueError("needs a sequence or an image. For text, say --task language")
    rows = x.reshape(math.prod(x.shape[:-1]), -1)
    tokens = rows if x.shape[-1] == width else linear(rows, parts, "entry_", width)
    return tokens if parts.style.has_positions else _placed(tokens, parts)


def _placed(tokens: Tensor, parts: Parts) -> Tensor:
    return tokens + parts.parameter("positions", tokens.shape, deviation=_EMBEDDING_DEVIATION)


def _rows(x: Tensor, parts: Parts) -> Tensor:
    """A language model's positions stay apart, since none may see a later one."""
    return x if parts.style.vocabulary else x.reshape(-1)


def _biased(x: Tensor, parts: Parts, name: str) -> Tensor:
    return x + parts.parameter(f"{name}bias", x.shape[-1]) if parts.style.bias else x


def _dropped(x: Tensor, parts: Parts) -> Tensor:
    return dropout(x, parts.style.dropout) if parts.style.dropout else x
