"""For each primitive: its linearisation, and the transpose of that. Both modes of autodiff follow from these."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dfa import graph
from dfa.formulas.expr import Expr, chain_rule, lift, variable
from dfa.formulas.traced import activation_with_slope
from dfa.graph import Node, images

Derivative = Callable[[Node, int, Node], Node | None]
"""Takes a node, the place of one of its inputs, and a change. None stands for zeros."""


class Primitive(NamedTuple):
    linearise: Derivative
    """From a change in one input to the change in the node."""
    transpose: Derivative | None = None
    """If the node is linear in an input: from its cotangent to that input's."""
    expand: Callable[[Node], Node] | None = None
    """The same node in simpler primitives, for wherever no device operation does it."""


def _through_elementwise(node: Node, place: int, change: Node) -> Node | None:
    """Its Jacobian is diagonal, so this is its own transpose too."""
    inputs, d = [variable("x") for _ in node.inputs], variable("d")
    root = Expr(node.detail, *inputs)
    result = chain_rule(root, [d if each == place else lift(0) for each in range(len(inputs))])
    if result.equals(0):
        return None
    return graph.formula(result, {root: node, d: change, **dict(zip(inputs, node.inputs, strict=True))})


def linear(node: Node, place: int, change: Node) -> Node:
    """A primitive that is linear in an input is its own linearisation."""
    return node.with_inputs(*node.inputs[:place], change, *node.inputs[place + 1 :])


def _of_values(node: Node, place: int, change: Node) -> Node | None:
    """Indices have no derivative."""
    return linear(node, place, change) if place == 0 else None


def _no_change(node: Node, place: int, change: Node) -> None:
    return None


def _linearise_reduce(node: Node, place: int, change: Node) -> Node:
    (x,), (how, axis) = node.inputs, node.detail
    if how == "sum":
        return linear(node, place, change)
    value, top = variable("value"), variable("top")
    winners = graph.formula(value >= top, {value: x, top: graph.broadcast(node, x.shape)})
    total = graph.reduce("sum", graph.elementwise("multiply", winners, change), [axis])
    return graph.elementwise("divide", total, graph.reduce("sum", winners, [axis]))  # ties share it


def _through_activation(node: Node, place: int, change: Node) -> Node:
    """change ⊙ f'(a)"""
    return graph.elementwise("multiply", change, Node("slope", node.shape, node.inputs, node.detail))


def _expand_activation(node: Node) -> Node:
    traced = activation_with_slope(node.detail)
    value, slope = traced.outputs
    return graph.formula(value if node.primitive == "activation" else slope, {traced.inputs[0]: node.inputs[0]})


def _linearise_pool(node: Node, place: int, change: Node) -> Node:
    return images.pick(change, graph.extra(node, "winners", node.shape), node.detail)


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


def _transpose_patches(node: Node, place: int, cotangent: Node) -> Node:
    return Node("add_patches", node.inputs[0].shape, (cotangent,), node.detail)


def _transpose_add_patches(node: Node, place: int, cotangent: Node) -> Node:
    return images.patches(cotangent, node.detail)


def _transpose_pick(node: Node, place: int, cotangent: Node) -> Node:
    return images.unpool(cotangent, node.inputs[1], node.detail._replace(frame=images.Frame(node.detail.grid)))


def _transpose_unpool(node: Node, place: int, cotangent: Node) -> Node:
    return images.pick(cotangent, node.inputs[1], node.detail)


PRIMITIVES: dict[str, Primitive] = {
    "elementwise": Primitive(_through_elementwise, _through_elementwise),
    "activation": Primitive(_through_activation, expand=_expand_activation),
    "slope": Primitive(_no_change, expand=_expand_activation),  # only blocks have it, and they are derived once
    "reshape": Primitive(linear, _transpose_reshape),
    "permute": Primitive(linear, _transpose_permute),
    "broadcast": Primitive(linear, _transpose_broadcast),
    "reduce": Primitive(_linearise_reduce, _transpose_sum),
    "contract": Primitive(linear, _transpose_contract),
    "take": Primitive(_of_values, _transpose_take),
    "scatter_add": Primitive(_of_values, _transpose_scatter_add),
    "patches": Primitive(linear, _transpose_patches, images.expand_patches),
    "add_patches": Primitive(linear, _transpose_add_patches, images.expand_add_patches),
    "pool": Primitive(_linearise_pool),
    "pick": Primitive(_of_values, _transpose_pick),
    "unpool": Primitive(_of_values, _transpose_unpool),
    "batch_mean": Primitive(linear, linear),
    "extra": Primitive(_no_change),
    "dropout_mask": Primitive(_no_change),
    "held_constant": Primitive(_no_change),
}
