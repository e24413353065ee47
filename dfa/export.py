"""Writes a model as ONNX, with its input scaling and its labels or units. Needs the `onnx` extra."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command
from dfa.errors import DfaError

if TYPE_CHECKING:
    from dfa.parallel.world import World


def export(source: str | Path, out: Path) -> None:
    from dfa.model import Model
    from dfa.serving.onnx_file import write_onnx

    if out.suffix.lower() != ".onnx":
        raise DfaError(f"--out must end in .onnx, not {out.name}")
    model = Model.read(source)
    outputs = ", ".join(map(repr, write_onnx(model.description, model.tensors, out)))
    print(f"saved {out}: {model.description.encoding.raw_type.__name__} input 'input', outputs {outputs}")


def main(world: World) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run folder or a model file")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.onnx")
    request = parser.parse_args()
    world.attempt(lambda: export(request.model, request.out), [0])


if __name__ == "__main__":
    run_command(main)
