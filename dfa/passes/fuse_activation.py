"""A matmul applies the activation to its sums while they are in registers, and keeps the slope too."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dfa import graph
from dfa.formulas.stored import Formula
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, is_matmul, substituted
from dfa.passes.options import Options


class Activating(NamedTuple):
    """The detail of an "activated" node."""

    formula: Formula
    dropping: graph.Dropping | None = None

    def __str__(self) -> str:
        return graph.formula_name(self.formula) + (" dropout" if self.dropping else "")


def fuse_activation(outputs: Sequence[Node], options: Options) -> list[Node]:
    replacements = {}
    for product, value, slope in activated_matmuls(Readers(outputs)):
        fused = replacements[value] = Node("activated", product.shape, (product,), Activating(value.detail))
        if slope:
            replacements[slope] = graph.extra(fused, "slope", fused.shape)
    return substituted(outputs, replacements)


def activated_matmuls(readers: Readers) -> Iterator[tuple[Node, Node, Node | None]]:
    """Each matmul whose sums go only to an activation, with that, and with its slope if that is wanted."""
    for value in readers.each("activation"):
        product = beneath(value.inputs[0])
        others = [node for node in readers.of(product) if node is not value]
        only_slope = [(node.primitive, node.detail) for node in others] in ([], [("slope", value.detail)])
        if is_matmul(product) and product.per_sample and only_slope:
            yield product, value, others[0] if others else None
