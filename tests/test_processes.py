"""Threads, forks, signals, idle ranks and the environment that scripts/run makes."""

import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_identical, python, summary, tensors, train_here, train_many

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


def test_closing_the_terminal_saves_the_run():
    screen, terminal = pty.openpty()
    words = "-m", "dfa.train", "--epochs=100000", "--max-seconds=60", "--device=numpy", "--out=run"
    job = subprocess.Popen([sys.executable, *words], stdout=terminal)
    os.close(terminal)
    while b"loss" not in os.read(screen, 4096):
        pass
    os.close(screen)
    job.send_signal(signal.SIGHUP)
    assert job.wait(60) == 128 + signal.SIGHUP
    assert Path("run/checkpoints/000001").is_dir()


def test_a_rank_with_nothing_to_do_idles():
    np.savez("data.npz", x_train=X, y_train=X[:, 0])
    flags = {"data": "data.npz", "layers": [2], "epochs": 1}
    (folder,) = train_many(5, [flags])
    assert_identical(tensors(folder), tensors(train_here(**flags)))


def test_scripts_run_keeps_the_systems_drivers(tmp_path):
    vendors, system = tmp_path / "env/pocl/etc/OpenCL/vendors", tmp_path / "system"
    for folder in vendors, system:
        folder.mkdir(parents=True)
        (folder / "pocl.icd").write_text(f"PoCL in {folder.name}\n")
    (system / "card.icd").write_text("a card\n")
    (tmp_path / "env/stamp-mpich").write_text(f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text()}")
    env = {"PATH": os.environ["PATH"], "DFA_ENV": str(tmp_path / "env"), "OPENCL_VENDOR_PATH": str(system)}
    listing = subprocess.check_output(
        [ROOT / "scripts/run", "sh", "-c", 'cat "$OCL_ICD_VENDORS"/*'], env=env, text=True
    )
    assert listing.splitlines() == ["PoCL in vendors", "a card"]


ON_TWO_RANKS = """
import warnings, numpy as np, dfa
from dfa.parallel.world import join_world
x = np.random.default_rng(0).normal(size=(10 if join_world().rank else 200, 4))
dfa.DFAClassifier([8], optimizer=None).fit(x, x[:, 0] > 0)
warnings.simplefilter("error", dfa.LearningWarning)
for attempt in range(2):
    try:
        dfa.fit(x, np.arange(len(x)) % 2, lr=0, epochs=1)
    except dfa.LearningWarning:
        print("warned", flush=True)
"""


def test_ranks_stay_together_through_an_estimators_trial_and_a_warning():
    assert python("-c", ON_TWO_RANKS, ranks=2, timeout=60).stdout.count("warned") == 4
