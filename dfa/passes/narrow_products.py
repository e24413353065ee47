"""Some columns of a product are the product with those columns. So each slice below gets a matmul of its own."""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import beneath, is_matmul, substituted
from dfa.passes.options import Options


def narrow_products(outputs: Sequence[Node], options: Options) -> list[Node]:
    replacements = {}
    for node in graph.ordered(outputs):
        if node.primitive == "columns" and is_matmul(product := beneath(node.inputs[0])) and len(product.inputs) == 2:
            left, right = product.inputs
            replacements[node] = graph.contract(left, graph.columns(right, node.detail))
    return substituted(outputs, replacements)
