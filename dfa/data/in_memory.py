"""What a Python program passes in: arrays, or a data frame from pandas or Polars."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dfa.data.samples import Array, Samples
from dfa.data.table import Table, float_type, tidy_columns
from dfa.errors import DfaError


def read_object(origin: str, data: Any, targets: ArrayLike | None) -> Samples | Table:
    """A frame whose columns have names is a table, like a file with a header."""
    given, names = None if targets is None else np.asarray(targets), list(getattr(data, "columns", []))
    if names and all(isinstance(name, str) for name in names) and len(data):
        notes: list[str] = []
        cells = (_cells(np.asarray(data[name]), float_type(len(names))) for name in names)
        return Table(origin, tidy_columns(origin, names, cells, notes), True, notes=notes, targets=given)
    try:
        array = data if isinstance(data, np.memmap) else np.asarray(data)
        array = array.astype(float) if array.dtype == object else array
    except (ValueError, TypeError) as error:
        raise DfaError(
            f"{origin} must be an array of numbers ({error}). For text columns, pass a data frame or a table's path"
        ) from None
    return Samples(origin, array, given)


def _cells(column: Array, numbers: type) -> Array:
    if column.dtype.kind in "buif":
        return column.astype(numbers)
    if column.dtype.kind == "M":
        column = np.datetime_as_string(column, "ms")
    return np.array(["" if cell is None or str(cell) == "NaT" else str(cell) for cell in column], object)
