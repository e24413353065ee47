"""Centring turns blank pixels into non-zeros, which cannot be skipped. So the input x + o comes as x alone.

The offsets o are then added late, at the cost of about two samples:

    W (x + o) + b = W x + (W o + b)
    Σ δ (x + o)ᵀ = Σ δ xᵀ + (Σ δ) oᵀ
"""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, is_matmul, substituted
from dfa.graph.samples import sum_rows
from dfa.passes.options import Options


def keep_zeros(outputs: Sequence[Node], options: Options) -> list[Node]:
    if not options.keeps_zeros:
        return list(outputs)
    readers = Readers(outputs)
    users = input_matmuls(readers)
    replacements = {}
    if users:
        offsets = graph.argument((1, 1, users[0].inputs[0].size), graph.Name("late offsets"))
        for node in users:
            x, other, *bias = node.inputs
            if node.primitive == "contract":
                shifted = Node("contract", node.shape, (offsets, other, *bias), graph.Product(shifts_bias=True))
                replacements[node] = node.with_inputs(x, other, shifted)
            else:
                total = next((each for each in readers.of(other) if each.primitive == "sum_rows"), None)
                replacements[node] = node.with_inputs(x, other, offsets, total or sum_rows(other))
    return substituted(outputs, replacements)


def input_matmuls(readers: Readers) -> list[Node]:
    """The nodes that read the input, if each takes it as the one row of its left-hand matrix. Otherwise none."""
    x = next(node for node in readers.each("argument") if node.detail.kind == "input")

    def multiplies(node: Node) -> bool:
        is_product = is_matmul(node) or node.primitive == "sum_products"
        return is_product and x not in map(beneath, node.inputs[1:])

    return readers.of(x) if all(map(multiplies, readers.of(x))) else []
