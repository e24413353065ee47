"""Tables as text. DuckDB finds most of the dialect; this file finds the title rows and the header."""

import csv
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, takewhile
from pathlib import Path
from statistics import mode
from typing import IO, Any

import duckdb
from isal import igzip

from dfa.basics.arrays import Array
from dfa.data.delimiters import SPACES, WIDE_SPACES, find_delimiter, is_number, tab_separated, unheaded_index
from dfa.data.opened_table import OpenedTable, check_size, literal
from dfa.data.table import MISSING, NUMBER, tidy
from dfa.errors import DfaError

_HEAD_CHARACTERS = 1 << 21
_SNIFFED_CELLS = 400_000
_CUT_LINES = 50
_WITH_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


@contextmanager
def open_delimited(database: duckdb.DuckDBPyConnection, path: Path, header: bool | None) -> Iterator[OpenedTable]:
    opener: Any = igzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        head = _head(file)
        cut = find_delimiter(head[:_CUT_LINES])
        delimiter = cut.delimiter if cut else None
        # Joined or hand-edited files have mixed line ends, or lines of spaces. DuckDB takes neither.
        untidy = isinstance(file.newlines, tuple) or any(line.isspace() and "\t" not in line for line in head)
        file.seek(0)
        if cut and delimiter in (SPACES, WIDE_SPACES):
            lines, delimiter = tab_separated(file, cut), "\t"
        elif (mark := unheaded_index(head[:_CUT_LINES], delimiter or ",")) or untidy:
            lines = chain(mark, (line if line.strip(" \n") else "\n" for line in file))
        else:
            yield _sniffed(database, literal(path), path, head, delimiter, header)
            return
        with tempfile.NamedTemporaryFile("w+", encoding="utf-8") as copy:
            copy.writelines(lines)
            copy.seek(0)
            yield _sniffed(database, copy.name, path, _head(copy), delimiter, header)


def _head(file: IO[str]) -> list[str]:
    """The first lines. The last may be cut short."""
    return file.read(_HEAD_CHARACTERS).split("\n")


def _sniffed(
    database: duckdb.DuckDBPyConnection,
    source: str,
    path: Path,
    head: list[str],
    delimiter: str | None,
    header: bool | None,
) -> OpenedTable:
    if not any(line.strip() for line in head):
        raise DfaError(f"{path} is empty")
    widest = max(max(map(line.count, delimiter or ",;\t|")) for line in head[:50]) + 1
    check_size(path, path.stat().st_size // (2 * widest), widest)
    title = _title_lines(head, widest, delimiter)
    try:
        dialect = _sniff(database, source, widest, title, delimiter)
    except duckdb.InvalidInputException:
        if not (ragged := _first_ragged(head, delimiter)):
            raise
        raise DfaError(f"{path}: its rows do not all have the same number of cells{ragged}") from None
    numeric = [column["type"] == "DOUBLE" for column in dialect["Columns"]]
    skipped = dialect["SkipRows"]
    skips_data = any(line.count(dialect["Delimiter"]) * 2 >= len(numeric) > 2 for line in head[title:skipped])
    if skips_data or (len(numeric) < 2 and widest > 1):
        raise DfaError(f"{path}: its rows do not all have the same number of cells{_first_ragged(head, delimiter)}")
    delimiter = str(dialect["Delimiter"])

    first, *below = (row for row in csv.reader(head[skipped : skipped + 200], delimiter=delimiter) if row)
    _check_thousands(path, below)
    if header is None:
        header = _is_header(first, below, dialect["HasHeader"])
    notes, index = [], []
    if skipped:
        notes.append(f"skipped {skipped} {'lines' if skipped > 1 else 'line'} above the table")
    if header:
        names = [column["name"] for column in dialect["Columns"]] if dialect["HasHeader"] else first
        names = [tidy(name) or f"column{place}" for place, name in enumerate(names)]
        names[0] = names[0].removeprefix("# ")  # as NumPy writes a header
        index = names[: len(list(takewhile(lambda cell: not tidy(cell), first)))]
    else:
        names = [str(number) for number in range(1, len(numeric) + 1)]
        notes.append("found no header, so the columns are numbered (--header says otherwise)")

    def read(wanted: Mapping[int, str]) -> list[Array]:
        columns = ", ".join(f"c{place}: '{wanted.get(place, 'VARCHAR')}'" for place in range(len(names)))
        query = (
            f"SELECT {'*' if len(wanted) == len(names) else ', '.join(f'c{place}' for place in wanted)} "
            f"FROM read_csv($path, auto_detect=false, hive_partitioning=false, columns={{{columns}}}, "
            "delim=$delimiter, quote='\"', escape=$escape, header=$header, skip=$skip, nullstr=$missing)"
        )
        given = {
            "path": source,
            "delimiter": delimiter,
            "escape": "\\" if dialect["Escape"] == "\\" else '"',
            "header": header,
            "skip": skipped,
            "missing": [""] if set(wanted.values()) == {"VARCHAR"} else list(MISSING),
        }
        return list(database.execute(query, given).fetchnumpy().values())

    return OpenedTable(names, numeric, read, index, header, delimiter == ",", notes)


def _sniff(
    database: duckdb.DuckDBPyConnection, source: str, widest: int, title: int, delimiter: str | None
) -> dict[str, Any]:
    options = "nullstr=$missing, sample_size=$rows, auto_type_candidates=['DOUBLE', 'VARCHAR'], comment=''"
    given = {"path": source, "missing": list(MISSING), "rows": max(50, _SNIFFED_CELLS // widest)}
    if title:
        options += f", skip={title}"
    if delimiter:
        options += ", delim=$delimiter"
        given["delimiter"] = delimiter
    found = database.execute(f"FROM sniff_csv($path, {options})", given)
    return dict(zip([column[0] for column in found.description], found.fetchall()[0], strict=True))


def _check_thousands(path: Path, rows: list[list[str]]) -> None:
    """Beside decimal commas, 1.214 is likely to be over a thousand."""
    if any("," in cell and is_number(cell) for row in rows for cell in row):
        for number, column in enumerate(zip(*rows, strict=False), 1):
            dotted = [cell.strip() for cell in column if "." in cell]
            if dotted and all(map(_WITH_THOUSANDS.fullmatch, dotted)):
                raise DfaError(
                    f"{path}: column {number} has {dotted[0]!r}, and others have decimal commas, so its point could "
                    "mark decimals or thousands. Save the numbers with no thousands separators"
                )


def _is_header(first: list[str], below: list[list[str]], sniffed: bool) -> bool:
    """DuckDB goes by types alone. That misleads it on decimal commas, on a slip in the first row, and on pure text."""
    cells = [cell.strip() for cell in first if cell.strip()]
    if len(cells) > 2 and cells == list(map(str, range(len(cells)))):  # how pandas names columns
        return True
    numbers = sum(is_number(cell) for cell in cells)
    heads_numbers = any(
        cell.strip() not in MISSING and not is_number(cell) and is_number(under)
        for row in below[:5]
        for cell, under in zip(first, row, strict=False)
    )
    if bool(numbers) != heads_numbers:
        return heads_numbers
    recurring = sum(
        any(row[index : index + 1] == [cell] and row != first for row in below)
        for index, cell in enumerate(first)
        if cell
    )
    return sniffed and 2 * max(numbers, recurring) <= len(cells)


def _title_lines(head: list[str], widest: int, delimiter: str | None) -> int:
    """Leading lines with at most one cell filled.

    A spreadsheet pads them to the table's width, which hides them from DuckDB.
    """
    marks = re.escape(delimiter) if delimiter else r"[,;\t|]"
    rows = [[cell for cell in re.split(marks, line) if cell.strip('" ')] for line in head[:30]]
    starts = (number for number, cells in enumerate(rows) if len(cells) > 1 or any(map(NUMBER.fullmatch, cells)))
    return next(starts, 0) if widest > 2 else 0


def _first_ragged(head: list[str], delimiter: str | None) -> str:
    delimiter = delimiter or max(",;\t|", key=lambda mark: sum(line.count(mark) for line in head[:50]))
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
