"""CSV, TSV and Parquet files. DuckDB finds the dialect, any title rows and the header."""

import csv
import glob
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import duckdb
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError

from dfa import machine
from dfa.data.samples import Array
from dfa.data.table import MISSING, NUMBER, Table, float_type, tidy_columns
from dfa.errors import DfaError

MOST_COLUMNS = 20_000
_SNIFFED_CELLS = 400_000


def read_table(path: Path, header: bool | None = None, as_text: bool = False) -> Table:
    """`header` says whether there is one, in place of finding out."""
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": "",
    }
    try:
        with duckdb.connect(config=settings | {"threads": len(machine.usable_cores())}) as database:
            table = (
                _parquet(database, path)
                if path.suffix.lower() == ".parquet"
                else _text_table(database, path, header, as_text)
            )
    except UnicodeDecodeError:
        raise DfaError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'") from None
    except (duckdb.Error, csv.Error, EOFError, igzip.BadGzipFile, IsalError) as error:
        lines = [line.strip() for line in str(error).partition("Possible")[0].splitlines() if line.strip()]
        raise DfaError(f"{path} cannot be read as a table: {' '.join(lines[:3])[:400]}") from None
    if not (filled := table.filled_rows()).any():
        raise DfaError(f"{path} has no rows of data")
    table = table.rows(np.arange(len(table)) <= np.flatnonzero(filled)[-1])
    return replace(table, spelling=lambda name: read_table(path, header, as_text=True).text(name))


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
    return Table(str(path), tidy_columns(path, relation.columns, cast.fetchnumpy().values(), notes), True, notes=notes)


def _literal(path: Path) -> str:
    """DuckDB would take brackets and stars for a pattern."""
    return glob.escape(str(path.absolute()))


def _text_table(database: duckdb.DuckDBPyConnection, path: Path, header: bool | None, as_text: bool) -> Table:
    opener: Any = igzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        head = file.read(1 << 21).split("\n")
        if not isinstance(file.newlines, tuple) and not any(line.isspace() and "\t" not in line for line in head):
            return _delimited(database, _literal(path), path, head, header, as_text)
        # Joined or hand-edited files have mixed line ends, or lines of spaces. DuckDB takes neither.
        file.seek(0)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
            copy.writelines(line if line.strip(" \n") else "\n" for line in file)
            copy.flush()
            return _delimited(
                database, copy.name, path, [line if line.strip(" ") else "" for line in head], header, as_text
            )


def _delimited(
    database: duckdb.DuckDBPyConnection, source: str, path: Path, head: list[str], header: bool | None, as_text: bool
) -> Table:
    if not any(line.strip() for line in head):
        raise DfaError(f"{path} is empty")
    widest = max(max(map(line.count, ",;\t|")) for line in head[:50]) + 1
    _check_size(path, path.stat().st_size // (2 * widest), widest)
    title = _title_lines(head, widest)
    common = {"path": source, "missing": list(MISSING)}

    options = "nullstr=$missing, sample_size=$rows, auto_type_candidates=['DOUBLE', 'VARCHAR'], comment=''"
    sniffing = f"FROM sniff_csv($path, {options}{f', skip={title}' * bool(title)})"
    found = database.execute(sniffing, common | {"rows": max(50, _SNIFFED_CELLS // widest)})
    dialect = dict(zip([column[0] for column in found.description], found.fetchall()[0], strict=True))
    kinds = [column["type"] for column in dialect["Columns"]]
    delimiter, skipped = dialect["Delimiter"], dialect["SkipRows"]
    if len(kinds) < 2 and widest > 1:
        raise DfaError(f"{path}: its rows do not all have the same number of cells{_first_ragged(head)}")
    if any(line.count(delimiter) * 2 >= len(kinds) > 2 for line in head[title:skipped]):
        raise DfaError(f"{path}: its rows do not all have the same number of cells{_first_ragged(head)}")

    first, *below = (row for row in csv.reader(head[skipped : skipped + 200], delimiter=delimiter) if row)
    if header is None:
        header = _is_header(first, below, dialect["HasHeader"])

    def read(types: list[str]) -> dict[str, Array]:
        columns = "{" + ", ".join(f"c{index}: '{kind}'" for index, kind in enumerate(types)) + "}"
        options = (
            f"auto_detect=false, columns={columns}, delim=$delimiter, quote='\"', escape=$escape, header=$header, "
            "skip=$skip, nullstr=$missing"
        )
        given = {
            "delimiter": delimiter,
            "escape": "\\" if dialect["Escape"] == "\\" else '"',
            "header": header,
            "skip": skipped,
        }
        return database.execute(f"FROM read_csv($path, {options})", common | given).fetchnumpy()

    try:
        cells = read([_float_type(len(kinds)) if kind == "DOUBLE" and not as_text else "VARCHAR" for kind in kinds])
    except duckdb.ConversionException:  # text turned up below the rows that were sniffed
        cells = read(["VARCHAR"] * len(kinds))
    names = [column["name"] for column in dialect["Columns"]] if dialect["HasHeader"] else first
    names = names if header else [str(number) for number in range(1, len(kinds) + 1)]
    notes = [f"skipped {skipped} line{'s' * (skipped > 1)} above the table"] * bool(skipped)
    notes += ["found no header, so the columns are numbered (--header says otherwise)"] * (not header)
    return Table(str(path), tidy_columns(path, names, cells.values(), notes), header, delimiter == ",", notes)


def _is_header(first: list[str], below: list[list[str]], sniffed: bool) -> bool:
    """DuckDB goes by types alone. That misleads it on decimal commas, on a slip in the first row, and on pure text."""
    cells = [cell.strip() for cell in first if cell.strip()]
    if len(cells) > 2 and cells == list(map(str, range(len(cells)))):  # how pandas names columns
        return True
    numbers = sum(bool(NUMBER.fullmatch(cell.replace(",", "."))) for cell in cells)
    recurring = sum(
        any(row[index : index + 1] == [cell] and row != first for row in below)
        for index, cell in enumerate(first)
        if cell
    )
    return sniffed and 2 * max(numbers, recurring) <= len(cells)


def _title_lines(head: list[str], widest: int) -> int:
    """Leading lines with at most one cell filled.

    A spreadsheet pads them to the table's width, which hides them from DuckDB.
    """
    rows = [[cell for cell in re.split(r"[,;\t|]", line) if cell.strip('" ')] for line in head[:30]]
    starts = (number for number, cells in enumerate(rows) if len(cells) > 1 or any(map(NUMBER.fullmatch, cells)))
    return next(starts, 0) if widest > 2 else 0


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
    return "FLOAT" if float_type(columns) is np.float32 else "DOUBLE"


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DfaError(f"{path} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Save wide data as .npy")
    machine.require_memory(rows * columns * 8, str(path), ". Save it as .npy files, which train from the disk")
