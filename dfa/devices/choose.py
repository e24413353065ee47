"""Picks a rank's device. A runtime is trusted only once it has run a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from dfa.config.settings import Settings
from dfa.devices.base import Device
from dfa.devices.trial import try_matmuls, try_rounded_matmuls
from dfa.errors import DfaError
from dfa.formulas.traced import Formulas
from dfa.parallel.world import World

if TYPE_CHECKING:
    from dfa.devices.opencl.gpu import GpuDevice

WORK_A_THREAD = 100_000
"""Multiply-adds between two meetings of the threads that make one more thread pay."""
WORTH_COMPILING = 3e11
"""Multiply-adds that take a few cores as long as a GPU's program takes to compile: some seconds."""
WORTH_A_GPU_STAGE = 1e6
"""Multiply-adds that a few cores do while a GPU gets through its shortest stage: some microseconds."""
WORTH_A_GPU_MESSAGE = 1e8
"""The same for the time that ranks take to copy a message from one GPU context to another. Not measured."""


class Demand(NamedTuple):
    """What a device is wanted for, in multiply-adds."""

    stage: float = 0
    """Of an average layer's step."""
    total: float = 0
    """Of the whole run, or request."""

    def threads(self, cores: int) -> int:
        return max(1, min(cores, int(self.stage // WORK_A_THREAD)))

    def suits_gpu(self, ranks: int) -> bool:
        return self.total >= WORTH_COMPILING and self.stage >= (WORTH_A_GPU_MESSAGE if ranks > 1 else WORTH_A_GPU_STAGE)


def open_device(
    world: World, settings: Settings, formulas: Formulas, demand: Demand, say: Callable[[str], None]
) -> Device:
    """One rank on each host compiles first, for the others' cache."""

    def open_own() -> Device:
        if settings.device != "numpy":
            try:
                return _open_opencl(world, settings, formulas, threads, prefer_gpu, say)
            except DfaError as error:
                if settings.device != "auto" or settings.gpus:
                    raise
                say(f"note     falling back to NumPy, which is several times slower: {error}")
        from dfa.devices.numpy_device import NumpyDevice

        return NumpyDevice(formulas, settings.precision, threads)

    threads, insists = _threads(world, settings, demand), "threads" in settings.flagged
    prefer_gpu = demand.suits_gpu(world.size) and not insists
    first = world.attempt(lambda: open_own() if world.rank == world.neighbours[0] else None)
    device = world.attempt(lambda: first or open_own())
    if insists:
        world.attempt(lambda: _require_threads(device, threads))
    return device


def _threads(world: World, settings: Settings, demand: Demand) -> int:
    if not settings.threads:
        return demand.threads(world.own_cores)
    # A saved run may come from a larger machine.
    return settings.threads if "threads" in settings.flagged else min(settings.threads, world.node_cores)


def _require_threads(device: Device, threads: int) -> None:
    if device.shares_memory and device.threads != threads:
        raise DfaError(
            f"--threads {threads} is more than the {device.threads} that {device.name} has. "
            "PoCL fixes its threads when a process first uses it"
        )


def _try_warpgroups(device: GpuDevice, say: Callable[[str], None]) -> None:
    """A driver may refuse Hopper's own instructions, or the local memory that they need."""
    from dfa.devices.opencl.runtime import cl

    if not device.gpu.warpgroups:
        return
    try:
        try_rounded_matmuls(device)
    except (DfaError, cl.Error) as error:
        say(f"note     bf16 takes the slower of its two ways on this GPU: {error}")
        device.gpu = device.gpu._replace(warpgroups=False)
        try_matmuls(device)  # the failure may have broken the context


def _open_opencl(
    world: World, settings: Settings, formulas: Formulas, threads: int, prefer_gpu: bool, say: Callable[[str], None]
) -> Device:
    from dfa.devices.opencl import runtime
    from dfa.devices.opencl.cpu import CpuDevice

    # PoCL's pool cannot grow, so a program that may fit a larger network later gets all of its cores.
    pool = threads if world.sole_run else max(threads, world.own_cores)
    # A kernel on the caller's own thread would keep Python's lock from the thread that moves messages between hosts.
    inline = threads == 1 and not world.spans_hosts
    found, turn = runtime.find_devices(pool, inline), world.neighbours.index(world.rank)
    gpus = runtime.gpus_for(turn, found, settings.gpus)
    cpus = [device for device in found if not runtime.is_gpu(device)]
    cpus.sort(key=lambda device: (not runtime.is_pocl(device), runtime.is_inline(device) != inline))
    kinds = {"opencl:cpu": cpus, "opencl:gpu": gpus}
    wanted = "opencl:gpu" if settings.gpus else settings.device
    problems: list[str] = []
    for candidate in kinds.get(wanted, gpus + cpus if prefer_gpu else cpus + gpus):
        device: Device
        try:
            if runtime.is_gpu(candidate) if settings.kernels == "auto" else settings.kernels == "gpu":
                from dfa.devices.opencl.gpu import GpuDevice

                device = GpuDevice(candidate, formulas, settings.precision)
                try_matmuls(device)
                _try_warpgroups(device, say)
            else:
                device = CpuDevice(candidate, formulas, settings.precision, threads)
        except (DfaError, runtime.cl.Error) as error:
            problems.append(str(error))
            continue
        if problems:
            say(f"note     falling back to {device.name}: {problems[0]}")
        return device
    kind = wanted.removeprefix("opencl:").upper() + " " if wanted in kinds else ""
    raise DfaError(
        f"{problems[0] if problems else f'no OpenCL {kind}device was found'}. `python -m dfa.doctor` names the fix"
    )
