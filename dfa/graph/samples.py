"""Adds a gradient up over a batch. Each sum runs through the samples in order, so micro-batches change no bit."""

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import beneath, is_function


def sum_products(a: Node, b: Node) -> Node:
    """aᵀ b, where all samples' rows are the terms."""
    return Node("sum_products", (a.shape[-1], b.shape[-1]), (a, b), graph.Product())


def sum_rows(x: Node) -> Node:
    """Of all rows of all samples."""
    return Node("sum_rows", (1, x.matrix_shape[1]), (x,))


def summed(gradient: Node) -> Node:
    """The sum of each sample's own. It moves inside whatever is linear, so that no sample's gradient is stored."""
    sums: dict[Node, Node] = {}
    worth_passing, saves = set[Node](), set[Node]()
    for node in graph.ordered([gradient]):
        # Passing through an addition makes two sums of one, which pays only if they need not be stored.
        if _passes_sums(node) and (saves.intersection(node.inputs) or not is_function(node, "add")):
            worth_passing.add(node)
        if _at_once(node) or (node in worth_passing and saves.intersection(node.inputs)):
            saves.add(node)

    def total(node: Node) -> Node:
        if not node.per_sample:
            return node
        if node not in sums:
            found = _at_once(node) or (node.with_inputs(*map(total, node.inputs)) if node in worth_passing else None)
            sums[node] = graph.reshape(found or sum_rows(graph.reshape(node, (node.size,))), node.shape)
        return sums[node]

    return total(gradient)


def _at_once(node: Node) -> Node | None:
    """Where a node adds up rows already, the other samples' rows are just more terms."""
    if _adds_rows(node) and node.matrix_shape[0] == 1:
        while _adds_rows(beneath(node)):
            node = beneath(node).inputs[0]
        return sum_rows(node)
    if node.primitive == "contract" and node.shape[0] == 1 and all(source.per_sample for source in node.inputs):
        return sum_products(graph.permute(node.inputs[0], (0, 2, 1)), node.inputs[1])
    return None


def _adds_rows(node: Node) -> bool:
    return node.primitive == "reduce" and node.detail[0] == "sum" and node.detail[1] < len(node.shape) - 1


def _passes_sums(node: Node) -> bool:
    """Whether it is linear in the inputs that differ from sample to sample. A single row is as well summed as it is."""
    if node.primitive in ("reshape", "permute"):
        return True
    if node.matrix_shape[0] == 1:
        return False
    varying = [source.per_sample for source in node.inputs]
    match node.detail if node.primitive == "elementwise" else node.primitive:
        case "add" | "negative" | "broadcast":
            return all(varying)
        case "multiply" | "contract":
            return not all(varying)
        case "divide" | "take" | "scatter_add":
            return not varying[1]
        case "reduce":
            return bool(node.detail[0] == "sum")
    return False
