"""Writes a model as ONNX, with its input scaling and its labels or units. Needs the `onnx` extra."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from dfa.command import Parser, run_command
from dfa.errors import DfaError

if TYPE_CHECKING:
    from dfa.model import Model
    from dfa.parallel.world import World


def write_onnx(model: Model, out: Path) -> list[str]:
    """Returns the names of the graph's outputs."""
    from dfa.runs.folder import replacing

    try:
        from dfa.runs.onnx_graph import as_onnx
    except ModuleNotFoundError:
        raise DfaError("exporting needs the onnx package: `pip install onnx`") from None
    graph = as_onnx(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(graph.SerializeToString())
    return [output.name for output in graph.graph.output]


def export(source: str | Path, out: Path) -> None:
    from dfa.model import Model

    if out.suffix.lower() != ".onnx":
        raise DfaError(f"--out must end in .onnx, not {out.name}")
    model = Model.read(source)
    outputs = ", ".join(map(repr, write_onnx(model, out)))
    print(f"saved {out}: {model.description.encoding.raw_type.__name__} input 'input', outputs {outputs}")


def main(world: World) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run folder or a model file")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.onnx")
    request = parser.parse_args()
    world.attempt(lambda: export(request.model, request.out), [0])


if __name__ == "__main__":
    run_command(main)
