"""Attention, with its derivatives. The OpenCL devices have kernels for it, and NumPy runs the expansions here.

Both take some queries at a time, and the backward pass works their scores out again. So the scores of all pairs of
positions are never stored.
"""

from functools import reduce

import numpy as np

from dfa import graph
from dfa.basics.parts import ceil_div, even_parts
from dfa.graph import Node
from dfa.graph import attention as primitive
from dfa.graph.attention import Attending
from dfa.graph.autodiff import pull_back, push_forward
from dfa.graph.derivatives import PRIMITIVES, Primitive, linear
from dfa.tracing import Operand, ShapeError, Tensor, as_tensor, operations
from dfa.tracing.networks import softmax

QUERIES_AT_ONCE = 256
_UNSEEN = -1e30
"""The score of a later position."""


def attention(packed: Operand, heads: int = 1, causal: bool = False) -> Tensor:
    """softmax(q kᵀ / √d) v for each head. `packed` is [..., positions, 3 × width]: q, k and v side by side."""
    x = as_tensor(packed)
    if x.ndim < 2 or not isinstance(heads, int) or heads < 1 or x.shape[-1] % (3 * heads):
        raise ShapeError(f"attention takes [..., positions, 3 × width] with whole heads, and not {heads} of {x.shape}")
    mixed = primitive.attention(x.reshape(-1, *x.shape[-2:]).node, Attending(heads, bool(causal)))
    return Tensor(mixed).reshape(*x.shape[:-1], -1)


def _mixed(packed: Node, detail: Attending, queries: range) -> Tensor:
    """The result at some positions."""
    sequences, positions, _ = packed.shape
    q, k, v = Tensor(packed).reshape(sequences, positions, 3, detail.heads, -1).transpose(2, 0, 3, 1, 4)
    scaled = _some(q, queries) * q.shape[-1] ** -0.5
    scores = scaled @ k.transpose(0, 1, 3, 2)
    if detail.causal:
        # A mask made of constants alone would be kept for all queries at once, so this one starts from them.
        places = 0 * operations.stop_gradient(scaled.sum(-1, keepdims=True)) + np.array(queries)[:, None]
        scores = operations.where(places >= np.arange(positions), scores, _UNSEEN)
    return (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(sequences, len(queries), -1)


def _some(x: Tensor, positions: range) -> Tensor:
    return x if len(positions) == x.shape[-2] else x[..., positions.start : positions.stop, :]


def _parts(packed: Node) -> list[range]:
    return even_parts(range(packed.shape[1]), ceil_div(packed.shape[1], QUERIES_AT_ONCE))


def _whole(packed: Node, detail: Attending) -> Node:
    parts = [_mixed(packed, detail, queries) for queries in _parts(packed)]
    return (parts[0] if len(parts) == 1 else operations.concatenate(parts, axis=1)).node


def _expand_change(node: Node) -> Node:
    packed, change = _apart(node.inputs[0]), node.inputs[1]
    return push_forward([_whole(packed, node.detail)], {packed: change})[0]


def _expand_back(node: Node) -> Node:
    packed, cotangent = _apart(node.inputs[0]), Tensor(node.inputs[1])
    terms = (
        pull_back(_mixed(packed, node.detail, queries).node, _some(cotangent, queries).node, [packed])[0]
        for queries in _parts(packed)
    )
    return reduce(lambda total, term: graph.elementwise("add", total, term), terms)


def _apart(x: Node) -> Node:
    """The same tensor as another node, so that a derivative by it concerns this use alone."""
    return Node("reshape", x.shape, (x,))


def _linearise(node: Node, place: int, change: Node) -> Node:
    return Node("attention_change", node.shape, (node.inputs[0], change), node.detail)


def _linearise_again(node: Node, place: int, change: Node) -> Node:
    """Of a derivative, which is linear in its second input."""
    if place == 1:
        return linear(node, place, change)
    packed, expand = _apart(node.inputs[0]), PRIMITIVES[node.primitive].expand
    assert expand
    return push_forward([expand(node.with_inputs(packed, node.inputs[1]))], {packed: change})[0]


def _transpose(node: Node, place: int, cotangent: Node) -> Node:
    other = "attention_back" if node.primitive == "attention_change" else "attention_change"
    return Node(other, node.inputs[1].shape, (node.inputs[0], cotangent), node.detail)


PRIMITIVES["attention"] = Primitive(_linearise, expand=lambda node: _whole(node.inputs[0], node.detail))
PRIMITIVES["attention_change"] = Primitive(_linearise_again, _transpose, _expand_change)
PRIMITIVES["attention_back"] = Primitive(_linearise_again, _transpose, _expand_back)
