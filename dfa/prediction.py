"""From a model and a data file to a table of predictions."""

import csv
import io
import re
from argparse import Namespace
from pathlib import Path

import numpy as np

from dfa.config.sources import resolve
from dfa.data.dataset import Arrays
from dfa.data.encoding import Encoding
from dfa.data.samples import Array, Samples
from dfa.data.sources import read_source
from dfa.errors import DfaError
from dfa.inference import Predictor
from dfa.parallel.world import World
from dfa.runs.folder import write_text
from dfa.runs.model_file import ModelFile
from dfa.training.console import Console

DEVICE_SETTINGS = ("device", "kernels", "threads", "transport")


def predict_file(world: World, request: Namespace) -> None:
    console = Console(world.rank == 0)
    model = world.attempt(lambda: ModelFile(request.model), [0])
    description = world.from_root(lambda: model.description())
    encoding = description.encoding
    given = {name: getattr(request, name) for name in DEVICE_SETTINGS}
    settings = world.from_root(lambda: resolve(given | {"precision": description.precision}))
    arrays = world.attempt(lambda: Arrays.encode(_samples(request), encoding, description.precision), [0])
    rows = world.from_root(lambda: arrays.rows)
    predictor = Predictor(world, model, description, settings, console.say)
    outputs = predictor.outputs(Arrays(rows, arrays.inputs if arrays else None))
    if outputs is not None:
        console.say(f"{rows:,} predictions by {description.network} on {predictor.device}")
        if arrays.targets is not None:
            console.say(f"accuracy {np.mean(outputs.argmax(axis=1) == arrays.targets[:, 0]):.2%}")
    if request.out:
        world.attempt(lambda: _write(Path(request.out), outputs, encoding), [0])
        console.say(f"saved in {request.out}")


def _samples(request: Namespace) -> Samples:
    if request.out and Path(request.out).resolve() in (Path(request.data).resolve(), Path(request.model).resolve()):
        raise DfaError(f"--out {request.out} would overwrite an input")
    splits = read_source(request.data)
    samples: Samples | None = getattr(splits, request.split) if request.split else splits.test or splits.train
    if samples is None:
        raise DfaError(f"{request.data} has no {request.split} split")
    return samples


def _write(path: Path, outputs: Array | None, encoding: Encoding) -> None:
    assert outputs is not None
    labels = [as_cell(label) for label in encoding.labels]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [["prediction"], *([labels[best]] for best in outputs.argmax(axis=1))]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text.getvalue())


def as_cell(label: object) -> str:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    text = str(label)
    harmless = not text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) or re.fullmatch(r"[+-]?[\d.]*", text)
    return text if harmless else f"'{text}"
