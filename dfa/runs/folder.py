"""The run folder."""

from __future__ import annotations

import csv
import fcntl
import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from dfa.basics.files import read_json, write_text
from dfa.errors import DfaError

MODEL, BEST, INIT = "model.safetensors", "best.safetensors", "init.safetensors"
CONFIG, ENCODING, METRICS, SUMMARY = "config.toml", "encoding.json", "metrics.csv", "summary.json"
DIAGNOSTICS, TRACE, ERROR = "diagnostics.csv", "trace.json", "error.txt"
Row = dict[str, float]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def check_free(out: str | None) -> None:
        if out and Path(out).exists() and (not Path(out).is_dir() or any(Path(out).iterdir())):
            raise DfaError(f"{out} already exists, and a run is never overwritten. Choose another --out")

    @staticmethod
    def create(out: str | None, name: str, config: str) -> RunFolder:
        """Creating config.toml claims the folder, so two jobs cannot both have it."""
        stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        for attempt in count(1):
            path = Path(out or (stem if attempt == 1 else f"{stem}-{attempt}"))
            path.mkdir(parents=True, exist_ok=True)
            try:
                with (path / CONFIG).open("x", encoding="utf-8") as file:
                    file.write(config)
                break
            except FileExistsError:
                RunFolder.check_free(out)
        return RunFolder(path)

    def lock(self) -> IO[str]:
        """Held until the file is closed, or its process dies."""
        file = (self.path / ".lock").open("w")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise DfaError(f"another job is writing {self.path}") from None
        except OSError:
            pass  # a file system without locks
        return file

    def add_rows(self, name: str, rows: Sequence[Row], afresh: bool = False) -> None:
        path = self.path / name
        if afresh:
            path.unlink(missing_ok=True)
        if rows:
            with path.open("a", newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]))
                if not file.tell():
                    writer.writeheader()
                writer.writerows(
                    {key: "" if math.isnan(value) else value for key, value in row.items()} for row in rows
                )

    def metrics(self, name: str = METRICS) -> list[Row]:
        with (self.path / name).open(newline="", encoding="utf-8-sig") as file:
            try:
                return [{key: float(cell or "nan") for key, cell in row.items()} for row in csv.DictReader(file)]
            except (ValueError, TypeError, csv.Error) as error:
                raise DfaError(f"{self.path / name} is damaged: {error}") from None

    def write_summary(self, summary: Mapping[str, object]) -> None:
        write_text(self.path / SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")

    def summary(self) -> dict[str, Any]:
        return read_json(self.path / SUMMARY)
