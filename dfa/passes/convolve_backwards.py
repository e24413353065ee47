"""The gradient by a convolution's input is a convolution too: of δ, spread out by the stride, with the kernel
turned half a turn. So no patch of it is ever stored. After pooling, a device may spread just the winners' δ instead.
A stride makes most of that spread-out δ zeros, so a device that scatters quickly adds up the patches after all.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dfa import graph
from dfa.basics.parts import LINE, round_up
from dfa.graph import Node, images
from dfa.graph.rewriting import beneath, is_matmul, substituted
from dfa.passes.options import Options
from dfa.passes.skip_losers import FEWEST_LOSERS


class Turning(NamedTuple):
    """The detail of a "turned" node, whose input has a row for each (channel, tap), and a column for each neuron."""

    channels: range
    """Those that it keeps."""
    taps: int
    by_neuron: bool
    """Whether the result has a row for each neuron, with its kernel along it as an image.

    Otherwise it has a row for each neuron and tap, the last tap first, and a column for each channel.
    """


def convolve_backwards(outputs: Sequence[Node], options: Options) -> list[Node]:
    replacements = {}
    for node in graph.ordered(outputs):
        # A slice of the layer below takes only some of the channels.
        gradient = beneath(node.inputs[0]) if node.primitive == "columns" else node
        if gradient.primitive != "add_patches":
            continue
        product, window = beneath(gradient.inputs[0]), gradient.detail
        has_frame = all(pad < size for pad, size in zip(window.padding, window.kernel, strict=True))
        if is_matmul(product) and len(product.inputs) == 2 and has_frame:
            channels = node.detail if node.primitive == "columns" else range(gradient.shape[3])
            replacements[node] = _convolved(product, gradient, channels, options)
    return substituted(outputs, replacements)


def _convolved(product: Node, gradient: Node, channels: range, options: Options) -> Node:
    (delta, transposed), window = product.inputs, gradient.detail
    count, neurons = gradient.shape[0], delta.shape[2]
    weights = graph.permute(transposed, (0, 2, 1))
    by_neuron = Node(
        "turned",
        (1, neurons, window.taps * round_up(len(channels), LINE)),
        (weights,),
        Turning(channels, window.taps, by_neuron=True),
    )
    if count == 1 and window.taps > 1 and window.kernel == window.image and not any(window.padding):
        return Node("folded", (window.taps, len(channels)), (graph.contract(delta, by_neuron),))
    frame, source = _frame(window), beneath(delta)
    is_pooled = source.primitive == "unpool" and source.detail.grid == window.grid
    if is_pooled and options.skips_losers and math.prod(source.detail.cell) > FEWEST_LOSERS:
        shape = count, *window.image, len(channels)
        return Node("spread_winners", shape, (*source.inputs, by_neuron), (window, source.detail))
    if options.scatters and math.prod(window.stride) > 1:
        terms = Node("folded", (delta.shape[1] * window.taps, len(channels)), (graph.contract(delta, by_neuron),))
        return images.added_up(terms, window, count)
    turning = Turning(channels, window.taps, by_neuron=False)
    turned = Node("turned", (1, neurons * window.taps, len(channels)), (weights,), turning)
    if is_pooled:
        spread = images.unpool(source.inputs[0], source.inputs[1], source.detail._replace(frame=frame))
    else:
        spread = images.framed(graph.reshape(delta, (count, *window.grid, neurons)), frame)
    patches = images.patches(spread, images.Window(frame.size, window.kernel))
    return graph.contract(graph.reshape(patches, (1, *patches.shape)), turned)


def _frame(window: images.Window) -> images.Frame:
    (height, width), (down, across) = window.image, window.kernel
    corner = down - 1 - window.padding[0], across - 1 - window.padding[1]
    return images.Frame((height + down - 1, width + across - 1), corner, window.stride)
