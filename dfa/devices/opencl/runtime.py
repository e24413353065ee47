"""Finds OpenCL devices and builds programs on them."""

import fcntl
import os
import platform
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

# PoCL's cache is enough, and pyopencl's own takes file locks that hang on NFS. It reads this on import.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import pyopencl as cl

from dfa import machine
from dfa.errors import DfaError

_METHOD = "POCL_WORK_GROUP_METHOD"
_setting_method = threading.Lock()


@cache
def _first_process() -> int:
    """The one that started OpenCL. A fork inherits this answer."""
    return os.getpid()


def find_devices() -> list[cl.Device]:
    """Every OpenCL device of every runtime. PoCL reads its settings here, once a process."""
    if _first_process() != os.getpid():
        raise DfaError(
            "OpenCL's threads do not survive a fork. Start the process with multiprocessing's `spawn` method"
        )
    os.environ.setdefault("POCL_DEVICES", "pthread basic")
    os.environ.setdefault("POCL_SIGFPE_HANDLER", "0")
    # A cache for each host: hosts that share a home folder would corrupt a common one.
    os.environ.setdefault("POCL_CACHE_DIR", str(machine.cache_folder() / f"pocl-{platform.node()}"))
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    devices = []
    for runtime in platforms:
        with suppress(cl.Error):  # a driver with no hardware
            devices += runtime.get_devices()
    return list(dict.fromkeys(devices))  # a driver that is registered twice lists its devices twice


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


@contextmanager
def sole_compiler() -> Iterator[None]:
    """Jobs that start together take turns, because PoCL's cache breaks when two write the same entry."""
    with (machine.cache_folder() / f"compiling-{platform.node()}").open("w") as lock:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def compiling_many_barriers() -> Iterator[None]:
    """PoCL's usual way with barriers takes time that doubles with each one in a branch, so this asks for another."""
    with _setting_method:
        usual = os.environ.get(_METHOD)
        os.environ[_METHOD] = "cbs"
        try:
            yield
        finally:
            del os.environ[_METHOD]
            if usual:
                os.environ[_METHOD] = usual


def build(context: cl.Context, source: str) -> cl.Program:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            # Denormals would slow Adam down several times as its moments decay.
            program: cl.Program = cl.Program(context, source).build(["-cl-denorms-are-zero", "-w"])
        except cl.Error as error:
            causes = [line.strip() for line in str(error).splitlines() if "error" in line.lower()]
            raise DfaError(f"{describe(context.devices[0])} cannot compile: {(causes or [str(error)])[0]}") from error
    return program
