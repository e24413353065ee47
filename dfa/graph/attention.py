"""The attention primitive. Its derivatives and its expansion are in `tracing/attention.py`."""

from typing import NamedTuple

from dfa.graph import Node


class Attending(NamedTuple):
    heads: int
    causal: bool
    """Whether a position sees only itself and those before it."""


def attention(packed: Node, detail: Attending) -> Node:
    """From [sequences, positions, 3 × width], with the queries, keys and values side by side."""
    sequences, positions, columns = packed.shape
    return Node("attention", (sequences, positions, columns // 3), (packed,), detail)
