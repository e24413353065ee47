"""Writes an ONNX file, if the optional onnx package is there."""

from collections.abc import Mapping
from pathlib import Path

from dfa.basics.arrays import Array
from dfa.basics.files import replacing
from dfa.errors import DfaError
from dfa.runs.description import Description


def write_onnx(description: Description, tensors: Mapping[str, Array], out: Path) -> list[str]:
    """Returns the names of the graph's outputs."""
    try:
        from dfa.serving.onnx_graph import as_onnx
    except ModuleNotFoundError:
        raise DfaError("exporting needs the onnx package: `pip install onnx`") from None
    graph = as_onnx(description, tensors)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(graph.SerializeToString())
    return [output.name for output in graph.graph.output]
