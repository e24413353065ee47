"""Derivatives repeat much of each other's work."""

from collections.abc import Hashable, Sequence

from dfa.graph import Node
from dfa.graph.rewriting import rewritten
from dfa.passes.options import Options


def merge_duplicates(outputs: Sequence[Node], options: Options) -> list[Node]:
    seen: dict[Hashable, Node] = {}

    def merged(node: Node) -> Node:
        if node.primitive == "argument":
            return node
        detail = node.detail.tobytes() if node.primitive == "constant" else node.detail
        return seen.setdefault((node.primitive, node.shape, node.inputs, detail), node)

    return rewritten(outputs, merged)
