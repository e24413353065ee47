"""Each failure ends the whole job, with one message that names the cause."""

from pathlib import Path

import pytest
from helpers import python, refuse, start, succeed, summary, train_here

from dfa.errors import DfaError


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--data", "missing.npz"], "missing.npz: no such file"),
        (["--layers", "3000000,3000000"], "GiB of memory"),
        (["--optimizer", "sgd", "--lr", "1e9"], "diverged"),
    ],
)
def test_on_several_ranks(flags, cause):
    assert cause in refuse("dfa.train", *flags, ranks=3, timeout=60)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"layers": "10,,5"}, "--layers must be"),
        ({"layers": "99999x8"}, "up to 1000 layers"),
        ({"activation": "relu,tanh"}, "2 names for 3 hidden layers"),
        ({"lr": "nan"}, "--lr must be"),
        ({"lr": "1,2"}, "2 rates for 4 layers"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"validation": 1}, "--validation must be"),
        ({"rule": "backprop", "delay": 1}, "--delay needs"),
        ({"epoch": 3}, "Did you mean epochs"),
        ({"preset": "../x"}, "--preset must be"),
        ({"init": "missing.safetensors"}, "No such file"),
    ],
)
def test_bad_settings(given, cause):
    with pytest.raises(DfaError, match=cause):
        train_here(**given)


FAULTY = """
from dfa.cli.command import run_command

def main(world):
    import dfa.train
    from dfa.engine.runner import Runner
    run = Runner.run
    if world.rank == 1:
        Runner.run = lambda self, steps, events=None: run(self, steps) if steps.start == 0 else 1 / 0
    dfa.train.main(world)

run_command(main)
"""


def test_an_exception_on_one_rank():
    done = python("-c", FAULTY, "--out", "run", ranks=3, timeout=60)
    assert done.returncode != 0
    assert done.stderr.count("error: rank 1: ZeroDivisionError") == 1
    assert "ZeroDivisionError" in Path("run/error.txt").read_text()


def test_another_mpis_launcher():
    assert "does not belong to the MPI" in refuse("dfa.train", env={"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"})


def test_one_process_needs_neither_mpi_nor_opencl(tmp_path):
    nothing = {"OCL_ICD_VENDORS": str(tmp_path), "MPI4PY_LIBMPI": "missing.so"}
    assert "falling back to NumPy" in succeed("dfa.train", "--epochs", 1, "--out", "run", env=nothing)
    assert summary("run")["device"].startswith("numpy")
    assert "no OpenCL GPU device" in refuse("dfa.train", "--device", "opencl:gpu", env=nothing)
    assert "no MPI library" in refuse("dfa.train", env=nothing, ranks=2)
    doctor = python("-m", "dfa.doctor", "--only", "opencl", env=nothing)
    assert doctor.returncode == 1
    assert "fix: install PoCL" in doctor.stdout


def test_the_doctor_passes_here():
    assert "2 ranks trained together" in succeed("dfa.doctor")


def test_a_run_is_never_overwritten(blobs):
    before = (train_here(data=blobs, epochs=1, out="run") / "model.safetensors").read_bytes()
    with pytest.raises(DfaError, match="never overwritten"):
        train_here(data=blobs, epochs=2, out="run")
    assert Path("run/model.safetensors").read_bytes() == before


def test_a_mistyped_flag_gets_a_suggestion():
    assert "Did you mean --batch-size?" in refuse("dfa.train", "--batchsize", 8)


def test_a_run_is_saved_when_its_reader_leaves(blobs):
    job = start("-m", "dfa.train", "--data", blobs, "--epochs", 2, "--device", "numpy", "--out", "run")
    job.stdout.close()
    assert job.wait(60) == 0, job.stderr.read()
    assert Path("run/model.safetensors").exists()
