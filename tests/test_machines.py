"""Launchers, control groups, pipes, and the cache of compiled kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, python, succeed, summary

from dfa.basics import machine
from dfa.parallel import launcher

SHELL = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}


@pytest.mark.parametrize(
    ("variables", "job", "rank"),
    [
        (SHELL, False, 0),
        (SHELL | {"PMI_SIZE": "4", "PMI_RANK": "0", "PMIX_RANK": "0"}, False, 0),
        (SHELL | {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALNRANKS": "2"}, True, 1),
        (SHELL | {"SLURM_PROCID": "2"}, True, 2),
        (SHELL | {"SLURM_TASK_PID": str(os.getpid())}, True, 0),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, True, 0),
        ({"PALS_RANKID": "3", "PALS_LOCAL_SIZE": "1"}, True, 3),
    ],
)
def test_what_counts_as_a_job(monkeypatch, variables, job, rank):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (launcher.under_launcher(), launcher.launched_rank()) == (job, rank)


@pytest.mark.parametrize("has_terminal", [True, False])
def test_an_srun_within_an_interactive_shell_is_a_job(monkeypatch, has_terminal):
    _, terminal = os.openpty()
    with subprocess.Popen(["sleep", "60"], stdin=terminal if has_terminal else subprocess.PIPE) as task:
        for name, value in (SHELL | {"SLURM_TASK_PID": str(task.pid)}).items():
            monkeypatch.setenv(name, value)
        job = launcher.under_launcher()
        task.kill()
    assert job != has_terminal


def test_ranks_started_by_port_are_one_job(blobs):
    succeed("dfa.train", "--data", blobs, "--epochs=1", "--out=run", launcher=[*launcher.launch(2), "-pmi-port"])
    assert summary("run")["ranks"] == 2


def test_the_slurm_script_ends_a_job_whose_rank_has_crashed():
    Path("srun").write_text('#!/bin/sh\necho "$@"\n')
    Path("srun").chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "HOME": "."}
    assert "--kill-on-bad-exit=1" in subprocess.check_output(
        ["bash", ROOT / "scripts/slurm.sbatch"], env=env, text=True
    )


VERSION_1 = {
    "own": "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/",
    "memory/job/memory.limit_in_bytes": "123456789",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/job/step/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "250000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "own": "0::/job/step",
    "job/memory.max": "123456789",
    "job/step/memory.max": "max",
    "job/cpu.max": "max 100000",
    "job/step/cpu.max": "250000 100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_control_groups_limit_cores_and_memory(monkeypatch, tmp_path, files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUP_TREES", tmp_path)
    assert (machine.core_quota(), machine.available_memory()) == (3, 123456789)


@pytest.mark.parametrize(("ranks", "ending"), [(2, "| head -1"), (1, "| head -1"), (1, ">&-")])
def test_a_run_outlives_the_reader_of_its_output(blobs, ranks, ending):
    words = [*(launcher.launch(ranks) if ranks > 1 else []), sys.executable, "-m", "dfa.train", "--data", blobs]
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f'"$@" --out run {ending}', "-", *words], capture_output=True, timeout=100
    )
    assert (done.returncode, done.stderr, summary("run")["status"]) == (0, b"", "finished")


POOL = """
import sys, dfa, pyopencl
from dfa.parallel.world import join_world
join_world().sole_run = True
dfa.fit(sys.argv[1], epochs=1, threads=int(sys.argv[2]))
print(max(device.max_compute_units for each in pyopencl.get_platforms() if "Portable" in each.name
          for device in each.get_devices()))
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_pocl_starts_only_the_threads_that_a_run_uses(blobs, threads):
    assert python("-c", POOL, blobs, threads).stdout.split() == [str(threads)]


CACHED = """
import sys, numpy as np
from dfa.devices.opencl import kernel_cache, runtime
cl, builds, build = runtime.cl, [], runtime.build
runtime.build = lambda context, source, *rest: builds.append(type(source).__name__) or build(context, source, *rest)
device = next(device for device in runtime.find_devices() if runtime.is_pocl(device) and not runtime.is_inline(device))
if sys.argv[1] == "another runtime":
    runtime.is_pocl = lambda device: False
context, result = runtime.context_of(device), np.zeros(1, np.int32)

def launch(program):
    queue, buffer = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
    cl.Kernel(program, "run")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, result, buffer)

kernel_cache.launch_first(context, "kernel void run(global int *out) { *out = 42; }", launch)
print(result[0], *builds)
"""


def test_a_program_that_starts_pocl_itself_leaves_no_file_unsealed_for_good():
    own_start = "import pyopencl\n[each.get_devices() for each in pyopencl.get_platforms()]\n"
    env = {"DFA_CACHE": "cache", "XDG_CACHE_HOME": str(Path.cwd())}
    printed = [python("-c", program, "PoCL", env=env).stdout.split() for program in (own_start + CACHED, CACHED)]
    assert printed == [["42", "str"], ["42", "bytes"]]
    (seal,) = Path("cache").glob("programs-*/*.seal")
    assert any(file.endswith(".so") for file in json.loads(seal.read_text()))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def blank(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("kind", ["PoCL", "another runtime"])
def test_a_damaged_kernel_cache_repairs_itself(kind):
    def run():
        done = python("-c", CACHED, kind, env={"DFA_CACHE": "cache"})
        assert done.returncode == 0, done.stderr
        (seal,) = Path("cache").glob("programs-*/*.seal")
        return done.stdout.split(), json.loads(seal.read_text())

    _, seal = run()
    assert run() == (["42", "bytes"], seal)
    for damage in halve, blank:
        for file in seal:
            damage(Path(file))
        printed, seal = run()
        assert printed == ["42", "str"]
    assert run() == (["42", "bytes"], seal)


NUMBERS = """
import sys, dfa
from pathlib import Path
start = {"epochs": 1, "device": "opencl:cpu", "layers": "20,12", "dropout": 0.1}
for changed in [
    {}, {"label_smoothing": 0.1}, {"label_smoothing": 0.2, "l2": 0.01}, {"lr": 0.003, "dropout": 0.3},
    {"batch_size": 7, "seed": 3}, {"layers": "3x150", "threads": 2},
]:
    model = dfa.fit(sys.argv[1], **start | changed)
    print(len(list(Path("cache").glob("programs-*/*.bin"))))
model.save("model.safetensors")
"""


def test_no_number_is_compiled_in_and_predicting_compiles_nothing(blobs):
    done = python("-c", NUMBERS, blobs, env={"DFA_CACHE": "cache"})
    assert done.stdout.split() == ["1"] * 6, done.stderr
    succeed("dfa.predict", "model.safetensors", "--data", blobs, "--device", "opencl:cpu", env={"DFA_CACHE": "cache"})
    assert len(list(Path("cache").glob("programs-*/*.bin"))) == 1


def test_a_read_only_home_gets_one_cache_folder_for_the_whole_process():
    script = "from dfa.basics.machine import cache_folder; print(cache_folder() == cache_folder())"
    assert python("-c", script, env={"DFA_CACHE": "/dev/null/cache"}).stdout == "True\n"
