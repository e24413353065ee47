"""After pooling, most of a convolution's δ is zero. Its gradients then visit only each cell's winner."""

import math
from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node, images
from dfa.graph.rewriting import beneath, substituted
from dfa.passes.options import Options

FEWEST_LOSERS, SHORTEST_RUN = 3, 12
"""To beat a matmul, most of a cell must lose, and a patch's runs of neighbours must fill most of a cache line."""


def skip_losers(outputs: Sequence[Node], options: Options) -> list[Node]:
    replacements = {}
    for node in graph.ordered(outputs):
        unpooled = beneath(node.inputs[-1]) if node.primitive in graph.SUMS_OVER_SAMPLES else node
        if unpooled is node or unpooled.primitive != "unpool":
            continue
        delta, winners = unpooled.inputs
        left = beneath(node.inputs[0])
        if node.primitive == "sum_rows":
            replacements[node] = node.with_inputs(delta)
        elif left.primitive == "patches" and _pays(left, unpooled.detail, options):
            replacements[node] = Node("sum_winners", node.shape, (left, delta, winners), unpooled.detail)
    return substituted(outputs, replacements)


def _pays(patches: Node, pooling: images.Pooling, options: Options) -> bool:
    """A matmul adds in another order, so this must not depend on how layers are sliced."""
    (image,), window = patches.inputs, patches.detail
    is_packed = options.packed_input and beneath(image).primitive == "argument"
    run = image.shape[3] * (window.kernel[1] if is_packed else 1)
    fits = options.skips_losers and pooling.grid == window.grid
    return fits and math.prod(pooling.cell) > FEWEST_LOSERS and run >= SHORTEST_RUN
