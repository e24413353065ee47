"""A plugin with blocks that, between them, reach every primitive and every way of lowering one."""

import numpy as np

from dfa import tensor
from dfa.extend import Rule, block, rule


@block(r"plain(\d+)")
def plain(x, parts, width):
    return parts.activation(x.reshape(-1) @ parts.parameter("weight", (x.size, width)) + parts.parameter("bias", width))


@block(r"torchlike(\d+)")
def torchlike(x, parts, width):
    return tensor.relu(x.reshape(-1) @ parts.parameter("weight", (width, x.size)).T + parts.parameter("bias", width))


def normalised(x, parts):
    centred = x - x.mean(axis=-1, keepdims=True)
    return (
        centred / tensor.sqrt((centred**2).mean(axis=-1, keepdims=True) + 0.1) * parts.parameter("gain", x.shape[-1], 1)
    )


@block(r"residual(\d+)")
def residual(x, parts, width):
    a = normalised(x, parts) @ parts.parameter("up", (x.shape[-1], width)) + parts.parameter("bias", width)
    return x + (a * tensor.sigmoid(1.7 * a)) @ parts.parameter("down", (width, x.shape[-1]))


@block(r"gated(\d+)")
def gated(x, parts, width):
    both = x @ parts.parameter("both", (x.shape[-1], 2 * width))
    return tensor.tanh(both[..., :width]) * both[..., width:] * parts.parameter("scale", 1, mean=0.9)


@block(r"tied(\d+)")
def tied(x, parts, width):
    weights = parts.parameter("shared", (x.shape[-1], width))
    return tensor.tanh(tensor.tanh(x @ weights) @ weights.T)


@block(r"factored(\d+)")
def factored(x, parts, width):
    mask = np.arange(x.shape[-1] * width).reshape(-1, width) % 3 > 0
    weights = parts.parameter("left", (x.shape[-1], 2)) @ parts.parameter("right", (2, width)) * mask
    return tensor.concatenate([tensor.tanh(x @ weights), x.max(axis=-1, keepdims=True)], axis=-1)


@block(r"tokens(\d+)x(\d+)")
def tokens(x, parts, count, width):
    """An embedding of each input's sign comes along."""
    rows = x.reshape(count, -1)
    embedded = parts.parameter("table", (2, width))[(rows[:, 0] > 0) * 1]
    return (
        rows @ parts.parameter("weight", (rows.shape[1], width)) + parts.parameter("places", (count, width)) + embedded
    )


@block(r"attention(\d+)")
def attention(x, parts, heads):
    count, width = x.shape
    q, k, v = (
        (x @ parts.parameter(name, (width, width))).reshape(count, heads, -1).transpose(1, 0, 2) for name in "qkv"
    )
    scores = tensor.where(np.tri(count), q @ k.transpose(0, 2, 1), -np.inf)
    return x + (tensor.softmax(scores) @ v).transpose(1, 0, 2).reshape(count, width)


@block(r"mixer")
def mixer(x, parts):
    return tensor.tanh(x.T @ parts.parameter("across", (len(x), len(x)))).T


@block(r"twoconv(\d+)")
def twoconv(x, parts, channels):
    first = tensor.tanh(tensor.conv2d(x, parts.parameter("first", (channels, x.shape[2], 3, 3)), padding=1))
    second = tensor.conv2d(first, parts.parameter("second", (channels, channels, 2, 3)), padding=(1, 1))
    return tensor.max_pool(tensor.tanh(second + parts.parameter("bias", channels)))


@block(r"leftwards(\d+)")
def leftwards(x, parts, width):
    return tensor.sqrt(tensor.relu(parts.parameter("weight", (width, len(x))) @ x))


@block(r"binary(\d+)")
def binary(x, parts, width):
    """No gradient passes through it."""
    return (x > 0) @ parts.parameter("weight", (x.shape[-1], width))


@block(r"smooth")
def smooth(x, parts):
    """It has no parameters."""
    return tensor.max_pool(x, 2, stride=1) + tensor.max_pool(x, (2, 2), (1, 1)).mean(axis=(0, 1))


@block(r"thinned(\d+)")
def thinned(x, parts, width):
    return tensor.dropout(tensor.tanh(x @ parts.parameter("weight", (len(x), width))), 0.5)


rule("squashed", Rule(cotangent=lambda given: tensor.tanh(20 * (given.feedback @ given.error)) / 20))
