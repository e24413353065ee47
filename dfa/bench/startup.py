"""Times the default job from launch to end: with empty caches, on 15 ranks, and beside busy programs."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import environ
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from dfa.basics import machine
from dfa.bench import jobs
from dfa.bench.markdown import table
from dfa.parallel.launcher import launch

_ROUNDS, _RANKS = 5, 15
_EMPTY_KERNEL = """
import pyopencl as cl
context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
queue = cl.CommandQueue(context)
cl.Kernel(cl.Program(context, "kernel void nothing() {}").build(), "nothing")(queue, (1,), (1,)).wait()
"""
_LIBRARIES = "import numpy, pyopencl; from mpi4py import MPI"
_ALL_IMPORTS = f"{_LIBRARIES}; import dfa.extend, dfa.training.trainer, dfa.devices.opencl.cpu"
_LONGER = "--layers", "2x400", "--epochs", "30"


def measure() -> dict[str, Any]:
    _train(_RANKS)
    rounds = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            times = {
                "empty kernel": _python("-c", _EMPTY_KERNEL, POCL_CACHE_DIR=one, XDG_CACHE_HOME=one),
                "cold": _train(DFA_CACHE=other),
                "libraries": _python("-c", _LIBRARIES, ranks=_RANKS),
                "imports": _python("-c", _ALL_IMPORTS, ranks=_RANKS),
            }
        times |= {"one": _train(), "longer": _train(1, *_LONGER), "ranks": _train(_RANKS)}
        with _busy_programs():
            times |= {"busy one": _train(), "busy longer": _train(1, *_LONGER), "busy ranks": _train(_RANKS)}
        rounds.append(times)
    return {"seconds": {name: median(times[name] for times in rounds) for name in rounds[0]}}


def _python(*words: str, ranks: int = 1, **variables: str) -> float:
    command, began = [*(launch(ranks) if ranks > 1 else []), sys.executable, *words], perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=environ | variables)
    return perf_counter() - began


def _train(ranks: int = 1, *flags: str, **variables: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        return _python("-m", "dfa.train", "--out", str(Path(out, "run")), *flags, ranks=ranks, **variables)


@contextmanager
def _busy_programs() -> Iterator[None]:
    """One for each core."""
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in machine.usable_cores()]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def as_table(result: Mapping[str, Any]) -> str:
    seconds = result["seconds"]
    pairs = [
        ("The default job, with empty caches", "cold", "A process that compiles an empty kernel", "empty kernel"),
        (f"On {_RANKS} ranks", "ranks", f"{_RANKS} ranks that import NumPy, pyopencl and mpi4py", "libraries"),
        (f"On {_RANKS} ranks", "ranks", "The same, with dfa's own imports", "imports"),
        ("One process, beside a busy program on each core", "busy one", "Alone", "one"),
        (f"The same, with `{' '.join(_LONGER)}`", "busy longer", "Alone", "longer"),
        (f"{_RANKS} ranks, beside a busy program on each core", "busy ranks", "Alone", "ranks"),
    ]
    rows = [
        [what, against, f"{seconds[own]:.2f}", f"{seconds[other]:.2f}", f"{seconds[own] / seconds[other]:.2f}x"]
        for what, own, against, other in pairs
    ]
    return "\n\n".join(
        [
            "# Starting up, and busy neighbours",
            f"{jobs.hardware()}. Seconds from launch to end, as the median of {_ROUNDS} interleaved rounds. "
            "Written by `python -m dfa.bench startup`.",
            table(["Job", "Against", "Seconds", "Its seconds", "Ratio"], rows, 2),
        ]
    )
