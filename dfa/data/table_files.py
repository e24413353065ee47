"""CSV, TSV and Parquet files. DuckDB finds the dialect, any title rows and the header."""

import csv
import glob
import re
import tempfile
from pathlib import Path
from statistics import mode
from typing import Any

import duckdb
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError

from dfa import machine
from dfa.data.samples import Array
from dfa.data.table import MISSING, Table, distinct, slips, tidy
from dfa.errors import DfaError

MOST_COLUMNS = 20_000
_SNIFFED_CELLS = 400_000
_WIDE = 100
"""A table of more columns is read in single precision, which halves its memory."""


def read_table(path: Path) -> Table:
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": "",
    }
    try:
        with duckdb.connect(config=settings | {"threads": len(machine.usable_cores())}) as database:
            table = _parquet(database, path) if path.suffix.lower() == ".parquet" else _text_table(database, path)
    except UnicodeDecodeError:
        raise DfaError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'") from None
    except (duckdb.Error, EOFError, igzip.BadGzipFile, IsalError) as error:
        lines = [line.strip() for line in str(error).partition("Possible")[0].splitlines() if line.strip()]
        raise DfaError(f"{path} cannot be read as a table: {' '.join(lines[:3])[:400]}") from None
    filled = np.zeros(len(table), bool)
    for name in table.columns:
        filled |= table.filled(name)
        if filled.all():
            break
    if not filled.any():
        raise DfaError(f"{path} has no rows of data")
    return table.rows(filled)


def _parquet(database: duckdb.DuckDBPyConnection, path: Path) -> Table:
    relation = database.read_parquet(_literal(path))
    (rows,) = relation.count("*").fetchall()[0]
    _check_size(path, rows, len(relation.columns))
    numeric = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?$|FLOAT$|DOUBLE$|DECIMAL")
    if nested := [
        name
        for name, kind in zip(relation.columns, relation.types, strict=True)
        if re.search(r"\[|STRUCT|MAP|BLOB", str(kind))
    ]:
        raise DfaError(f"{path}: column {nested[0]!r} holds lists or bytes. Give each number a column of its own")
    kinds = [_float_type(len(relation.columns)) if numeric.match(str(kind)) else "VARCHAR" for kind in relation.types]
    cast = relation.project(", ".join(f"#{index}::{kind} AS c{index}" for index, kind in enumerate(kinds, 1)))
    notes: list[str] = []
    return Table(str(path), _columns(relation.columns, cast.fetchnumpy(), path, notes), True, notes=notes)


def _literal(path: Path) -> str:
    """DuckDB would take brackets and stars for a pattern."""
    return glob.escape(str(path.absolute()))


def _text_table(database: duckdb.DuckDBPyConnection, path: Path) -> Table:
    opener: Any = igzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        head = file.read(1 << 21).split("\n")
        if not isinstance(file.newlines, tuple) and not any(line.isspace() and "\t" not in line for line in head):
            return _delimited(database, _literal(path), path, head)
        # Joined or hand-edited files have mixed line ends, or lines of spaces. DuckDB takes neither.
        file.seek(0)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
            copy.writelines(line if line.strip(" \n") else "\n" for line in file)
            copy.flush()
            return _delimited(database, copy.name, path, [line if line.strip(" ") else "" for line in head])


def _delimited(database: duckdb.DuckDBPyConnection, source: str, path: Path, head: list[str]) -> Table:
    if not any(line.strip() for line in head):
        raise DfaError(f"{path} is empty")
    widest = max(max(map(line.count, ",;\t|")) for line in head[:50]) + 1
    _check_size(path, path.stat().st_size // (2 * widest), widest)
    title = _title_lines(head, widest)
    common = {"path": source, "missing": list(MISSING)}

    def sniff(decimal: str) -> dict[str, Any]:
        options = (
            "nullstr=$missing, sample_size=$rows, decimal_separator=$decimal, auto_type_candidates=['DOUBLE', "
            "'VARCHAR'], comment=''"
        )
        found = database.execute(
            f"FROM sniff_csv($path, {options}{f', skip={title}' * bool(title)})",
            common | {"rows": max(50, _SNIFFED_CELLS // widest), "decimal": decimal},
        )
        return dict(zip([column[0] for column in found.description], found.fetchall()[0], strict=True))

    dialect = sniff(".")
    kinds = [column["type"] for column in dialect["Columns"]]
    if dialect["Delimiter"] != "," and "VARCHAR" in kinds and dialect["HasHeader"]:
        # With decimal commas every cell looks like text, and then any first row looks like a header.
        other = sniff(",")
        if other["Delimiter"] == dialect["Delimiter"] and not other["HasHeader"]:
            dialect["HasHeader"] = False
    delimiter, skipped = dialect["Delimiter"], dialect["SkipRows"]
    if len(kinds) < 2 and widest > 1:
        raise DfaError(f"{path}: its rows do not all have the same number of cells{_first_ragged(head)}")
    if any(line.count(delimiter) * 2 >= len(kinds) > 2 for line in head[title:skipped]):
        raise DfaError(f"{path}: its rows do not all have the same number of cells{_first_ragged(head)}")

    def read(types: list[str]) -> dict[str, Array]:
        columns = "{" + ", ".join(f"c{index}: '{kind}'" for index, kind in enumerate(types)) + "}"
        options = (
            f"auto_detect=false, columns={columns}, delim=$delimiter, quote='\"', escape=$escape, header=$header, "
            "skip=$skip, nullstr=$missing"
        )
        given = {
            "delimiter": delimiter,
            "escape": "\\" if dialect["Escape"] == "\\" else '"',
            "header": dialect["HasHeader"],
            "skip": skipped,
        }
        return database.execute(f"FROM read_csv($path, {options})", common | given).fetchnumpy()

    try:
        cells = read([_float_type(len(kinds)) if kind == "DOUBLE" else kind for kind in kinds])
    except duckdb.ConversionException:  # text turned up below the rows that were sniffed
        cells = read(["VARCHAR"] * len(kinds))
    names = [
        column["name"] if dialect["HasHeader"] else str(index) for index, column in enumerate(dialect["Columns"], 1)
    ]
    notes = [f"skipped {skipped} line{'s' * (skipped > 1)} above the table"] * bool(skipped)
    return Table(str(path), _columns(names, cells, path, notes), dialect["HasHeader"], delimiter == ",", notes)


def _title_lines(head: list[str], widest: int) -> int:
    """Leading lines with at most one cell filled.

    A spreadsheet pads them to the table's width, which hides them from DuckDB.
    """
    filled = [sum(bool(cell.strip('" ')) for cell in re.split(r"[,;\t|]", line)) for line in head[:30]]
    return next((number for number, count in enumerate(filled) if count > 1), 0) if widest > 2 else 0


def _first_ragged(head: list[str]) -> str:
    delimiter = max(",;\t|", key=lambda mark: sum(line.count(mark) for line in head[:50]))
    rows = list(csv.reader(head[:-1] or head, delimiter=delimiter))
    usual = mode(len(row) for row in rows if row)
    return next(
        (
            f": row {number} has {len(row)}, and most have {usual}"
            for number, row in enumerate(rows, 1)
            if row and len(row) != usual
        ),
        "",
    )


def _float_type(columns: int) -> str:
    return "FLOAT" if columns > _WIDE else "DOUBLE"


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DfaError(f"{path} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Save wide data as .npy")
    machine.require_memory(rows * columns * 8, str(path), ". Save it as .npy files, which train from the disk")


def _columns(names: list[str], cells: dict[str, Any], path: Path, notes: list[str]) -> dict[str, Array]:
    columns = {}
    for name, column in zip(map(tidy, names), cells.values(), strict=True):
        if column.dtype.kind == "f":
            column = np.ma.filled(column, np.nan)
        else:
            values, where = distinct(np.ma.filled(column, ""))
            values, which = distinct(
                np.array(["" if (text := tidy(value)) in MISSING else text for value in values], object)
            )
            mended = slips(values, np.bincount(which[where]).tolist()) if len(values) <= 1000 else {}
            notes += [f"read {slip!r} as {word!r} in {name!r}" for slip, word in mended.items()]
            column = np.array([mended.get(value, value) for value in values], object)[which[where]]
        if name in columns:
            raise DfaError(f"{path} has two columns named {name!r}")
        columns[name] = column
    # A sheet's empty margins come out as columns with no name and no cells.
    blank = [
        name
        for name in columns
        if re.fullmatch(r"(column)?\d+", name) and not Table("", columns, True).filled(name).any()
    ]
    return {name: column for name, column in columns.items() if name not in blank} or columns
