"""The run folder."""

from __future__ import annotations

import csv
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from dfa.errors import DfaError

MODEL, BEST, CONFIG, METRICS, SUMMARY, ERROR, TRACE = (
    "model.safetensors", "best.safetensors", "config.toml", "metrics.csv", "summary.json", "error.txt", "trace.json",
)  # fmt: skip


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Writes a file under another name, and gives it its own only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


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

    def add_metrics(self, row: Mapping[str, object]) -> None:
        with (self.path / METRICS).open("a", newline="") as file:
            writer = csv.DictWriter(file, list(row))
            if not file.tell():
                writer.writeheader()
            writer.writerow(row)

    def metrics(self) -> list[dict[str, float]]:
        with (self.path / METRICS).open(newline="", encoding="utf-8-sig") as file:
            try:
                return [{name: float(cell or "nan") for name, cell in row.items()} for row in csv.DictReader(file)]
            except (ValueError, TypeError, csv.Error) as error:
                raise DfaError(f"{self.path / METRICS} is damaged: {error}") from None

    def write_summary(self, summary: Mapping[str, object]) -> None:
        write_text(self.path / SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")

    def summary(self) -> dict[str, Any]:
        return read_json(self.path / SUMMARY)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DfaError(f"{path} is damaged: {error}") from None
