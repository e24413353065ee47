"""Finding patterns in a graph, and making a graph that differs from it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.derivatives import PRIMITIVES


def beneath(node: Node) -> Node:
    """The node under any reshapes that keep the last axis. Those are free, so patterns see through them."""
    while _is_free(node):
        node = node.inputs[0]
    return node


def _is_free(node: Node) -> bool:
    return node.primitive == "reshape" and node.matrix_shape == node.inputs[0].matrix_shape


def is_function(node: Node, function: str) -> bool:
    return node.primitive == "elementwise" and node.detail == function


def operands(node: Node, function: str) -> list[tuple[Node, ...]]:
    """Both orders of the operands of an "add" or a "multiply". Nothing for any other node."""
    return [node.inputs, node.inputs[::-1]] if is_function(node, function) else []


def is_matmul(node: Node) -> bool:
    """Whether it is a contraction with one right-hand matrix for all samples. Only these take an epilogue."""
    return node.primitive == "contract" and node.shape[0] == 1 and not node.inputs[1].per_sample


class Readers:
    """A graph's nodes, and those that read each, free reshapes aside."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes = graph.ordered(outputs)
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in [*self.nodes, Node("return", (), tuple(outputs))]:
            if not _is_free(node):
                for source in node.inputs:
                    self._readers[beneath(source)].append(node)

    def each(self, primitive: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.primitive == primitive)

    def of(self, node: Node) -> list[Node]:
        """Of its value."""
        return [reader for reader in self._readers[beneath(node)] if reader.primitive != "extra"]

    def sole(self, node: Node, primitive: str | None = None) -> Node | None:
        """Its reader, if there is just one, and of that primitive."""
        found = self.of(node)
        return found[0] if len(found) == 1 and primitive in (None, found[0].primitive) else None

    def extras(self, node: Node) -> list[Node]:
        return [reader for reader in self._readers[node] if reader.primitive == "extra"]


def rewritten(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Gives `rule` each node in turn, once its inputs have been rewritten."""
    new: dict[Node, Node] = {}
    for node in graph.ordered(outputs):
        new[node] = rule(node.with_inputs(*(new[source] for source in node.inputs)))
    return [new[node] for node in outputs]


def substituted(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """A replacement may use any old nodes but the one that it replaces. It is reshaped to fit."""
    if not replacements:
        return list(outputs)
    new: dict[Node, Node] = {}
    todo = list(reversed(outputs))
    while todo:
        node = todo[-1]
        needed = (replacements[node],) if node in replacements else node.inputs
        if missing := [source for source in reversed(needed) if source not in new]:
            todo += missing
        elif todo.pop() not in new:
            found = [new[source] for source in needed]
            new[node] = graph.reshape(found[0], node.shape) if node in replacements else node.with_inputs(*found)
    return [new[node] for node in outputs]


def depth_first(outputs: Sequence[Node]) -> list[Node]:
    """The same graph, with each node numbered just before its first reader, so that few are needed at once."""
    leaves = [node for node in graph.ordered(outputs) if not node.inputs]
    new = dict(zip(leaves, leaves, strict=True))
    todo = list(reversed(outputs))
    while todo:
        node = todo[-1]
        if missing := [source for source in reversed(node.inputs) if source not in new]:
            todo += missing
        elif todo.pop() not in new:
            new[node] = Node(node.primitive, node.shape, tuple(new[source] for source in node.inputs), node.detail)
    return [new[node] for node in outputs]


def expanded(outputs: Sequence[Node], stays: Callable[[Node], bool]) -> list[Node]:
    """With simpler primitives in place of all that have an expansion, but for those that may stay."""
    while True:
        replacements = {}
        for node in graph.ordered(outputs):
            expand = PRIMITIVES[node.primitive].expand if node.primitive in PRIMITIVES else None
            if expand and not stays(node):
                replacements[node] = expand(node)
        if not replacements:
            return list(outputs)
        outputs = substituted(outputs, replacements)
