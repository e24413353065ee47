"""A chain of views that ends with the entries in their first order is one reshape."""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node, strides
from dfa.graph.rewriting import rewritten
from dfa.passes.options import Options


def fold_views(outputs: Sequence[Node], options: Options) -> list[Node]:
    def folded(node: Node) -> Node:
        base, how = strides.viewed(node)
        return graph.reshape(base, node.shape) if how == strides.in_order(base.size) else node

    return rewritten(outputs, folded)
