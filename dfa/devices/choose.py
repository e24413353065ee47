"""Picks a rank's device. A runtime is trusted only once it has run a kernel."""

import os
from collections.abc import Callable
from contextlib import nullcontext

from dfa.config.settings import Settings
from dfa.devices.base import Device
from dfa.errors import DfaError
from dfa.formulas.traced import Formulas
from dfa.parallel.world import World

WORK_A_THREAD = 100_000
"""Multiply-adds between two meetings of the threads that make one more thread pay."""
WORK_A_GPU_LAUNCH = 20_000_000
"""Multiply-adds that a few CPU cores do in the time that Python takes to launch a layer's GPU kernels."""


def open_device(
    world: World, settings: Settings, formulas: Formulas, work: float, say: Callable[[str], None]
) -> Device:
    """`work` is the multiply-adds in an average layer's step.

    One rank on each host compiles first, for the others' cache.
    """
    threads = settings.threads or max(1, min(world.own_cores, int(work // WORK_A_THREAD)))
    turn = world.neighbours.index(world.rank)

    def open_own() -> Device:
        if settings.device != "numpy":
            try:
                return _open_opencl(settings, formulas, threads, turn, work >= WORK_A_GPU_LAUNCH, world.size > 1)
            except DfaError as error:
                if settings.device != "auto":
                    raise
                say(f"note     falling back to NumPy, which is several times slower: {error}")
        from dfa.devices.numpy_device import NumpyDevice

        return NumpyDevice(formulas, settings.precision, threads)

    first = world.attempt(lambda: open_own() if turn == 0 else None)
    return world.attempt(lambda: first or open_own())


def _open_opencl(
    settings: Settings, formulas: Formulas, threads: int, turn: int, prefer_gpu: bool, shared: bool
) -> Device:
    if shared:  # other ranks need the remaining cores
        os.environ.setdefault("POCL_DEVICES", "pthread basic" if threads > 1 else "basic")
        for name in "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT":
            os.environ.setdefault(name, str(threads))
    from dfa.devices.opencl import runtime
    from dfa.devices.opencl.cpu import CpuDevice
    from dfa.devices.opencl.gpu import GpuDevice

    found = runtime.find_devices()
    gpus = [device for device in found if runtime.is_gpu(device)]
    gpus = gpus[turn % len(gpus) :] + gpus[: turn % len(gpus)] if gpus else []
    cpus = [device for device in found if not runtime.is_gpu(device)]
    cpus.sort(key=lambda device: (not runtime.is_pocl(device), runtime.is_inline(device) != (threads == 1)))
    kinds = {"opencl:cpu": cpus, "opencl:gpu": gpus}
    wanted = settings.device
    problems = []
    for device in kinds.get(wanted, gpus + cpus if prefer_gpu else cpus + gpus):
        try:
            if runtime.is_gpu(device) if settings.kernels == "auto" else settings.kernels == "gpu":
                return GpuDevice(device, formulas, settings.precision)
            with nullcontext() if turn else runtime.sole_compiler():
                return CpuDevice(device, formulas, settings.precision, threads)
        except (DfaError, runtime.cl.Error) as error:
            problems.append(str(error))
    kind = wanted.removeprefix("opencl:").upper() + " " if wanted in kinds else ""
    raise DfaError(
        f"{problems[0] if problems else f'no OpenCL {kind}device was found'}. `python -m dfa.doctor` names the fix"
    )
