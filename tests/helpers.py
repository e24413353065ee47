import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from dfa.parallel.launcher import launch
from dfa.parallel.world import World
from dfa.training.console import Console
from dfa.training.precedent import starting_settings
from dfa.training.trainer import train

ROOT = Path(__file__).parents[1]


def start(*words, ranks=1, env=None, launcher=None, **options):
    command = [*(launcher or (launch(ranks) if ranks > 1 else [])), sys.executable, *map(str, words)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        command, text=True, env=os.environ | (env or {}), start_new_session=True, **pipes, **options
    )


def finish(job, timeout=120):
    try:
        out, err = job.communicate(timeout=timeout)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def python(*words, timeout=120, **options):
    return finish(start(*words, **options), timeout)


def succeed(module, *words, **options):
    done = python("-m", module, *words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refuse(module, *words, **options):
    """The job's one message."""
    done = python("-m", module, *words, **options)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr, done.stderr
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    return message


def train_here(**given):
    """Trains in this process, and returns the run folder."""
    out = given.pop("out", None) or tempfile.mkdtemp(dir=".")
    train(
        World(),
        World().from_root(lambda: starting_settings({"device": "opencl:cpu", **given, "out": out})),
        Console(False),
    )
    return Path(out).absolute()


def tensors(folder):
    return load_file(Path(folder) / "model.safetensors")


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def assert_identical(one, other):
    assert one.keys() == other.keys()
    for name in one:
        assert one[name].tobytes() == other[name].tobytes(), name


def assert_close(actual, expected, tolerance):
    """Within `tolerance` of each tensor's largest entry. A NaN fails."""
    for name in expected:
        assert np.abs(actual[name] - expected[name]).max() <= tolerance * np.abs(expected[name]).max(), name


def train_many(ranks, configurations, plugin="", **options):
    """Trains each configuration within one MPI job, to save on start-up. Returns their folders."""
    configurations = [{"device": "opencl:cpu", **given, "out": tempfile.mkdtemp(dir=".")} for given in configurations]
    done = python(ROOT / "tests/many_runs.py", json.dumps(configurations), plugin, ranks=ranks, **options)
    assert done.returncode == 0, done.stderr
    return [Path(given["out"]) for given in configurations]
