"""Collects ONNX nodes, and writes elementwise formulas as such."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dfa.formulas.activations import BUILT_IN
from dfa.formulas.expr import FUNCTIONS
from dfa.formulas.stored import Formula

_NAMED = {BUILT_IN[name]: name.capitalize() for name in ("relu", "tanh", "sigmoid", "identity")}


class Graph:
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

    def function(self, name: str, *inputs: str) -> str:
        """Ours have numbers where ONNX has truth values."""
        if name == "where":
            inputs = self.add("Cast", inputs[0], to=TensorProto.BOOL), *inputs[1:]
        result = self.add(FUNCTIONS[name].onnx, *inputs)
        return self.add("Cast", result, to=TensorProto.FLOAT) if name in ("greater", "at_least") else result

    def activation(self, formula: Formula, x: str) -> str:
        if formula in _NAMED:
            return self.add(_NAMED[formula], x)
        rows = [x]
        for op, *rest in formula[1:]:
            rows.append(self.constant(rest[0]) if op == "constant" else self.function(op, *(rows[row] for row in rest)))
        return rows[-1]
