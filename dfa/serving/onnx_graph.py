"""A model as an ONNX graph, in float32 but for raw inputs and quantities that would lose their detail."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from dfa.basics.arrays import Array
from dfa.data.encoding import Encoding, needs_double
from dfa.errors import DfaError
from dfa.formulas.losses import LOGISTIC
from dfa.runs.description import Description
from dfa.serving.onnx_blocks import chain
from dfa.serving.onnx_nodes import Graph

OPSET, IR_VERSION = 13, 7
"""Old enough for runtimes from 2021 on."""


def as_onnx(description: Description, tensors: Mapping[str, Array]) -> onnx.ModelProto:
    graph = Graph()
    encoding, network = description.encoding, description.network
    if network.parameters * 4 > 2e9:
        raise DfaError("an ONNX file holds at most 2 GB of weights")
    x = _scaled(graph, encoding)
    x = chain(graph, network, tensors, x)
    outputs, declare = _decode(graph, description, x), helper.make_tensor_value_info
    whole = helper.make_graph(
        graph.nodes,
        "dfa",
        [declare("input", helper.np_dtype_to_tensor_dtype(np.dtype(encoding.raw_type)), ["samples", *encoding.shape])],
        outputs,
        graph.constants,
    )
    result = helper.make_model(
        whole, producer_name="dfa", ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    helper.set_model_props(result, {"encoding": description.metadata["encoding"]})
    return result


def _scaled(graph: Graph, encoding: Encoding) -> str:
    x, real = graph.add("Reshape", "input", [-1, encoding.features]), encoding.raw_type
    if encoding.shift is not None:
        x = graph.add("Sub", x, graph.constant(encoding.shift, real))
    if encoding.factor is not None:
        x = graph.add("Mul", x, graph.constant(encoding.factor, real))
    if real is np.float64:
        x = graph.add("Cast", x, to=TensorProto.FLOAT)
    scale, offset = encoding.device_scaling
    x = graph.add("Add", graph.add("Mul", x, scale), offset)
    return graph.add("Min", graph.add("Max", x, encoding.bounds[0]), encoding.bounds[1]) if encoding.bounds else x


def _decode(graph: Graph, description: Description, sums: str) -> list[onnx.ValueInfoProto]:
    declare = helper.make_tensor_value_info
    targets, link = description.encoding.targets, description.link
    x = sums if link == LOGISTIC else graph.activation(description.output_formula, sums)
    if targets.labels is None:
        real: type = np.float32
        kind: int = TensorProto.FLOAT
        if needs_double(1 / targets.units, targets.mean / targets.units):
            real, kind = np.float64, TensorProto.DOUBLE
            x = graph.add("Cast", x, to=kind)
        x = graph.add("Mul", x, graph.constant(targets.deviation, real))
        graph.add("Add", x, graph.constant(targets.mean, real), name="prediction")
        return [declare("prediction", kind, ["samples", targets.outputs])]
    scores = graph.add("MatMul", x, targets.corners.T) if targets.dense else x
    best = graph.add("ArgMax", sums if description.ranks_by_sums else scores, axis=-1, keepdims=0)
    graph.add("Gather", targets.labels, best, name="prediction")
    kind = graph.constants[-1].data_type
    if link == "linear":
        scores = graph.add(
            "Log", graph.add("Max", graph.add("Add", scores, 1 / targets.outputs if targets.dense else 0.0), 1e-9)
        )
    elif link in ("sigmoid", LOGISTIC):
        scores = graph.add("Neg", graph.add("Softplus", graph.add("Neg", scores)))
    graph.add("Softmax", scores, name="probabilities", axis=-1)
    rows: list[str | int] = ["samples", *description.network.layers[-1].shape[:-1]]
    return [
        declare("probabilities", TensorProto.FLOAT, [*rows, len(targets.labels)]),
        declare("prediction", kind, rows),
    ]
