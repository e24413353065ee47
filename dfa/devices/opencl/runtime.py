"""Finds OpenCL devices and builds programs on them."""

import os
import platform
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

# pyopencl's cache takes file locks that hang on NFS, so kernel_cache.py stands in. It reads this on import.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
# PoCL would compile a kernel twice: for the size of its launches, and for any size, to put in its binary.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")

import pyopencl as cl

from dfa.basics import machine
from dfa.errors import DfaError

_POOL_SIZES = {"POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"}  # its name changed in PoCL 4
_changing_environment = threading.Lock()


@cache
def _first_process() -> int:
    """The one that started OpenCL. A fork inherits this answer."""
    return os.getpid()


def find_devices(pool: int | None = None, inline: bool = True) -> list[cl.Device]:
    """Every OpenCL device of every runtime.

    The first call in a process fixes the threads in PoCL's `pool`, all of which wake for each launch.
    A pool of one is left out if kernels may run `inline`.
    """
    if _first_process() != os.getpid():
        raise DfaError(
            "OpenCL's threads do not survive a fork. Start the process with multiprocessing's `spawn` method"
        )
    threads = str(pool or machine.own_core_count())
    ours = {
        "POCL_DEVICES": "basic" if pool == 1 and inline else "pthread basic",
        "POCL_SIGFPE_HANDLER": "0",
        "POCL_CACHE_DIR": str(pocl_folder()),
    }
    if not _POOL_SIZES & os.environ.keys():
        ours |= dict.fromkeys(_POOL_SIZES, threads)
    devices = []
    with _environment({name: value for name, value in ours.items() if name not in os.environ}), suppress(cl.Error):
        for runtime in cl.get_platforms():
            with suppress(cl.Error):  # a driver with no hardware
                devices += runtime.get_devices()
    return list(dict.fromkeys(devices))  # a driver that is registered twice lists its devices twice


@cache
def pocl_folder() -> Path:
    """A cache for each host: hosts that share a home folder would corrupt a common one."""
    return Path(os.environ.get("POCL_CACHE_DIR") or machine.cache_folder() / f"pocl-{platform.node()}").absolute()


@cache
def context_of(device: cl.Device) -> cl.Context:
    """One for the process, so that its programs can be used again."""
    return cl.Context([device])


def is_gpu(device: cl.Device) -> bool:
    return not device.type & cl.device_type.CPU


def gpus_for(turn: int, found: Sequence[cl.Device], numbers: Sequence[int] | None = None) -> list[cl.Device]:
    """In the order that a host's rank should try them. Ranks take turns at those numbered, or at the cards."""
    gpus = [device for device in found if is_gpu(device)]
    if numbers:
        if max(numbers) >= len(gpus):
            raise DfaError(f"there is no GPU {max(numbers)}: this host has {len(gpus)}, numbered from 0")
        return [gpus[numbers[turn % len(numbers)]]]
    # A laptop lists the GPU within its processor too, which is far slower than a card.
    cards = [gpu for gpu in gpus if not gpu.host_unified_memory] or gpus
    first = turn % len(cards) if cards else 0
    return [*cards[first:], *cards[:first], *(gpu for gpu in gpus if gpu not in cards)]


def is_pocl(device: cl.Device) -> bool:
    return "Portable Computing Language" in device.platform.name


def nvidia_generation(device: cl.Device) -> int:
    """The major number of its compute capability, or 0 for another maker's device."""
    return int(device.compute_capability_major_nv) if "cl_nv_device_attribute_query" in device.extensions else 0


def is_inline(device: cl.Device) -> bool:
    """PoCL's one-thread device runs a kernel on the caller's thread, at a twentieth of the cost of a launch."""
    return is_pocl(device) and device.name.startswith(("basic", "cpu-minimal"))


def vector_bytes(device: cl.Device) -> int:
    return min(64, max(16, int(os.environ.get("DFA_VECTOR_BYTES") or 4 * device.native_vector_width_float)))


def describe(device: cl.Device) -> str:
    runtime = "PoCL" if is_pocl(device) else device.platform.name
    return f"{device.name.strip()} ({runtime} {device.driver_version})"


def compiling_many_barriers() -> AbstractContextManager[None]:
    """PoCL's usual way with barriers takes time that doubles with each one in a branch, so this asks for another."""
    return _environment({"POCL_WORK_GROUP_METHOD": "cbs"})


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Only for a while, so that child processes choose for themselves."""
    with _changing_environment:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)


def build(context: cl.Context, source: str | bytes, *options: str) -> cl.Program:
    """From text, or from a binary."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            if isinstance(source, str):
                program = cl.Program(context, source)
            else:
                program = cl.Program(context, context.devices, [source])
            # Denormals would slow Adam down several times as its moments decay.
            program.build(["-cl-denorms-are-zero", "-w", *options])
        except cl.Error as error:
            causes = [line.strip() for line in str(error).splitlines() if "error" in line.lower()]
            raise DfaError(f"{describe(context.devices[0])} cannot compile: {(causes or [str(error)])[0]}") from error
    return program
