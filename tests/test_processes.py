"""A model among threads and forks, and `fit` among signals."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import python, summary

import dfa

X = np.random.default_rng(0).normal(size=(900, 20)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize("rows", [1, 16, 300])
def test_threads_share_models(rows):
    models = [dfa.fit(X, Y, epochs=1, seed=seed) for seed in range(2)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda first: models[first % 2].outputs(X[first : first + rows]), range(500)))
    expected = [model.outputs(X) for model in models]
    for first, outputs in enumerate(found):
        np.testing.assert_array_equal(outputs, expected[first % 2][first : first + rows])


FORKING = """
import multiprocessing, numpy as np, dfa
x = np.random.default_rng(0).normal(size=(500, 200))
flags = dict(layers=[256, 256], epochs=1, threads=2)
model = dfa.fit(x, x[:, 0] > 0, **flags)
expected = model.outputs(x)

def child(device):
    np.testing.assert_allclose(model.outputs(x), expected, atol=1e-4)
    try:
        return dfa.fit(x, x[:, 0] > 0, device=device, **flags).summary["device"]
    except dfa.DfaError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(2) as pool:
    automatic, insisting = pool.map(child, ["auto", "opencl"])
assert automatic.startswith("numpy") and "`spawn`" in insisting
assert np.array_equal(model.outputs(x), expected)
"""


def test_a_fork_falls_back_to_numpy_or_names_spawn():
    done = python("-c", FORKING, timeout=90)
    assert done.returncode == 0, done.stderr


SIGNALLED = """
import os, signal, sys, dfa
number, epochs = map(int, sys.argv[1:3])
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_IGN if "ignoring" in sys.argv else signal.SIG_DFL)
dfa.fit(epochs=epochs, device="numpy", layers=[4], out="run", callback=lambda epoch: os.kill(os.getpid(), number))
"""


@pytest.mark.parametrize(("number", "epochs"), [(signal.SIGINT, 3), (signal.SIGTERM, 1), (signal.SIGHUP, 3)])
def test_fit_saves_and_then_passes_a_signal_on(number, epochs):
    assert python("-c", SIGNALLED, int(number), epochs).returncode == -number
    assert summary("run")["status"] == ("stopped" if epochs > 1 else "finished")
    assert Path("run/checkpoints/000001").is_dir()


def test_an_ignored_signal_stays_ignored():
    assert python("-c", SIGNALLED, int(signal.SIGHUP), 2, "ignoring").returncode == 0
    assert summary("run")["epochs"] == 2
