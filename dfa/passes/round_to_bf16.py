"""The matmuls with a block's weights, and those that give their gradients, round their operands to bf16."""

from collections.abc import Sequence

from dfa.graph import Node, strides
from dfa.graph.rewriting import is_matmul, rewritten
from dfa.passes.options import Options


def round_to_bf16(outputs: Sequence[Node], options: Options) -> list[Node]:
    def rounded(node: Node) -> Node:
        if node.primitive not in ("contract", "sum_products") or not _is_about_weights(node):
            return node
        return Node(node.primitive, node.shape, node.inputs, node.detail._replace(rounded=True))

    return rewritten(outputs, rounded) if options.rounds else list(outputs)


def _is_about_weights(node: Node) -> bool:
    """Convolutions stay exact, as does all that concerns B."""
    left, right = map(_source, node.inputs[:2])
    if not left.per_sample or left.primitive == "patches":
        return False
    if node.primitive == "sum_products":
        return len(node.inputs) == 2 and not _is_named(left, "error", "signal")
    return is_matmul(node) and _is_named(right, "parameter")


def _source(node: Node) -> Node:
    base = strides.viewed(node)[0]
    return _source(base.inputs[0]) if base.primitive == "columns" else base


def _is_named(node: Node, *kinds: str) -> bool:
    return node.primitive == "argument" and node.detail.kind in kinds
