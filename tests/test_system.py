"""Tests that need system packages, or install the project. .ci/run provides for them: `pytest -m system`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_close,
    assert_identical,
    python,
    refuse,
    succeed,
    summary,
    tensors,
    train_here,
    train_many,
)

from dfa.parallel.launcher import launch

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    ("kernels", "vectors"),
    [
        *((name, "16") for name in ("gpu", "gpu-blocks", "cpu", "bf16", "attention", "winograd")),
        ("sparse", "32"),
        ("sparse", "64"),
    ],
)
def test_no_races_or_stray_accesses_under_oclgrind(kernels, vectors):
    # Oclgrind cannot run what LLVM makes of an inlined `restrict`.
    env = {"DFA_VECTOR_BYTES": vectors, "OCLGRIND_BUILD_OPTIONS": "-Drestrict="}
    if kernels.startswith(
        "gpu"
    ):  # Oclgrind cannot run inlined struct results, or the odd-width integers of optimised code
        env["OCLGRIND_BUILD_OPTIONS"] = "-Dalways_inline=noinline -cl-opt-disable"
    done = python(ROOT / "tests/small_kernels.py", kernels, launcher=["oclgrind", "--data-races"], env=env, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Oclgrind" in done.stdout


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("vectors", [("avx2", "haswell", 32), ("sse41", "nehalem", 16)])
def test_narrower_vectors(blobs, vectors):
    library, processor, size = vectors
    env = {"POCL_KERNELLIB_NAME": library, "POCL_LLVM_CPU_NAME": processor, "DFA_VECTOR_BYTES": str(size)}
    images = np.random.default_rng(0).integers(0, 256, (150, 9, 9, 7), np.uint8)
    np.savez("images.npz", x_train=images, y_train=np.arange(150) % 3)
    Path("text.txt").write_text("".join(chr(97 + pixel % 9) for pixel in images.ravel()[:4000]))
    configurations = [
        {"data": blobs, "layers": "150,37", "activation": "tanh,relu", "rule": "backprop"},
        {"data": "images.npz", "layers": "150", "batch_size": 70, "activation": "tanh"},
        {"data": "images.npz", "layers": "conv13x3,pool2,conv5x3,pool2", "activation": "tanh"},
        {"data": "images.npz", "layers": "resconv6x3s2+norm,transformer10h2,avgpool", "activation": "tanh"},
        {"data": "images.npz", "layers": "conv19x2p0,conv17x3,conv3x3,pool2", "activation": "tanh", "rule": "backprop"},
        {"data": "text.txt", "task": "language", "context": 37, "layers": "transformer10h2", "activation": "tanh"},
    ]
    configurations = [flags | {"epochs": 2, "optimizer": "momentum"} for flags in configurations]
    for flags, folder in zip(configurations, train_many(1, configurations, env=env), strict=True):
        assert_close(tensors(folder), tensors(train_here(**flags, device="numpy")), 2e-3)


def test_open_mpi(blobs):
    launcher = ["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "5"]
    for transport in "auto", "messages":
        flags = "--data", blobs, "--epochs", 3, "--delay", 2, "--transport", transport, "--out", transport
        succeed(
            "dfa.train", *flags, launcher=launcher, env={"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_btl": "self,vader"}
        )
        assert summary(transport)["ranks"] == 5
        assert_identical(tensors(transport), tensors(train_here(data=blobs, epochs=3, delay=2)))
    assert "does not belong to the MPI" in refuse("dfa.train", launcher=launcher)


def test_two_hosts_over_tcp_with_no_shared_folder(blobs, tmp_path):
    flags = ["--data", Path(blobs).name, "--layers", "300,200,100", "--epochs", "3", "--delay", "2", "--out", "run"]
    launcher = [ROOT / "scripts/two_hosts.sh", "1gbit", *launch(5)]
    succeed("dfa.train", *flags, launcher=launcher, env={"RANKS": "3,2", "HIDDEN": str(tmp_path), "TRAFFIC": "sent"})
    assert summary("run")["hosts"] == 2
    assert int(Path("sent").read_text()) > summary("run")["steps"] * 32 * 100 * 4
    assert_identical(tensors("run"), tensors(train_here(data=blobs, layers="300,200,100", epochs=3, delay=2)))


@pytest.mark.parametrize("ranks", ["2,2", "3,1"])
def test_replicas_use_mail_within_a_host_and_messages_between_hosts(blobs, ranks):
    """Every message waits for its reader, so a rank that held them up from within a kernel would hang the job."""
    given = {"data": blobs, "layers": "600,500,300", "epochs": 2, "micro_batches": 2, "delay": 1, "replicas": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    launcher, env = [ROOT / "scripts/two_hosts.sh", "1gbit", *launch(4)], {"RANKS": ranks, "DFA_SYNCHRONOUS_SENDS": "1"}
    assert "window in each host" in succeed("dfa.train", *flags, "--out=run", launcher=launcher, env=env)
    assert_identical(tensors("run"), tensors(train_many(2, [given])[0]))


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_job_from_another_directory(route, tmp_path):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs-*", "results", "__pycache__"))
    if route == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", source], check=True)
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        shutil.copy(ROOT / ".gitignore", source)
        for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "All"]:
            subprocess.run([*git, *words], check=True)
    target = next(tmp_path.glob("*.whl")) if route == "wheel" else f"git+file://{source}"
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", target], check=True)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert (
        str(tmp_path / "site")
        in python("-c", "import dfa.devices.opencl.source as s; print(s.KERNELS)", env=env).stdout
    )
    succeed("dfa.train", "--out", "run", ranks=15, env=env)
    assert summary("run")["device"].startswith("opencl")
    assert summary("run")["test_accuracy"] >= 0.945
