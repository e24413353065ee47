"""f(broadcast x) is broadcast f(x), and -(a b) is (-a) b, where a is the smaller."""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import is_function, operands, rewritten
from dfa.passes.options import Options


def work_before_broadcasting(outputs: Sequence[Node], options: Options) -> list[Node]:
    return rewritten(outputs, _smaller)


def _smaller(node: Node) -> Node:
    if is_function(node, "negative"):
        for a, b in operands(node.inputs[0], "multiply"):
            if a.primitive == "broadcast":
                return graph.elementwise("multiply", _smaller(graph.elementwise("negative", a)), b)
    if node.primitive != "elementwise" or any(each.primitive != "broadcast" for each in node.inputs):
        return node
    sources = [each.inputs[0] for each in node.inputs]
    shape = tuple(map(max, zip(*(source.shape for source in sources), strict=True)))
    small = graph.elementwise(node.detail, *(graph.broadcast(source, shape) for source in sources))
    return graph.broadcast(small, node.shape)
