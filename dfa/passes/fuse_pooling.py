"""A convolution's sums are activated, pooled and framed a few images at a time, while they are in the cache.

Only a cell's winner gets a δ, so only its slope is kept: unpool(δ) ⊙ f'(a) = unpool(δ ⊙ f'(the winners' a)).
"""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, operands, substituted
from dfa.passes.fuse_activation import activated_matmuls
from dfa.passes.options import Options


def fuse_pooling(outputs: Sequence[Node], options: Options) -> list[Node]:
    readers, replacements = Readers(outputs), {}
    for product, value, slope in activated_matmuls(readers):
        pool = readers.sole(value, "pool")
        framed = readers.sole(pool or value, "framed")
        first, last = pool or framed, framed or pool
        if first is None or last is None:
            continue
        scaled = slope and readers.sole(slope)
        unpooled = scaled and _unpooled_factor(scaled, slope)
        if pool and slope and not (unpooled and unpooled.inputs[1] in readers.extras(pool)):
            continue
        pooling = first.detail._replace(frame=last.detail.frame, activation=value.detail)
        fused = replacements[last] = Node("pooled", last.shape, (product,), pooling)
        cells = pool.shape if pool else first.inputs[0].shape
        winners, slopes = graph.extra(fused, "winners", cells), graph.extra(fused, "slope", cells)
        replacements |= dict.fromkeys(readers.extras(first), winners)
        if pool and scaled and unpooled:
            delta = graph.elementwise("multiply", unpooled.inputs[0], slopes)
            replacements[scaled] = unpooled.with_inputs(delta, winners)
        elif slope:
            replacements[slope] = slopes
    return substituted(outputs, replacements)


def _unpooled_factor(node: Node, slope: Node | None) -> Node | None:
    """The unpool in unpool(δ) ⊙ slope."""
    for factor, other in operands(node, "multiply"):
        if beneath(other) is slope and beneath(factor).primitive == "unpool":
            return beneath(factor)
    return None
