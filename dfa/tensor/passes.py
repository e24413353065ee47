"""Rewrites that make a graph faster, and change its results by no more than rounding.

They come after all differentiation, so what they make needs no derivative.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from dfa.tensor import graph
from dfa.tensor.graph import Node

Pass = Callable[[Sequence[Node]], list[Node]]
"""From a graph's outputs to those of a better graph, with the same arguments."""
Unshared = Callable[[Node], bool]
"""Whether just one node reads this one."""


def _rewritten(outputs: Sequence[Node], rule: Callable[[Node, Unshared], Node]) -> list[Node]:
    """Gives `rule` each node, once its inputs have been rewritten."""
    nodes = graph.ordered(outputs)
    readers = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    new: dict[Node, Node] = {}
    for node in nodes:
        inputs = tuple(new[source] for source in node.inputs)
        rebuilt = node if inputs == node.inputs else Node(node.primitive, node.shape, inputs, node.detail)
        new[node] = rule(rebuilt, lambda each: readers[each] <= 1)
        readers[new[node]] = max(readers[new[node]], readers[node])
    return [new[node] for node in outputs]


def merge_duplicates(outputs: Sequence[Node]) -> list[Node]:
    """Derivatives repeat much of each other's work."""
    seen: dict[Hashable, Node] = {}

    def merged(node: Node, unshared: Unshared) -> Node:
        if node.primitive == "argument":
            return node
        detail = node.detail.tobytes() if node.primitive == "constant" else node.detail
        return seen.setdefault((node.primitive, node.shape, node.inputs, detail), node)

    return _rewritten(outputs, merged)


def work_before_broadcasting(outputs: Sequence[Node]) -> list[Node]:
    """f(broadcast x) is broadcast f(x), and -(a b) is (-a) b, where a may be the smaller."""

    def smaller(node: Node, unshared: Unshared) -> Node:
        if _is(node, "negative") and _is(product := node.inputs[0], "multiply") and unshared(product):
            a, b = sorted(product.inputs, key=lambda factor: _source(factor).size)
            return graph.elementwise("multiply", smaller(graph.elementwise("negative", a), unshared), b)
        if node.primitive != "elementwise" or any(each.primitive != "broadcast" for each in node.inputs):
            return node
        sources = list(map(_source, node.inputs))
        shape = tuple(map(max, zip(*(source.shape for source in sources), strict=True)))
        small = graph.elementwise(node.detail, *(graph.broadcast(source, shape) for source in sources))
        return graph.broadcast(small, node.shape)

    return _rewritten(outputs, smaller)


def fuse_bias(outputs: Sequence[Node]) -> list[Node]:
    """A matmul's sums start from a row that would be added to them.

    A whole matrix stays apart: it may be weights, against which each term of a small update would round away.
    """

    def fused(node: Node, unshared: Unshared) -> Node:
        for product, start in _orders(node):
            while product.primitive == "reshape" and unshared(product):
                product = product.inputs[0]
            is_plain = product.primitive == "contract" and len(product.inputs) == 2
            is_row = start.primitive == "broadcast" and _source(start).size == _source(start).shape[-1]
            if is_plain and is_row and unshared(product) and product.shape[-1:] == node.shape[-1:]:
                inputs = *product.inputs, graph.reshape(start, product.shape)
                return graph.reshape(Node("contract", product.shape, inputs), node.shape)
        return node

    return _rewritten(outputs, fused)


def fuse_multiply_add(outputs: Sequence[Node]) -> list[Node]:
    def fused(node: Node, unshared: Unshared) -> Node:
        for product, term in _orders(node):
            if _is(product, "multiply") and unshared(product):
                return graph.elementwise("multiply_add", *product.inputs, term)
        return node

    return _rewritten(outputs, fused)


PASSES: Sequence[Pass] = work_before_broadcasting, merge_duplicates, fuse_bias, fuse_multiply_add


def _is(node: Node, function: str) -> bool:
    return node.primitive == "elementwise" and node.detail == function


def _source(node: Node) -> Node:
    return node.inputs[0] if node.primitive == "broadcast" else node


def _orders(node: Node) -> list[tuple[Node, ...]]:
    """Both orders of an addition's terms."""
    return [node.inputs, node.inputs[::-1]] if _is(node, "add") else []
