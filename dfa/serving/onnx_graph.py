"""A model as an ONNX graph, in float32 but for raw inputs and quantities that would lose their detail."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dfa.basics.arrays import Array
from dfa.data.encoding import Encoding, needs_double
from dfa.errors import DfaError
from dfa.formulas.expr import lift, ordered, variable
from dfa.formulas.losses import LOGISTIC
from dfa.runs.description import Description

OPSET, IR_VERSION = 13, 7
"""Old enough for runtimes from 2021 on."""
_NAMED = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "identity": "Identity"}
_OPS = {"add": "Add", "multiply": "Mul", "negative": "Neg", "divide": "Div", "power": "Pow", "maximum": "Max"}
_OPS |= {"exp": "Exp", "log": "Log", "sqrt": "Sqrt", "tanh": "Tanh"}
_COMPARISONS = {"greater": "Greater", "at_least": "GreaterOrEqual"}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Inputs that are not names become constants."""
        name = name or f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op, [x if isinstance(x, str) else self.constant(x) for x in inputs], [name], **attributes)
        )
        return name

    def constant(self, values: Any, real: type = np.float32) -> str:
        array = np.asarray(values)
        array = array.astype({"f": real, "U": object, "b": np.bool}.get(array.dtype.kind, np.int64))
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def as_onnx(description: Description, tensors: Mapping[str, Array]) -> onnx.ModelProto:
    graph = _Graph()
    encoding, network = description.encoding, description.network
    if network.parameters * 4 > 2e9:
        raise DfaError("an ONNX file holds at most 2 GB of weights")
    x = _scaled(graph, encoding)
    if network.layers[0].window:
        x = graph.add("Transpose", graph.add("Reshape", x, [-1, *(encoding.image_shape or ())]), perm=[0, 3, 1, 2])
    for index, layer in enumerate(network.layers):
        weight, bias = (tensors[f"layers.{index}.{name}"] for name in ("weight", "bias"))
        if window := layer.window:
            x = graph.add("Conv", x, weight, bias, strides=window.stride, pads=window.padding * 2)
        else:
            x = graph.add("Gemm", graph.add("Flatten", x), weight, bias, transB=1)
        if layer.activation:
            x = _activate(graph, description, layer.activation, x)
        if window and window.pool != (1, 1):
            x = graph.add("MaxPool", x, kernel_shape=window.pool, strides=window.pool)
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


def _scaled(graph: _Graph, encoding: Encoding) -> str:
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


def _activate(graph: _Graph, description: Description, name: str, x: str) -> str:
    if name in _NAMED:
        return graph.add(_NAMED[name], x)
    a = variable("a")
    result, names = lift(description.activation(name)(a)), {a: x}
    for node in ordered([result], [a]):
        inputs = [names[arg] for arg in node.args]
        if node.op == "constant":
            names[node] = graph.constant(node.value)
        elif node.op in _COMPARISONS:
            names[node] = graph.add("Cast", graph.add(_COMPARISONS[node.op], *inputs), to=TensorProto.FLOAT)
        elif node.op == "where":
            names[node] = graph.add("Where", graph.add("Cast", inputs[0], to=TensorProto.BOOL), *inputs[1:])
        else:
            names[node] = graph.add(_OPS[node.op], *inputs)
    return names[result]


def _decode(graph: _Graph, description: Description, sums: str) -> list[onnx.ValueInfoProto]:
    declare = helper.make_tensor_value_info
    targets, link = description.encoding.targets, description.link
    x = sums if link == LOGISTIC else _activate(graph, description, description.output_activation, sums)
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
    best = graph.add("ArgMax", sums if description.ranks_by_sums else scores, axis=1, keepdims=0)
    graph.add("Gather", targets.labels, best, name="prediction")
    kind = graph.constants[-1].data_type
    if link == "linear":
        scores = graph.add(
            "Log", graph.add("Max", graph.add("Add", scores, 1 / targets.outputs if targets.dense else 0.0), 1e-9)
        )
    elif link in ("sigmoid", LOGISTIC):
        scores = graph.add("Neg", graph.add("Softplus", graph.add("Neg", scores)))
    graph.add("Softmax", scores, name="probabilities", axis=1)
    return [
        declare("probabilities", TensorProto.FLOAT, ["samples", len(targets.labels)]),
        declare("prediction", kind, ["samples"]),
    ]
