"""What separates the cells of a text table, where DuckDB would guess wrongly: decimal commas, and spaces."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dfa.data.table import NUMBER

SPACES, WIDE_SPACES = "spaces", "two or more spaces"
"""Columns that are aligned, rather than delimited. With the second, a cell may hold single spaces."""
_COMMA_NUMBER = re.compile(r"[+-]?[\d.]*,\d+([eE][+-]?\d+)?")
_ALIGNED_NUMBERS = re.compile(r"\d {2,}[-+.\d]")
_WIDE_GAP = re.compile(r"\s{2,}|\t")


class Cut(NamedTuple):
    """The result of cutting some lines at one delimiter."""

    delimiter: str
    width: int
    """The commonest number of cells."""
    rows: list[list[str]]
    """Those of that width. There are none if the delimiter does not suit."""


def find_delimiter(lines: list[str]) -> Cut | None:
    """None leaves the choice to DuckDB."""
    lines = [line for line in lines if line.strip()]
    commas = _cut(lines, ",")
    other = max((_cut(lines, mark) for mark in "\t;|"), key=_regular_rows)
    aligned = max((_cut(lines, gap) for gap in (SPACES, WIDE_SPACES)), key=_regular_rows)
    rivals = max(len(commas.rows), len(other.rows), len(lines) / 2, 1)
    if len(aligned.rows) >= rivals and _is_aligned(aligned, other, lines[0]):
        return aligned
    if len(other.rows) > len(commas.rows):
        return other
    if other.rows and len(other.rows) == len(commas.rows) and all(map(_has_only_decimal_commas, other.rows[1:])):
        return other
    return None


def tab_separated(lines: Iterable[str], cut: Cut) -> Iterator[str]:
    """The lines of an aligned table, with a tab between cells."""
    above = ""  # the last line before the first whole row
    lines = iter(lines)
    for line in lines:
        line = line.removeprefix("# ")  # as NumPy writes a header
        cells = _aligned_cells(line, cut.delimiter)
        if len(cells) == cut.width:
            yield _line_above(above, cells, cut)
            yield _joined(cells)
            break
        if above:
            yield _joined([above.strip()])
        above = line
    for line in lines:
        yield _joined(_aligned_cells(line, cut.delimiter))


def unheaded_index(lines: list[str], delimiter: str) -> str:
    """The delimiter that the header lacks, if R or pandas has given the rows' names no heading. Otherwise nothing."""
    header, below = _cut(lines[:1], delimiter), _cut(lines[1:], delimiter)
    if not (header.rows and len(below.rows) > 1 and header.width == below.width - 1):
        return ""
    names = [row[0] for row in below.rows]
    are_names = len(set(names)) == len(names) and not any(is_number(name) and not name.isdecimal() for name in names)
    ends_with_a_cell = any(row[-1].strip() for row in below.rows)
    heads_data = not any(map(is_number, header.rows[0])) and any(map(is_number, below.rows[0]))
    return delimiter if are_names and ends_with_a_cell and heads_data else ""


def _line_above(line: str, first_row: list[str], cut: Cut) -> str:
    """It is a title, unless the first row is data and the line could be its header."""
    cells = _aligned_cells(line, cut.delimiter)
    if cells and any(map(is_number, first_row)):
        if len(cells) == cut.width - 1 and not any(map(is_number, cells)):
            return _joined(["", *cells])  # R and pandas give their row names no heading
        if len(cells) > cut.width or any(map(is_number, cells)):
            return _joined(cells)  # to be refused as ragged
    return _joined([line.strip()]) if line else ""


def _cut(lines: list[str], delimiter: str) -> Cut:
    if delimiter in (SPACES, WIDE_SPACES):
        rows = [_aligned_cells(line, delimiter) for line in lines if not _is_delimited(line)]
    else:
        try:
            rows = list(csv.reader(lines, delimiter=delimiter))
        except csv.Error:  # with the wrong delimiter, a whole line is one oversized cell
            rows = []
    width = max(Counter(map(len, rows)).items(), key=lambda entry: entry[::-1], default=(0, 0))[0]
    return Cut(delimiter, width, [row for row in rows if len(row) == width > 1])


def _regular_rows(cut: Cut) -> int:
    return len(cut.rows)


def _is_delimited(line: str) -> bool:
    unquoted = re.sub(r'"[^"]*"', "", line)
    if ";" in unquoted or "|" in unquoted:
        return True
    return "," in unquoted and not _has_only_decimal_commas(unquoted.split())


def _is_aligned(aligned: Cut, other: Cut, first_line: str) -> bool:
    """Text with spaces in it can look aligned too, in a table of one column or with tabs."""
    if other.delimiter == "\t" and len(other.rows) == len(aligned.rows):
        return any(_ALIGNED_NUMBERS.search(cell) for row in other.rows for cell in row)
    if aligned.width > 2:
        return True
    numbers = max(sum(map(is_number, row)) for row in aligned.rows)
    return numbers == 2 or (numbers == 1 and len(first_line.split()) > 1)  # "Zone 1" under "zone" is one cell


def _has_only_decimal_commas(cells: list[str]) -> bool:
    return all(_COMMA_NUMBER.fullmatch(cell.strip()) for cell in cells if "," in cell)


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.strip().replace(",", ".")))


def _aligned_cells(line: str, gap: str) -> list[str]:
    line = line.strip()
    if gap == WIDE_SPACES:
        return [cell.strip('"') for cell in _WIDE_GAP.split(line)] if line else []
    if '"' not in line:
        return line.split()
    return next(csv.reader([line.replace("\t", " ")], delimiter=" ", skipinitialspace=True))


def _joined(cells: list[str]) -> str:
    line = "\t".join(cells)
    if '"' in line:
        line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in cells)
    return line + "\n"
