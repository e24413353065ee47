"""From a model and a data file to a table of predictions."""

import csv
import io
import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.files import write_text
from dfa.config.sources import resolve
from dfa.data.dataset import Arrays
from dfa.data.samples import Samples
from dfa.data.sources import is_text_table
from dfa.data.table import Table
from dfa.errors import DfaError
from dfa.parallel.world import World
from dfa.runs.description import Description
from dfa.runs.folder import CONFIG, DIAGNOSTICS, ENCODING, METRICS, SUMMARY
from dfa.runs.model_file import ModelFile
from dfa.serving.predictor import Predictor
from dfa.training.console import Console

DEVICE_SETTINGS = ("device", "gpus", "kernels", "threads", "transport")
_MOST_CONFUSED = 5000


def predict_file(world: World, request: Namespace) -> None:
    console = Console(world.rank == 0)
    model = world.attempt(lambda: ModelFile(request.model), [0])
    description = world.from_root(lambda: model.description())
    settings = world.from_root(lambda: resolve({name: getattr(request, name) for name in DEVICE_SETTINGS}))
    samples = world.attempt(lambda: _samples(request, description, console), [0])
    arrays = world.attempt(lambda: Arrays.encode(samples, description.encoding, description.precision), [0])
    rows = world.from_root(lambda: arrays.rows)
    predictor = Predictor(world, model, description, settings, console.say)
    inputs = Arrays(rows, arrays.inputs if arrays else None)
    # With many classes the sums are large, so they are kept only if their probabilities are wanted.
    kept = predictor.run(inputs, np.asarray if request.probabilities else description.answers)
    console.say(f"{rows:,} predictions by {description.network} on {predictor.worker(rows).device.name}")

    def report() -> None:
        assert kept is not None
        answers, chances = kept, None
        if request.probabilities:
            answers, chances = description.answers(kept), description.probabilities(kept)
        _report(request, description, samples, arrays.targets, answers, chances, console)

    world.attempt(report, [0])


def _samples(request: Namespace, description: Description, console: Console) -> Samples:
    if description.network.is_language:
        raise DfaError("this is a language model: sample from it with dfa.generate, or call it from Python")
    outs = [Path(out).resolve() for out in (request.out, request.confusion) if out]
    for out in outs:
        of_a_run = out.name in (CONFIG, ENCODING, METRICS, SUMMARY, DIAGNOSTICS) and out.with_name(CONFIG).exists()
        if of_a_run or out == Path(request.data).resolve() or out.suffix == ".safetensors" or outs.count(out) > 1:
            raise DfaError(f"writing {out} would overwrite the data, a run's own file or the other output")
    if (request.probabilities or request.confusion) and description.encoding.targets.labels is None:
        raise DfaError("--probabilities and --confusion are for classifiers, and this model predicts quantities")
    if request.probabilities and not request.out:
        raise DfaError("--probabilities adds columns to --out, and would have no effect without it")
    if request.header is not None and not is_text_table(request.data):
        raise DfaError("--header would have no effect on data that is not a table in a text file")
    if request.confusion and len(description.encoding.targets.labels or ()) > _MOST_CONFUSED:
        raise DfaError(f"a confusion matrix can have at most {_MOST_CONFUSED:,} classes")
    splits = description.encoding.read(request.data, request.header)
    read = getattr(splits, request.split or ("train" if splits.test is None else "test"))
    if read is None:
        raise DfaError(f"{request.data} has no {request.split} split")
    samples = description.encoding.samples(read)
    for note in read.notes if isinstance(read, Table) else []:
        console.say(f"note: {note}")
    if request.confusion and samples.targets is None:
        raise DfaError(f"--confusion needs a label for each sample of {request.data}")
    return samples


def _report(
    request: Namespace,
    description: Description,
    samples: Samples,
    wanted: Array | None,
    answers: Array,
    chances: Array | None,
    console: Console,
) -> None:
    targets, table = description.encoding.targets, description.encoding.table
    labels = targets.labels or []
    if wanted is not None:
        score = targets.score(answers, wanted)
        console.say(
            f"accuracy {score['accuracy']:.2%}" if labels else f"RMSE {score['rmse']:.4g}, R² {score['r2']:.3f}"
        )
    if request.out:
        predictions = targets.decode(answers).reshape(len(answers), -1).T
        names = table.targets if table and table.targets else range(len(predictions))
        columns = {
            "prediction" if len(predictions) == 1 else f"prediction_{name}": column
            for name, column in zip(names, predictions, strict=True)
        }
        if chances is not None:
            columns |= {f"probability_{label}": column for label, column in zip(labels, chances.T, strict=True)}
        cells = {name: column.tolist() for name, column in columns.items()} | (
            {"sample": samples.names} if samples.names else {}
        )
        _write(Path(request.out), [cells, *zip(*cells.values(), strict=True)], console)
    if request.confusion and wanted is not None:
        counts = np.zeros((len(labels) + 1, len(labels)), int)
        np.add.at(counts, (targets.classes(wanted), answers), 1)
        rows = zip([*labels, "(unknown)"] if counts[-1].any() else labels, counts.tolist(), strict=False)
        _write(
            Path(request.confusion), [["true \\ predicted", *labels], *([label, *row] for label, row in rows)], console
        )


def _write(path: Path, rows: Iterable[Iterable[object]], console: Console) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_cell, row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text.getvalue())
    console.say(f"saved {path}")


def as_cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    if isinstance(value, float):
        digits = 9 if abs(value) < 1e4 else 15  # a large quantity, such as a timestamp, has its detail further down
        return f"{value:.{digits}g}"
    if not isinstance(value, str):
        return str(value)
    harmless = not value.lstrip().startswith(("=", "+", "-", "@")) or re.fullmatch(r"[+-]?[\d.]*", value)
    return value if harmless else f"'{value}"
