"""Runs the product's own commands as a user would."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dfa.basics import machine
from dfa.basics.files import write_text
from dfa.config.settings import DEFAULT_LAYERS, as_text, flag
from dfa.config.sources import resolve
from dfa.errors import DfaError
from dfa.network.layers import is_pool
from dfa.parallel.launcher import launch
from dfa.runs.folder import RunFolder


def python_module(module: str, arguments: Sequence[str], ranks: int = 1, launcher: str | None = None) -> str:
    """Returns what the command printed."""
    command = [*(launch(ranks, launcher) if ranks > 1 else []), sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise DfaError(done.stderr.strip().removeprefix("error: ") or f"{module} ended with status {done.returncode}")
    return done.stdout


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [
        (flag(name) if value else flag(f"no_{name}")) if isinstance(value, bool) else f"{flag(name)}={as_text(value)}"
        for name, value in settings.items()
        if value is not None
    ]


def train(
    settings: Mapping[str, Any], ranks: int = 1, launcher: str | None = None
) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """A run's summary and metrics.

    Its folder is temporary, and under the current one so that a cluster's hosts see it.
    """
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as out:
        python_module("dfa.train", as_flags({**settings, "out": out}), ranks, launcher)
        folder = RunFolder(Path(out))
        return folder.summary(), folder.metrics()


def hidden_layers(preset: str) -> list[int | str]:
    return [word for word in resolve({"preset": preset}).layers or DEFAULT_LAYERS if not is_pool(str(word))]


def peer_versions(*names: str) -> dict[str, str]:
    try:
        return {name: importlib.metadata.version(name) for name in (*names, "numpy")}
    except importlib.metadata.PackageNotFoundError as error:
        raise DfaError(
            f"{error.name} is not installed. Install the `peers` extra: DFA_EXTRAS=peers scripts/run ..."
        ) from None


def hardware() -> str:
    """Virtual machines give one name to several generations of processor, so the vectors are named too."""
    parts = machine.processor_name(), machine.vector_extension(), f"{len(machine.usable_cores())} cores"
    return ", ".join(filter(None, parts))


def result_path(out: str | None, name: str, gpu: str = "") -> Path:
    """Results are kept by hardware, so that one machine's never replace another's."""
    words = re.sub(r"\(r\)|\(tm\)|processor|cpu", "", (gpu or hardware()).lower())
    slug = re.sub(r"[^a-z0-9.]+", "-", words).strip("-")
    folder = Path(out or f"results/{slug}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.json"


def save_result(path: Path, kind: str, result: Mapping[str, Any]) -> None:
    text = json.dumps({"kind": kind, "hardware": hardware(), **result}, ensure_ascii=False)
    rounded = json.loads(text, parse_float=lambda digits: float(f"{float(digits):.5g}"))
    write_text(path, json.dumps(rounded, indent=1, ensure_ascii=False) + "\n")
