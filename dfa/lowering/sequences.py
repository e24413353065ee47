"""Lowers attention, for a device that has kernels for it."""

from dfa.devices.memory import View
from dfa.devices.ops import Attention
from dfa.graph import Node
from dfa.lowering.builder import Builder


def attention(builder: Builder, node: Node) -> View:
    """Or its backward pass, which has the cotangent as a second input."""
    packed, *cotangent = map(builder.single, node.inputs)
    out, sequences = builder.out(node), node.shape[0] * (builder.batch if node.per_sample else 1)
    every_head = range(node.detail.heads)
    op = Attention(out, packed, cotangent[0] if cotangent else None, node.detail, every_head, samples=range(sequences))
    builder.memory.arena.need_room(op.room)
    builder.add(op, node.per_sample)
    return out
