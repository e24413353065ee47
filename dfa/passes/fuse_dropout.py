"""Dropout scales an activation and its slope in place, so that no mask is stored."""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, operands, substituted
from dfa.passes.options import Options


def fuse_dropout(outputs: Sequence[Node], options: Options) -> list[Node]:
    """It looks for f(a) ⊙ mask, and (δ ⊙ mask) ⊙ f'(a)."""
    readers, replacements = Readers(outputs), {}
    for value in readers.each("activated"):
        slope = next(iter(readers.extras(value)), None)
        dropped, delta = readers.sole(value), slope and readers.sole(slope)
        mask, masked = _other_factor(dropped, value), _other_factor(delta, slope)
        cotangent = _other_factor(masked, mask)
        if dropped and delta and cotangent and mask and mask.primitive == "dropout_mask":
            detail = value.detail._replace(dropping=mask.detail)
            fused = replacements[dropped] = Node("activated", value.shape, (*value.inputs, *mask.inputs), detail)
            slopes = graph.extra(fused, "slope", fused.shape)
            replacements[delta] = graph.elementwise("multiply", graph.reshape(cotangent, slopes.shape), slopes)
    return substituted(outputs, replacements)


def _other_factor(product: Node | None, factor: Node | None) -> Node | None:
    pairs = operands(product, "multiply") if product else []
    return next((beneath(other) for one, other in pairs if beneath(one) is factor), None)
