"""From files to a data set: finds the targets, splits the samples, and fits the encoding to the training split."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dfa.basics.arrays import Array, stored_type
from dfa.basics.seeds import SPLIT, generator
from dfa.config.settings import Settings
from dfa.data import before_0_5
from dfa.data.columns import Layout, column_inputs, fit_columns, target_columns, targets_of
from dfa.data.dataset import Arrays, Dataset
from dfa.data.encoding import Encoding
from dfa.data.missing_labels import words_that_are_labels
from dfa.data.samples import BYTES, Samples, Splits, listed
from dfa.data.scaling import fit_scaling
from dfa.data.sources import read_source
from dfa.data.strokes import Sampler, stroke_samples
from dfa.data.table import Table
from dfa.data.targets import Targets, class_labels, task_for
from dfa.data.text import load_text
from dfa.errors import DfaError
from dfa.formulas.activations import reach

Prepared = tuple[Samples, Encoding, NDArray[np.bool]]
"""The training samples, their encoding, and which of them are held out."""


class Precedent(NamedTuple):
    """What earlier training has settled about the data."""

    encoding: Encoding | None = None
    own: bool = False
    """Whether it is this run's, from before it stopped, rather than the --init model's."""
    before_0_5: bool = False


AFRESH = Precedent()


def load(settings: Settings, precedent: Precedent = AFRESH) -> Dataset:
    if settings.task == "language":
        return load_text(settings, precedent.encoding)
    if precedent.encoding:
        splits = precedent.encoding.read(settings.data, settings.header)
    else:
        shape = (settings.image_size, settings.image_size) if settings.image_size else None
        splits = read_source(settings.data, shape, settings.header, as_bytes=precedent.before_0_5)
    return prepare(splits, settings, precedent)


def prepare(splits: Splits, settings: Settings, precedent: Precedent = AFRESH, labels: Array | None = None) -> Dataset:
    """`labels` lists classes that the data may lack."""
    read, test = splits
    if settings.task == "language":
        raise DfaError("a language model trains on a text file: give its path as the data")
    if read is None:
        raise DfaError(f"{settings.data} has test data but no training data")
    notes = read.notes if isinstance(read, Table) else []
    if "image_size" in settings.flagged and not (isinstance(read, Samples) and read.pixels):
        raise DfaError("--image-size would have no effect on data that is not a folder of images")
    dtype = stored_type(settings.precision)
    try:
        train, encoding, held_out = _prepared(read, settings, precedent, labels, notes)
        arrays = Arrays.encode(train, encoding, dtype)
    except DfaError as error:
        if precedent.own:
            raise DfaError(f"the data is not the same as when the run began, so it cannot continue: {error}") from None
        raise
    notes += [f"classes: {listed(encoding.targets.labels)}"] if encoding.targets.labels else []
    if settings.test_data:
        other = encoding.read(settings.test_data, settings.header)
        test = other.train if other.test is None else other.test
    tested = None if test is None else labelled(test, encoding, [])
    if settings.test_data and (tested is None or tested.targets is None):
        raise DfaError(f"{settings.test_data} has no targets to score. To label it, use dfa.predict")
    encoded = Arrays(0) if tested is None or tested.targets is None else Arrays.encode(tested, encoding, dtype)
    return Dataset(encoding, arrays, encoded, held_out, notes)


def _prepared(
    read: Samples | Table, settings: Settings, precedent: Precedent, labels: Array | None, notes: list[str]
) -> Prepared:
    if precedent.encoding:
        train, encoding, held_out = _inherit(read, precedent.encoding, precedent.own, settings, notes)
    else:
        if precedent.before_0_5 and isinstance(read, Table):
            read = before_0_5.with_its_columns(read)
        train, encoding, held_out = _fit(read, settings, labels, notes)
    if precedent.before_0_5:
        train = before_0_5.as_it_was_read(train, encoding)
        if not precedent.encoding:
            encoding = before_0_5.as_it_was_fitted(encoding, train, np.flatnonzero(~held_out), settings.scale)
    return train, encoding, held_out


def labelled(read: Samples | Table, encoding: Encoding, notes: list[str]) -> Samples:
    """Without any rows of a table that lack their target."""
    if encoding.table and isinstance(read, Table) and read.targets is None:
        read = _with_targets(encoding.named(read), encoding.table.targets, notes)
    return encoding.samples(read)


def _inherit(read: Samples | Table, encoding: Encoding, own: bool, settings: Settings, notes: list[str]) -> Prepared:
    train, targets = labelled(read, encoding, notes), encoding.targets
    if not targets.labels:
        classes = np.zeros(len(train), int)
    elif own:  # in the order that `_split` had them
        classes = class_labels(train)
    elif (classes := targets.classes(targets.encode(train))).min() < 0:
        raise DfaError(
            f"{train.origin} has the label {class_labels(train)[classes.argmin()]}, "
            "which the --init model does not know"
        )
    if not own:
        notes.append("columns, scaling and labels are those of the --init model")
    return train, encoding, stratified(np.unique(classes, return_inverse=True)[1], settings.validation, settings.seed)


def _fit(read: Samples | Table, settings: Settings, labels: Array | None, notes: list[str]) -> Prepared:
    if isinstance(read, Samples):
        if settings.target or settings.strokes:
            raise DfaError(f"--target and --strokes are for tables, and {read.origin} is not one")
        train, sampler = read, None
    elif settings.strokes:
        sampler = Sampler(settings.strokes, settings.stroke_points, settings.stroke_spacing, settings.stroke_grid)
        train = stroke_samples(read, sampler)
    else:
        return _fit_table(read, settings, notes)
    task = settings.task or (task_for(train) if labels is None else "classify")
    targets, held_out = _split(train, task, settings, labels)
    pixels = train.pixels or (BYTES if train.inputs.dtype == np.uint8 else None)
    scale, offset, bounds = fit_scaling(train, np.flatnonzero(~held_out), settings.scale)
    return (
        train,
        Encoding(list(train.inputs.shape[1:]), scale, offset, targets, None, sampler, pixels, bounds),
        held_out,
    )


def _fit_table(read: Table, settings: Settings, notes: list[str]) -> Prepared:
    if read.targets is None:
        names = target_columns(read.rows(read.filled_rows()), settings.target, settings.task)
        if len(names) == 1 and settings.task != "regress":
            words = words_that_are_labels(read, names[0], settings.na_label)
            notes += [f"read {word} in {names[0]!r} as a class (--no-na-label says otherwise)" for word in words]
            read = read.with_words(names[0], words)
        table = _with_targets(read, names, notes)
        values, task = targets_of(table, names, settings.task)
    elif settings.target:
        raise DfaError("the targets are given twice: as an array, and by target=")
    else:
        names, table, values, task = [], read, read.targets, None
    train = Samples(table.origin, np.ones(len(table), bool), values)  # the inputs have to wait for the split
    targets, held_out = _split(train, task or settings.task or task_for(train), settings, None)
    rows = np.flatnonzero(~held_out)
    columns, left_out = fit_columns(table, names, rows)
    train = replace(train, inputs=column_inputs(replace(table, notes=[]), columns))
    text = [f"{column.name} ({column.width} values)" for column in columns if column.categories]
    kinds = {"target": names, "numbers": [column.name for column in columns if not column.categories], "text": text}
    notes += [f"{kind}: {listed(found)}" for kind, found in kinds.items() if found] + left_out
    layout = Layout(list(table.columns), table.has_header, names, columns)
    scale, offset, bounds = fit_scaling(train, rows, settings.scale)
    firsts = accumulate((column.width for column in columns), initial=0)
    if constant := [column.name for column, first in zip(columns, firsts, strict=False) if not scale[first]]:
        notes.append(f"constant, and so ignored: {listed(constant)}")
    return train, Encoding(list(train.inputs.shape[1:]), scale, offset, targets, layout, bounds=bounds), held_out


def _with_targets(table: Table, names: list[str], notes: list[str]) -> Table:
    known = np.ones(len(table), bool)
    for name in filter(None, map(table.find, names)):
        known &= table.filled(name)
    if not known.any():
        raise DfaError(f"{table.origin}: no row has a value for {listed(names)}")
    if not known.all():
        notes.append(f"left out {np.count_nonzero(~known):,} rows with no target")
    return table.rows(known)


def _split(train: Samples, task: str, settings: Settings, labels: Array | None) -> tuple[Targets, NDArray[np.bool]]:
    if task == "regress":
        held_out = stratified(np.zeros(len(train), int), settings.validation, settings.seed)
        within = reach(settings.output_activation)
        return Targets.of_quantities(train, np.flatnonzero(~held_out), settings.scale, within), held_out
    found, classes = np.unique(class_labels(train), return_inverse=True)
    if labels is None and len(found) > max(50, len(train) // 2):
        raise DfaError(
            f"{train.origin}: {len(found):,} classes among {len(train):,} samples are too many to learn: "
            "the limit is one for every two samples. Check --target, or say --task regress"
        )
    return Targets.of_classes(train.origin, found if labels is None else labels, settings.coding), stratified(
        classes, settings.validation, settings.seed
    )


def stratified(classes: Array, fraction: float, seed: int) -> NDArray[np.bool]:
    """Holds out that fraction of each class, to within a sample, but never a class's only sample."""
    shuffled = generator(SPLIT, seed).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    taken = np.diff(np.round(np.arange(len(classes) + 1) * fraction)) > 0
    held_out = np.empty(len(classes), bool)
    held_out[by_class] = taken
    lost = np.flatnonzero(np.bincount(classes, ~held_out) == 0)
    held_out[by_class[np.searchsorted(classes[by_class], lost)]] = False
    return held_out
