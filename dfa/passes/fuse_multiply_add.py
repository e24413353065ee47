"""a b + c is one instruction."""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import Readers, is_function, operands, substituted
from dfa.passes.options import Options


def fuse_multiply_add(outputs: Sequence[Node], options: Options) -> list[Node]:
    readers, replacements = Readers(outputs), {}
    for node in readers.nodes:
        for product, term in operands(node, "add"):
            if is_function(product, "multiply") and readers.sole(product):
                replacements[node] = graph.elementwise("multiply_add", *product.inputs, term)
                break
    return substituted(outputs, replacements)
