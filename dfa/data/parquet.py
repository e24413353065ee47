"""Parquet files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import duckdb

from dfa.basics.arrays import Array
from dfa.data.opened_table import OpenedTable, check_size, literal
from dfa.data.table import tidy
from dfa.errors import DfaError

_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?$|FLOAT$|DOUBLE$|DECIMAL")
_NESTED = re.compile(r"\[|STRUCT|MAP|BLOB")


def open_parquet(database: duckdb.DuckDBPyConnection, path: Path) -> OpenedTable:
    # A folder named like lr=0.1 would otherwise add a column.
    relation = database.read_parquet(literal(path), hive_partitioning=False)
    (rows,) = relation.count("*").fetchall()[0]
    check_size(path, rows, len(relation.columns))
    names, kinds = list(map(tidy, relation.columns)), list(map(str, relation.types))
    for name, kind in zip(names, kinds, strict=True):
        if _NESTED.search(kind):
            raise DfaError(f"{path}: column {name!r} holds lists or bytes. Give each number a column of its own")

    def read(wanted: Mapping[int, str]) -> list[Array]:
        casts = ", ".join(f"#{place + 1}::{kind} AS c{place}" for place, kind in wanted.items())
        return list(relation.project(casts).fetchnumpy().values())

    return OpenedTable(names, [bool(_NUMERIC.match(kind)) for kind in kinds], read, _index(database, path))


def _index(database: duckdb.DuckDBPyConnection, path: Path) -> list[str]:
    """pandas lists its index's columns in the file's metadata."""
    query = "SELECT value FROM parquet_kv_metadata($path) WHERE key = 'pandas'"
    found = database.execute(query, {"path": literal(path)}).fetchall()
    try:
        listed = json.loads(found[0][0])["index_columns"] if found else []
        return [tidy(name) for name in listed if isinstance(name, str)]
    except (ValueError, LookupError, TypeError) as error:
        raise DfaError(f"{path} has damaged pandas metadata: {error!r}") from None
