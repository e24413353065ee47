"""Walks a graph with the rules of `derivatives.py`. Reverse mode is forward mode, transposed."""

from collections.abc import Mapping, Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.derivatives import PRIMITIVES


def push_forward(outputs: Sequence[Node], given: Mapping[Node, Node]) -> list[Node]:
    """The outputs' tangents, from those of some earlier nodes."""
    tangents = dict(given)
    for node in graph.ordered(outputs):
        for place, source in enumerate(node.inputs):
            if source in tangents and node not in given:
                _add(tangents, node, PRIMITIVES[node.primitive].linearise(node, place, tangents[source]))
    return _or_zeros(tangents, outputs)


def pull_back(output: Node, cotangent: Node, inputs: Sequence[Node]) -> list[Node]:
    """The inputs' cotangents, from the output's."""
    changes = [graph.argument(node.shape) for node in inputs]
    (tangent,) = push_forward([output], dict(zip(inputs, changes, strict=True)))
    nodes, linear = graph.ordered([tangent]), set(changes)
    for node in nodes:
        if linear.intersection(node.inputs):
            linear.add(node)
    cotangents = {tangent: cotangent}
    for node in reversed(nodes):
        for place, source in enumerate(node.inputs):
            if source in linear and node in cotangents:
                transpose = PRIMITIVES[node.primitive].transpose
                assert transpose, f"a linearisation uses {node.primitive}, which has no transpose"
                _add(cotangents, source, transpose(node, place, cotangents[node]))
    return _or_zeros(cotangents, changes)


def _add(totals: dict[Node, Node], node: Node, term: Node | None) -> None:
    if term:
        totals[node] = graph.elementwise("add", totals[node], term) if node in totals else term


def _or_zeros(totals: Mapping[Node, Node], nodes: Sequence[Node]) -> list[Node]:
    return [totals.get(node) or graph.filled(0, node.shape) for node in nodes]
