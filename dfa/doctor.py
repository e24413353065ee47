"""Checks MPI and each OpenCL device by using them, and names the fix for what fails."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command
from dfa.errors import SharedError
from dfa.parallel.launcher import launch

if TYPE_CHECKING:
    from dfa.parallel.world import World

_INSTALL_POCL = "install PoCL: `apt install pocl-opencl-icd`, or `conda install -c conda-forge 'pocl>=7'`"


def _report(works: bool, what: str, fix: str = "") -> bool:
    print(f"ok    {what}" if works else f"FAIL  {what}\n      fix: {fix}", flush=True)
    return works


def check_opencl(cpu_only: bool = False) -> bool:
    """Whether any device works. Each is tried in a process of its own, since a bad driver can crash."""
    from dfa.devices.opencl import runtime

    devices, results = runtime.find_devices(), []
    if not devices:
        _report(
            False,
            "OpenCL: no device",
            f"{_INSTALL_POCL}. If it is installed, set OCL_ICD_VENDORS to its folder of .icd files",
        )
    gpus = [device for device in devices if runtime.is_gpu(device)]
    for index, device in enumerate(devices):
        if cpu_only and device in gpus:
            continue
        problem = _failure([sys.executable, "-c", f"import dfa.doctor; dfa.doctor.try_device({index})"])
        fix = (
            "update the GPU's driver"
            if runtime.is_gpu(device)
            else f"{_INSTALL_POCL}; the pocl wheel from PyPI fails on recent processors"
        )
        name = f"GPU {gpus.index(device)}, {runtime.describe(device)}" if device in gpus else runtime.describe(device)
        results.append(_report(not problem, f"OpenCL: {name}{problem and ': ' + problem}", fix))
    if shutil.which("nvidia-smi") and not any("NVIDIA" in device.platform.name for device in devices):
        _report(
            False,
            "OpenCL: NVIDIA's driver is installed, but lists no device",
            "echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd",
        )
    return any(results)


def try_device(index: int) -> None:
    from dfa.devices.opencl import cpu, gpu, runtime
    from dfa.devices.trial import try_matmuls
    from dfa.formulas.traced import Formulas

    found = runtime.find_devices()[index]
    if runtime.is_gpu(found):
        try_matmuls(gpu.GpuDevice(found, Formulas(), "float32"))
    else:
        try_matmuls(cpu.CpuDevice(found, Formulas(), "float32", 1))


def check_mpi() -> bool:
    command = launch(2)
    if not shutil.which(command[0]):
        return _report(
            False,
            "MPI: there is no mpiexec",
            "load your cluster's MPI module, or `pip install mpich`. One process needs neither",
        )
    with tempfile.TemporaryDirectory() as folder:
        problem = _failure(
            [*command, sys.executable, "-m", "dfa.train", "--epochs=1", "--device=numpy", f"--out={folder}"]
        )
        ranks = problem or json.loads(Path(folder, "summary.json").read_bytes())["ranks"]
    fix = "use the mpiexec of the MPI library that mpi4py loads; `pip uninstall mpich` if the cluster has its own"
    return _report(ranks == 2, f"MPI: {command[0]}: " + (problem or f"{ranks} ranks trained together"), fix)


def _failure(command: list[str]) -> str:
    """The reason why a command failed, or nothing."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=120, stdin=subprocess.DEVNULL
        )
    except subprocess.TimeoutExpired:
        return "no answer in two minutes"
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    return next((line for line in lines if line.startswith("error:")), lines[-1]) if done.returncode else ""


def main(world: World) -> None:
    checks = {"opencl": check_opencl, "mpi": check_mpi}
    parser = Parser("doctor", __doc__)
    parser.add_argument("--only", choices=[*checks, "opencl:cpu"], help="run one of the checks")
    only = parser.parse_args().only
    if world.size > 1:
        raise SharedError("run the doctor without mpiexec: it starts its own")
    if only == "opencl:cpu":
        results = [check_opencl(cpu_only=True)]
    else:
        results = [check() for name, check in checks.items() if only in (None, name)]
    if not all(results):
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
