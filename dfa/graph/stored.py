"""A block's graph as plain data, for model files. Reading one checks every node, and runs no code of the file's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from dfa import graph
from dfa.formulas import stored as formulas
from dfa.formulas.expr import FUNCTIONS
from dfa.graph import Name, Node, images, modes
from dfa.graph.attention import Attending, attention
from dfa.graph.rewriting import expanded

MOST_NODES, MOST_NUMBERS = 20_000, 1 << 30
"""In a graph, and in one of its tensors."""
Row = Sequence[Any]
"""A node: its primitive, its shape, its inputs' row numbers and its detail. The last row is the output."""


def can_hold(node: Node) -> bool:
    return node.primitive in _READERS


def store(output: Node) -> list[Row]:
    """Raises ValueError for a graph that a file cannot hold."""
    nodes = graph.ordered(expanded([output], stays=can_hold))
    if unknown := {node.primitive for node in nodes} - _READERS.keys():
        raise ValueError(f"uses the primitive {min(unknown)}, which a model file cannot hold and which has no `expand`")
    rows = {node: row for row, node in enumerate(nodes)}
    return [[node.primitive, node.shape, [rows[source] for source in node.inputs], _detail(node)] for node in nodes]


def restore(rows: Sequence[Row]) -> Node:
    """Raises ValueError, TypeError or LookupError for anything but a graph."""
    _require(len(rows) <= MOST_NODES, f"it has over {MOST_NODES:,} operations")
    nodes: list[Node] = []
    for primitive, lengths, inputs, detail in rows:
        shape = _whole_numbers(lengths, least=1)
        _require(math.prod(shape) <= MOST_NUMBERS, f"a tensor has over {MOST_NUMBERS:,} numbers")
        node = _READERS[primitive](shape, detail, *(nodes[row] for row in _whole_numbers(inputs, least=0)))
        _require(node.shape == shape)
        nodes.append(node)
    return nodes[-1]


def _detail(node: Node) -> Any:
    match node.primitive:
        case "constant":
            return node.detail.ravel().tolist()
        case "patches":
            return astuple(node.detail)[1:]
        case "pool":
            return node.detail.cell
        case "dropout_mask":
            return node.detail.share
        case "contract":
            return None
    return node.detail


def _require(holds: bool, problem: str = "its shapes do not fit each other") -> None:
    if not holds:
        raise ValueError(problem)


def _whole_numbers(values: Sequence[Any], least: int) -> tuple[int, ...]:
    _require(all(type(value) is int and value >= least for value in values))
    return tuple(values)


def _pair(values: Sequence[Any], least: int) -> images.Pair:
    down, across = _whole_numbers(values, least)
    return down, across


def _argument(shape: graph.Shape, name: Any) -> Node:
    kind, which = map(str, name)
    _require(kind in ("input", "parameter"))
    return graph.argument(shape, Name(kind, which), per_sample=kind == "input")


def _elementwise(shape: graph.Shape, function: str, *inputs: Node) -> Node:
    _require(len(inputs) == FUNCTIONS[function].arity and all(source.shape == shape for source in inputs))
    return graph.elementwise(function, *inputs)


def _reshape(shape: graph.Shape, _: None, x: Node) -> Node:
    _require(math.prod(shape) == x.size)
    return graph.reshape(x, shape)


def _permute(shape: graph.Shape, axes: Sequence[int], x: Node) -> Node:
    _require(sorted(_whole_numbers(axes, least=0)) == list(range(len(x.shape))))
    return graph.permute(x, axes)


def _broadcast(shape: graph.Shape, _: None, x: Node) -> Node:
    _require(all(length in (1, wanted) for length, wanted in zip(x.shape, shape, strict=True)))
    return graph.broadcast(x, shape)


def _reduce(shape: graph.Shape, detail: Any, x: Node) -> Node:
    how, axis = detail
    _require(how in ("sum", "max"))
    return graph.reduce(how, x, _whole_numbers([axis], least=0))


def _contract(shape: graph.Shape, _: None, a: Node, b: Node) -> Node:
    (batch, _rows, terms), (other_batch, other_terms, _columns) = a.shape, b.shape
    _require((batch, terms) == (other_batch, other_terms))
    return graph.contract(a, b)


def _take(shape: graph.Shape, _: None, table: Node, indices: Node) -> Node:
    _require(len(table.shape) == 2)
    return graph.take(table, indices)


def _scatter_add(shape: graph.Shape, _: None, rows: Node, indices: Node) -> Node:
    _require(rows.shape[:-1] == (indices.size,))
    return graph.scatter_add(rows, indices, shape[0])


def _dropout_mask(shape: graph.Shape, share: float, seed: Node) -> Node:
    _require(0 <= share < 1)
    return graph.dropout_mask(seed, shape, graph.Dropping(share))


def _patches(shape: graph.Shape, detail: Any, x: Node) -> Node:
    (kernel, stride, padding), (_images, height, width, _channels) = detail, x.shape
    window = images.Window((height, width), _pair(kernel, 1), _pair(stride, 1), _pair(padding, 0))
    _require(min(window.grid) >= 1 and math.prod(window.padded) <= MOST_NUMBERS)
    return images.patches(x, window)


def _pool(shape: graph.Shape, cell: Any, x: Node) -> Node:
    _require(len(x.shape) == 4)
    return images.pool(x, _pair(cell, 1))


def _attention(shape: graph.Shape, detail: Any, packed: Node) -> Node:
    (count,), causal = _whole_numbers(detail[:1], least=1), bool(detail[1])
    _require(packed.shape[-1] % (3 * count) == 0)
    return attention(packed, Attending(count, causal))


def _batch_mean(shape: graph.Shape, _: None, x: Node) -> Node:
    _require(x.per_sample and len(x.shape) == 1)
    return modes.batch_mean(x)


def _statistic(shape: graph.Shape, _: None, of_batch: Node, running: Node) -> Node:
    _require(running.primitive == "argument" and not running.per_sample and running.shape == of_batch.shape)
    return modes.statistic(of_batch, running)


_READERS: dict[str, Callable[..., Node]] = {
    "argument": _argument,
    "constant": lambda shape, values: graph.constant(np.array(values, float).reshape(shape)),
    "elementwise": _elementwise,
    "activation": lambda shape, formula, x: graph.activation(formulas.checked(formula), x),
    "held_constant": lambda shape, _, x: graph.held_constant(x),
    "reshape": _reshape,
    "permute": _permute,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "contract": _contract,
    "take": _take,
    "scatter_add": _scatter_add,
    "dropout_mask": _dropout_mask,
    "patches": _patches,
    "pool": _pool,
    "attention": _attention,
    "batch_mean": _batch_mean,
    "statistic": _statistic,
}
"""From a row's shape, detail and inputs to its node. These primitives are a part of the file format."""
