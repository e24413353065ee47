"""For each primitive: its linearisation, and the transpose of that. Both modes of autodiff follow from these."""

from collections.abc import Callable, Sequence

import numpy as np

from dfa.formulas.expr import Expr, chain_rule, lift, variable
from dfa.tensor import graph
from dfa.tensor.graph import Node

Rule = Callable[[Node, int, Node], Node | None]
"""Takes a node, the place of one of its inputs, and a change. None stands for zeros."""


def _through_elementwise(node: Node, place: int, change: Node) -> Node | None:
    """Its Jacobian is diagonal, so this is its own transpose too."""
    inputs, d = [variable("x") for _ in node.inputs], variable("d")
    root = Expr(node.detail, *inputs)
    result = chain_rule(root, [d if each == place else lift(0) for each in range(len(inputs))])
    if result.equals(0):
        return None
    return graph.formula(result, {root: node, d: change, **dict(zip(inputs, node.inputs, strict=True))})


def _again(node: Node, place: int, change: Node) -> Node:
    """A primitive that is linear in an input is its own linearisation."""
    inputs = (*node.inputs[:place], change, *node.inputs[place + 1 :])
    return Node(node.primitive, node.shape, inputs, node.detail)


def _of_values(node: Node, place: int, change: Node) -> Node | None:
    """Indices have no derivative."""
    return _again(node, place, change) if place == 0 else None


def _no_change(node: Node, place: int, change: Node) -> None:
    return None


def _linearise_reduce(node: Node, place: int, change: Node) -> Node:
    (x,), (how, axis) = node.inputs, node.detail
    if how == "sum":
        return _again(node, place, change)
    value, top = variable("value"), variable("top")
    winners = graph.formula(value >= top, {value: x, top: graph.broadcast(node, x.shape)})
    total = graph.reduce("sum", graph.elementwise("multiply", winners, change), [axis])
    return graph.elementwise("divide", total, graph.reduce("sum", winners, [axis]))  # ties share it


LINEARISATIONS: dict[str, Rule] = {
    "elementwise": _through_elementwise,
    "reshape": _again,
    "permute": _again,
    "broadcast": _again,
    "reduce": _linearise_reduce,
    "contract": _again,
    "take": _of_values,
    "scatter_add": _of_values,
    "dropout_mask": _no_change,
    "held_constant": _no_change,
}
"""From a change in one input to the change in the node."""


def _transpose_reshape(node: Node, place: int, cotangent: Node) -> Node:
    return graph.reshape(cotangent, node.inputs[0].shape)


def _transpose_permute(node: Node, place: int, cotangent: Node) -> Node:
    return graph.permute(cotangent, np.argsort(node.detail).tolist())


def _transpose_broadcast(node: Node, place: int, cotangent: Node) -> Node:
    return graph.reduce("sum", cotangent, _axes_of_length_one(node.inputs[0].shape))


def _axes_of_length_one(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length == 1]


def _transpose_sum(node: Node, place: int, cotangent: Node) -> Node:
    return graph.broadcast(cotangent, node.inputs[0].shape)


def _transpose_contract(node: Node, place: int, cotangent: Node) -> Node:
    other = graph.permute(node.inputs[1 - place], (0, 2, 1))
    return graph.contract(cotangent, other) if place == 0 else graph.contract(other, cotangent)


def _transpose_take(node: Node, place: int, cotangent: Node) -> Node:
    table, indices = node.inputs
    return graph.scatter_add(cotangent, indices, table.shape[0])


def _transpose_scatter_add(node: Node, place: int, cotangent: Node) -> Node:
    return graph.take(cotangent, node.inputs[1])


TRANSPOSES: dict[str, Rule] = {
    "elementwise": _through_elementwise,
    "reshape": _transpose_reshape,
    "permute": _transpose_permute,
    "broadcast": _transpose_broadcast,
    "reduce": _transpose_sum,
    "contract": _transpose_contract,
    "take": _transpose_take,
    "scatter_add": _transpose_scatter_add,
}
"""For a node that is linear in one input: from its cotangent to that input's."""
