"""Finds the parameters that are a matmul's weights, and which way round it reads them."""

from typing import NamedTuple

from dfa import graph
from dfa.graph import Node, strides
from dfa.graph.rewriting import is_matmul


class Weights(NamedTuple):
    """A parameter as the right-hand matrix of a matmul."""

    terms: int
    columns: int
    transposed: bool
    """Whether the parameter's own order is column by column, as in [out, in]."""
    positions: int
    """Rows that it multiplies in one sample."""


def weights_of(output: Node) -> dict[str, Weights]:
    """By the parameter's name. Its first use counts."""
    found: dict[str, Weights] = {}
    for node in graph.ordered([output]):
        if is_matmul(node):
            left, right = node.inputs[:2]
            (source, how), (_, terms, columns) = strides.viewed(right), right.shape
            is_parameter = source.primitive == "argument" and source.detail.kind == "parameter"
            transposed = how == strides.transposing(terms, columns)
            if is_parameter and (transposed or how == strides.in_order(source.size)):
                found.setdefault(source.detail.which, Weights(terms, columns, transposed, left.shape[1]))
    return found
