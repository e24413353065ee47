"""Lowers the primitives on images. Their patches are in `builder.py`, since they are only a view."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dfa.basics.parts import LINE, ceil_div, round_up
from dfa.devices.memory import View
from dfa.devices.ops import Op, Permute, Pool, SpreadWinners, Take, Unpool
from dfa.graph import Node
from dfa.lowering.builder import Builder, stretched
from dfa.lowering.matmuls import matmul
from dfa.lowering.memory import packed, padded

_MOST_GROUPS = 32
"""Of images that are convolved and pooled together. More would only lengthen the program."""


def pool(builder: Builder, node: Node) -> View:
    sums, out = builder.single(node.inputs[0]), builder.out(node, panels=padded(node.shape[-1]))
    winners = builder.extra(node, "winners", packed(node.shape[-1]))
    builder.add(Pool(sums, out, None, winners, node.detail, samples=_images(builder, node)), node.per_sample)
    return out


def pooled(builder: Builder, node: Node) -> View:
    (product,), channels = node.inputs, node.shape[-1]
    op, out = matmul(builder, product), builder.out(node, panels=padded(channels))
    slopes, winners = (builder.extra(node, what, packed(channels)) for what in ("slope", "winners"))
    positions, batch = product.shape[1], builder.batch
    fitting = builder.context.images_at_once(positions * round_up(channels, LINE))
    count = min(batch, fitting * ceil_div(batch, fitting * _MOST_GROUPS))
    room = builder.memory.lasting(count * positions, packed(channels))

    def operations(samples: range) -> Iterator[Op]:
        for first in range(0, len(samples), count):
            group = samples[first : first + count]
            sums = room.cut(range(len(group) * positions))
            yield replace(op, out=sums, a=builder.of_samples(op.a, group))
            slope, winner = (view and builder.of_samples(view, group) for view in (slopes, winners))
            images = stretched(group, node.shape[0])
            yield Pool(sums, builder.of_samples(out, group), slope, winner, node.detail, samples=images)

    builder.add_all(operations)
    return out


def unpool(builder: Builder, node: Node) -> View:
    (delta, winners), out = map(builder.single, node.inputs), builder.out(node, panels=packed(node.shape[-1]))
    builder.add(Unpool(out, delta, winners, node.detail, samples=_images(builder, node)), node.per_sample)
    return out


def pick(builder: Builder, node: Node) -> View:
    (source, winners), out = map(builder.single, node.inputs), builder.out(node)
    channels = builder.memory.constant(np.arange(node.shape[-1])[None])._replace(shared=True)
    builder.add(Take(out, source, winners, channels, samples=_images(builder, node)), node.per_sample)
    return out


def turned(builder: Builder, node: Node) -> View:
    channels, taps, by_neuron = node.detail
    weights = builder.matrix(node.inputs[0]).cut(stretched(channels, taps))
    out = builder.out(node, panels=padded(node.shape[-1]))
    stride = out.matrix.strips[0].stride
    if by_neuron:
        first, tap_step, neuron_step = 0, node.shape[-1] // taps, stride
    else:
        first, tap_step, neuron_step = (taps - 1) * stride, -stride, taps * stride
    for neurons in (strip.columns for strip in weights.strips()):
        start = first + neurons.start * neuron_step
        builder.add(Permute(out, weights.cut(None, neurons), taps, start, tap_step, neuron_step), per_sample=False)
    return out


def spread_winners(builder: Builder, node: Node) -> View:
    (delta, winners, weights), (window, pooling) = map(builder.single, node.inputs), node.detail
    images, out = _images(builder, node), builder.out(node)
    room = builder.memory.lasting(len(images) * math.prod(window.padded), packed(node.shape[-1]))
    op = SpreadWinners(out, room, delta, winners, weights._replace(shared=True), window, pooling, samples=images)
    builder.add(op, node.per_sample)
    return out


def _images(builder: Builder, node: Node) -> range:
    return range(node.shape[0] * builder.batch if node.per_sample else node.shape[0])
