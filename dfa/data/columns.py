"""Which of a table's columns is the target, and how the others become numbers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import EXACT_IN_FLOAT64, Array
from dfa.data.samples import listed
from dfa.data.table import WIDE, Table, distinct, fits_single, numbered
from dfa.errors import DfaError

LABEL_NAMES = ("label", "labels", "class", "target", "y")
MOST_CATEGORIES = 256
FEW = 20
"""Whole numbers with no more different values than this are taken for classes."""
_LOCAL_DATE = re.compile(r"\d{1,4}([./-])\d{1,2}\1\d{2,4}\b")
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*\s?([^\d\s.,]{1,8})")
_ROW_NUMBER = re.compile(r"(?i:(.*[^a-z])?id|index|column0+|row.?(num.*|no|index|id)?|#)|.*[a-z](Id|ID)")


@dataclass(frozen=True)
class Column:
    name: str
    categories: list[str] | None = None
    """For text: an input for each, 1 where the cell has it. Any other text gives all zeros."""
    fill: float = 0.0
    """For numbers: what stands in for a missing cell."""

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


@dataclass(frozen=True)
class Layout:
    """Of the table that a model was trained on."""

    names: list[str]
    has_header: bool
    targets: list[str]
    """Empty if they were given beside it."""
    inputs: list[Column]


def target_columns(table: Table, given: Sequence[str] | None, task: str | None) -> list[str]:
    names = list(table.columns)
    if len(names) == 1:
        raise DfaError(
            f"{table.origin} has only one column. If its columns are aligned with spaces, "
            "put quotes round any cell that has a space in it"
        )
    if given:
        numbered = {str(number): name for number, name in enumerate(names, 1)}
        return [table.find(name) or numbered.get(name) or table.require(name) for name in given]
    if table.has_header:
        found = [name for name in names if name.casefold() in LABEL_NAMES]
        if len(found) == 1 and not (found[0].casefold() == "y" and table.find("x")):
            return found
        if all(map(table.find, ["stroke", *"txy"])):
            raise DfaError(f"{table.origin} holds pen strokes: add --strokes sincos, or name a --target")
        doubt = (
            "several columns are named like a label" if len(found) > 1 else "no column is clearly named like a label"
        )
    else:
        first, last = (len(set(table.text(name))) for name in (names[0], names[-1]))
        looks_first = 1 < first <= FEW < last and not task
        mostly_blank = len(names) > 100 and max(Counter(table.text(names[-1])).values()) > 0.9 * len(table)
        if last > 1 and not looks_first and not mostly_blank:
            return names[-1:]
        doubt = "it has no header, and its last column does not look like a label"
    raise DfaError(f"{table.origin}: {doubt}. Name the target with --target. The columns are {listed(names)}")


def targets_of(table: Table, names: Sequence[str], task: str | None) -> tuple[Array, str]:
    """The targets, and the task that they call for if none is named."""
    if task is None and len(names) == 1:
        numbers = table.numbers_if_any(names[0])
        whole = numbers is not None and (numbers == numbers.round()).all()
        if whole and len(set(table.text(names[0]))) > FEW and names[0].casefold() not in ("label", "labels", "class"):
            raise DfaError(
                f"{table.origin}: column {names[0]!r} holds many different whole numbers. "
                "Say --task classify or --task regress"
            )
        task = "classify" if numbers is None or whole else "regress"
    if task == "classify":
        if len(names) > 1:
            raise DfaError("classifying takes one --target column")
        cells = table.columns[names[0]]
        if table.spelling and _has_fractions(cells):  # 1.1 and 1.10 may be two classes
            return table.spelt(names[0]).astype(str), task
        return table.text(names[0]).astype(str), task
    return np.column_stack([table.numbers(name) for name in names]), "regress"


def fit_columns(table: Table, targets: Sequence[str], rows: Array) -> tuple[list[Column], list[str]]:
    """The input columns, from the training rows alone, and a note on each one that is left out."""
    columns, notes = [], []
    for name in (name for name in table.columns if name not in targets):
        if name in table.index:
            notes.append(f"left out {name!r}, which is a saved index")
        elif (numbers := table.numbers_if_any(name)) is None:
            counts = Counter(cell for cell in table.columns[name][rows] if cell)
            if counts and all(map(_LOCAL_DATE.match, counts)):
                notes.append(f"left out {name!r}: its dates can be used only as YYYY-MM-DD")
            elif len(counts) > FEW and _have_one_unit(counts):
                raise DfaError(
                    f"{table.origin}: column {name!r} has numbers with a unit, such as {next(iter(counts))!r}. "
                    "Write plain numbers, and put the unit in the column's name"
                )
            elif len(counts) > max(FEW, counts.total() // 2):
                notes.append(f"left out {name!r}, whose text is nearly all different")
            elif counts:
                columns.append(
                    Column(name, sorted(sorted(counts, key=lambda cell: (-counts[cell], cell))[:MOST_CATEGORIES]))
                )
        elif _numbers_the_rows(table, name, numbers):
            notes.append(f"left out {name!r}, which only numbers the rows")
        elif len(known := (training := numbers[rows])[~np.isnan(training)]):
            columns.append(Column(name, fill=float(known.mean(dtype=float))))
    if not columns:
        raise DfaError(f"{table.origin} has no column to learn from, besides {listed(targets)}")
    return columns, notes


def _have_one_unit(counts: Counter[str]) -> bool:
    """A few such values, as in "36 months", serve as categories. Many would be left out."""
    found = [_WITH_UNIT.fullmatch(cell) for cell in counts]
    return len(counts) > counts.total() // 2 and all(found) and len({match[1] for match in found if match}) == 1


def _numbers_the_rows(table: Table, name: str, numbers: Array) -> bool:
    # Names such as "userid" and "paid" tell nothing, unless the numbers nearly count up.
    named_so = _ROW_NUMBER.fullmatch(name) or (name.lower().endswith("id") and np.ptp(numbers) < 2 * len(numbers))
    if not named_so or (numbers != numbers.round()).any():
        return False
    long = np.abs(numbers).max() >= EXACT_IN_FLOAT64
    return len(set(table.text(name)) if long else np.unique(numbers)) == len(numbers)


def under_names(table: Table, layout: Layout) -> Table:
    """Where either file has no header, columns can only be matched by position.

    The targets may be absent, and so may the columns that training left out.
    """
    if table.has_header and layout.has_header:
        return table
    used = {column.name for column in layout.inputs} | set(layout.targets)
    whole = _by_position(table, list(table.columns), layout, used)
    unindexed = _by_position(table, [name for name in table.columns if name not in table.index], layout, used)
    if whole and unindexed and layout.has_header and any(whole[name] in used for name in table.index):
        raise DfaError(
            f"{table.origin} has no header, and its first column could be {whole[table.index[0]]!r} or a saved index. "
            "Save it with a header"
        )
    if names := whole or unindexed:
        return table.renamed(names)
    raise DfaError(
        f"{table.origin} has {len(table.columns)} columns to match by position, "
        f"and the model's table had {len(layout.names)}"
    )


def _by_position(table: Table, present: list[str], layout: Layout, used: set[str]) -> dict[str, str] | None:
    """The model's name for each of these columns."""
    for labelled in layout.names, [name for name in layout.names if name in used]:
        for expected in labelled, [name for name in labelled if name not in layout.targets]:
            if len(expected) == len(present):
                names = dict(zip(present, expected, strict=True))
                # Ids and text are what gets left out, so fractions in their place mean that they are absent.
                left_out = (table.numbers_if_any(name) for name in present if names[name] not in used)
                if len(present) != len(used) or not any(map(_has_fractions, left_out)):
                    return names
    return None


def _has_fractions(cells: Array | None) -> bool:
    return cells is not None and cells.dtype.kind == "f" and bool((cells % 1 > 0).any())


def column_inputs(table: Table, columns: Sequence[Column]) -> Array:
    width = sum(column.width for column in columns)
    machine.require_memory(width * len(table) * 4, table.origin)
    parts = [part for column in columns for part in _inputs_of(table, column)]
    single = width > WIDE and all(map(_loses_nothing, parts))
    dtype = np.dtype(np.float32 if single else np.float64)
    machine.require_memory(width * len(table) * dtype.itemsize, table.origin)
    inputs = np.empty((len(table), width), dtype)
    # Columns become rows a block at a time, since one at a time would miss the cache at every cell.
    for first, top in product(range(0, width, 64), range(0, len(table), 4096)):
        block = np.array([part[top : top + 4096] for part in parts[first : first + 64]], dtype)
        inputs[top : top + 4096, first : first + 64] = block.T
    return inputs


def _loses_nothing(part: Array) -> bool:
    """In single precision."""
    with np.errstate(over="ignore"):
        return part.dtype != np.float64 or fits_single(part) or bool((part.astype(np.float32) == part).all())


def _inputs_of(table: Table, column: Column) -> list[Array]:
    name = table.require(column.name)
    if column.categories is not None:
        values, where = distinct(table.text(name))
        found = numbered(column.categories, values)[where]
        if (new := (found < 0) & table.filled(name)).any():
            example = table.text(name)[new][0]
            table.notes.append(f"{new.sum():,} cells of {name!r} were not seen in training, such as {example!r}")
        return [found == place for place in range(column.width)]
    numbers = table.numbers(name)
    if np.isfinite(numbers).all():
        return [numbers]
    if np.isinf(numbers).any():
        row = np.isinf(numbers).argmax() + 1
        raise DfaError(f"{table.origin}: column {name!r} has an infinite number in data row {row}")
    return [np.where(np.isnan(numbers), column.fill, numbers)]
