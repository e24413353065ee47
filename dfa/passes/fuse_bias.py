"""A matmul's sums start from the row that would be added to them."""

from collections.abc import Sequence

from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, operands, substituted
from dfa.passes.options import Options


def fuse_bias(outputs: Sequence[Node], options: Options) -> list[Node]:
    readers, replacements = Readers(outputs), {}
    for node in readers.nodes:
        for term, other in operands(node, "add"):
            product, row = beneath(term), _row(other, node)
            if product.primitive == "contract" and row and readers.sole(product):
                replacements[node] = product.with_inputs(*product.inputs, row)
    return substituted(outputs, replacements)


def _row(term: Node, total: Node) -> Node | None:
    """The term as one row, if it is repeated for each of the total's.

    A whole matrix stays apart: it may be weights, against which each term of a small update would round away.
    """
    row = beneath(term).inputs[0] if beneath(term).primitive == "broadcast" else term
    is_repeated = total.per_sample or total.size > row.size
    return row if is_repeated and not row.per_sample and row.matrix_shape == (1, total.matrix_shape[1]) else None
