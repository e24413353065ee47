"""A table's file as a `Table`. DuckDB parses it, as `delimited.py` or `parquet.py` directs."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.data.delimited import open_delimited
from dfa.data.opened_table import OpenedTable
from dfa.data.parquet import open_parquet
from dfa.data.table import WIDE, Table, fits_single, tidy_columns
from dfa.errors import DfaError


def read_table(path: Path, header: bool | None = None) -> Table:
    """`header` says whether there is one, in place of finding out."""
    with _opened(path, header) as file:
        columns = tidy_columns(path, file.names, _cells(file), file.notes)
    table = Table(
        str(path), columns, file.has_header, file.commas_separate, file.notes, partial(_spelling, path, header)
    ).with_index(file.index)
    if not (filled := table.filled_rows()).any():
        raise DfaError(f"{path} has no rows of data")
    table = table.rows(np.arange(len(table)) <= np.flatnonzero(filled)[-1])
    first, *others = table.columns
    if not table.has_header and len(others) > 1 and _counts_rows(table.columns[first]):
        return table.with_index([first])
    return table


def _counts_rows(cells: Array) -> bool:
    """From 0 or 1, in any order. In a few rows that could be chance."""
    if cells.dtype.kind != "f" or len(cells) < 20 or cells.min() not in (0, 1):
        return False
    return np.array_equal(np.sort(cells), cells.min() + np.arange(len(cells)))


@contextmanager
def _opened(path: Path, header: bool | None) -> Iterator[OpenedTable]:
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": "",
        "threads": machine.own_core_count(),
    }
    try:
        with duckdb.connect(config=settings) as database:
            if path.suffix.lower() == ".parquet":
                yield open_parquet(database, path)
            else:
                with open_delimited(database, path, header) as file:
                    yield file
    except UnicodeDecodeError:
        raise DfaError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'") from None
    except (duckdb.Error, csv.Error, EOFError, igzip.BadGzipFile, IsalError) as error:
        lines = [line.strip() for line in str(error).partition("Possible")[0].splitlines() if line.strip()]
        raise DfaError(f"{path} cannot be read as a table: {' '.join(lines[:3])[:400]}") from None


def _cells(file: OpenedTable) -> list[Array]:
    """A wide table is read in single precision, and then again for any columns that this would blur."""
    number = "FLOAT" if len(file.names) > WIDE else "DOUBLE"
    try:
        cells = file.read({place: number if numeric else "VARCHAR" for place, numeric in enumerate(file.numeric)})
    except duckdb.ConversionException:  # text, or a huge number, turned up below the rows that were sniffed
        return file.read(dict.fromkeys(range(len(file.names)), "VARCHAR"))
    blurred = [place for place, column in enumerate(cells) if column.dtype == np.float32 and not fits_single(column)]
    if blurred:
        for place, column in zip(blurred, file.read(dict.fromkeys(blurred, "DOUBLE")), strict=True):
            cells[place] = column
    return cells


def _spelling(path: Path, header: bool | None, name: str) -> Array:
    with _opened(path, header) as file:
        return np.asarray(np.ma.filled(file.read({file.names.index(name): "VARCHAR"})[0], ""))
