"""A network's blocks as ONNX nodes. Built-in ones are the standard operators, and a user's is its graph."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from dfa.basics.arrays import Array
from dfa.errors import DfaError
from dfa.graph import Node, Shape, ordered
from dfa.graph.modes import at_rest
from dfa.graph.rewriting import expanded
from dfa.graph.strides import entries, viewed
from dfa.network import Network
from dfa.network.block import Block, traced
from dfa.network.convolution import Convolution
from dfa.network.dense import Dense
from dfa.serving.onnx_nodes import Graph


def chain(graph: Graph, network: Network, tensors: Mapping[str, Array], x: str) -> str:
    """From flat samples to the last layer's sums. Between blocks, ONNX has the channels first."""
    for index, layer in enumerate(network.layers):
        own = {name: tensors[f"layers.{index}.{name}"] for name in layer.parameters(layer.width)}
        shape = network.input_shape(index)
        if index == 0:
            x = _channels_first(graph, graph.add("Reshape", x, [-1, *shape]), shape)
        if isinstance(layer, Dense):
            x = graph.add("Gemm", graph.add("Flatten", x), *own.values(), transB=1)
            x = graph.activation(layer.formula, x) if layer.formula else x
        elif isinstance(layer, Convolution):
            x = graph.add("Conv", x, *own.values(), strides=layer.window.stride, pads=layer.window.padding * 2)
            x = graph.activation(layer.formula, x)
            x = x if layer.pool == (1, 1) else graph.add("MaxPool", x, kernel_shape=layer.pool, strides=layer.pool)
        else:
            x = _channels_first(graph, _any_block(graph, layer, own, _channels_last(graph, x, shape)), layer.shape)
    return _channels_last(graph, x, network.layers[-1].shape)


def _channels_first(graph: Graph, x: str, shape: Shape) -> str:
    return graph.add("Transpose", x, perm=[0, len(shape), *range(1, len(shape))]) if len(shape) > 1 else x


def _channels_last(graph: Graph, x: str, shape: Shape) -> str:
    return graph.add("Transpose", x, perm=[0, *range(2, len(shape) + 1), 1]) if len(shape) > 1 else x


def _any_block(graph: Graph, block: Block, parameters: Mapping[str, Array], x: str) -> str:
    """Every tensor gets a first axis: for the samples, or of length 1."""
    (output,) = expanded([at_rest(traced(block))], stays=lambda node: node.primitive == "activation")
    names: dict[Node, str] = {}
    for node in ordered([output]):
        if node.primitive == "argument":
            names[node] = x if node.per_sample else graph.constant(parameters[node.detail.which][None])
        else:
            names[node] = _node(graph, node, *(names[source] for source in node.inputs))
    return names[output]


def _node(graph: Graph, node: Node, *inputs: str) -> str:
    match node.primitive:
        case "constant":
            return graph.constant(node.detail[None])
        case "held_constant":
            return inputs[0]
        case "elementwise":
            return graph.function(node.detail, *inputs)
        case "activation":
            return graph.activation(node.detail, *inputs)
        case "reshape":
            return graph.add("Reshape", *inputs, [-1, *node.shape])
        case "permute":
            return graph.add("Transpose", *inputs, perm=[0, *(axis + 1 for axis in node.detail)])
        case "broadcast":
            return graph.add("Expand", *inputs, [1, *node.shape])
        case "reduce" if node.detail[0] == "sum":
            return graph.add("ReduceSum", *inputs, [node.detail[1] + 1])
        case "reduce":
            return graph.add("ReduceMax", *inputs, axes=[node.detail[1] + 1])
        case "contract":
            return graph.add("MatMul", *inputs)
        case "take":
            return _take(graph, node, *inputs)
        case "scatter_add":
            return _scatter(graph, node, inputs[0])
        case "pool":
            images = graph.add(
                "Transpose", graph.add("Reshape", *inputs, [-1, *node.inputs[0].shape[1:]]), perm=[0, 3, 1, 2]
            )
            cells = graph.add("MaxPool", images, kernel_shape=node.detail.cell, strides=node.detail.cell)
            return graph.add("Reshape", graph.add("Transpose", cells, perm=[0, 2, 3, 1]), [-1, *node.shape])
    raise AssertionError(f"a model file holds no {node.primitive}")


def _take(graph: Graph, node: Node, table: str, indices: str) -> str:
    held = graph.add("Cast", graph.add("Clip", indices, 0.0, node.inputs[0].shape[0] - 1.0), to=TensorProto.INT64)
    if not node.inputs[1].per_sample:
        return graph.add("Gather", table, graph.add("Reshape", held, [-1]), axis=1)
    if not node.inputs[0].per_sample:
        return graph.add("Gather", graph.add("Reshape", table, node.inputs[0].shape), held, axis=0)
    return graph.add("GatherND", table, graph.add("Unsqueeze", held, [2]), batch_dims=1)


def _scatter(graph: Graph, node: Node, rows: str) -> str:
    """Padding and concatenating put each row in a place of its own. So each place takes its row, or one of zeros."""
    (indices, how), count = viewed(node.inputs[1]), node.inputs[1].size
    places = indices.detail.ravel()[entries(how)].astype(int) if indices.primitive == "constant" else []
    if len(set(places)) < count or not set(places) <= set(range(node.shape[0])):
        raise DfaError("ONNX cannot hold a block that takes the gradient of an index")
    sources = np.full(node.shape[0], count)
    sources[places] = np.arange(count)
    return graph.add("Gather", graph.add("Pad", rows, [0, 0, 0, 0, 1, 0]), sources, axis=1)
