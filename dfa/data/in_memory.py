"""What a Python program passes in: arrays, or a data frame from pandas or Polars."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dfa.basics.arrays import Array
from dfa.data.samples import Samples
from dfa.data.table import WIDE, Table, fits_single, tidy, tidy_columns
from dfa.errors import DfaError


def read_object(origin: str, data: Any, targets: ArrayLike | None) -> Samples | Table:
    """A frame whose columns have names is a table, like a file with a header."""
    given, names = None if targets is None else np.asarray(targets), list(getattr(data, "columns", []))
    if names and all(isinstance(name, str) for name in names) and len(data):
        notes: list[str] = []
        cells = (_cells(np.asarray(data[name]), len(names) > WIDE) for name in names)
        columns, own_names = tidy_columns(origin, names, cells, notes), {tidy(name): name for name in names}

        def spelling(name: str) -> Array:
            return _text(data[own_names[name]])

        return Table(origin, columns, True, notes=notes, spelling=spelling, targets=given).with_index([])
    try:
        array = data if isinstance(data, np.memmap) else np.asarray(data)
        array = array.astype(float) if array.dtype == object else array
    except (ValueError, TypeError) as error:
        raise DfaError(
            f"{origin} must be an array of numbers ({error}). For text columns, pass a data frame or a table's path"
        ) from None
    return Samples(origin, array, given)


def _cells(column: Array, wide: bool) -> Array:
    if column.dtype.kind in "buif":
        numbers = column.astype(float)
        return numbers.astype(np.float32) if wide and fits_single(numbers) else numbers
    if column.dtype.kind == "M":
        return np.where(np.isnat(column), "", np.datetime_as_string(column, "ms")).astype(object)
    return _text(column)


def _text(cells: Iterable[object]) -> Array:
    return np.array([_cell_text(cell) for cell in cells], object)


def _cell_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    text = str(cell)
    return "" if text in ("None", "nan", "NaT", "<NA>") else text
