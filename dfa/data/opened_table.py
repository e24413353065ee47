"""What is known of a table's file before its cells are read."""

import glob
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.errors import DfaError

MOST_COLUMNS = 20_000


@dataclass(frozen=True)
class OpenedTable:
    names: list[str]
    numeric: list[bool]
    read: Callable[[Mapping[int, str]], list[Array]]
    """Takes the places of some columns, each with a type of DuckDB's. Text comes as it was written."""
    index: list[str]
    """The columns that hold a data frame's index."""
    has_header: bool = True
    commas_separate: bool = False
    notes: list[str] = field(default_factory=list)


def literal(path: Path) -> str:
    """DuckDB would take brackets and stars for a pattern."""
    return glob.escape(str(path.absolute()))


def check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DfaError(f"{path} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Save wide data as .npy")
    machine.require_memory(rows * columns * 8, str(path), ". Save it as .npy files, which train from the disk")
