"""What this process may use of the machine."""

import atexit
import math
import os
import platform
import re
import resource
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from dfa.errors import DfaError

_SURELY_FREE = 64 << 20
_OWN_GROUPS, _GROUP_TREES = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> frozenset[str]:
    """The physical cores that this process may run on. Hyperthreads share a core's multipliers, so count once."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(map(str, range(os.cpu_count() or 1)))
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return frozenset(_text(Path(topology.format(cpu))) or str(cpu) for cpu in os.sched_getaffinity(0))


@cache
def core_numbers(processors: int) -> list[int]:
    """For each of Linux's processors, its physical core. Those that share a socket, or a last cache, are neighbours."""
    keys = {}
    for processor in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        names = "topology/physical_package_id", "cache/index3/id", "topology/thread_siblings_list"
        texts = (_text(Path(f"/sys/devices/system/cpu/cpu{processor}", name)) for name in names)
        keys[processor] = tuple(int(found[0]) if (found := re.match(r"\d+", text)) else processor for text in texts)
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())))}
    return [numbers[keys[each]] if each in keys else processors + each for each in range(processors)]


def own_core_count() -> int:
    """How many threads this process can keep busy."""
    return int(min(len(usable_cores()), core_quota()))


def core_quota() -> float:
    """How many cores' time a container or Slurm job allows."""
    limits = [text.split() for text in _group_files("", "cpu.max")]
    quotas, periods = _group_files("cpu", "cpu.cfs_quota_us"), _group_files("cpu", "cpu.cfs_period_us")
    limits += [[quota, period] for quota, period in zip(quotas, periods, strict=True)]
    cores = [int(quota) / int(period) for quota, period in filter(None, limits) if quota.isdigit()]
    return math.ceil(min(cores)) if cores else math.inf


def available_memory() -> int:
    import psutil

    groups = _group_files("", "memory.max") + _group_files("memory", "memory.limit_in_bytes")
    limits = [psutil.virtual_memory().available, *map(int, filter(str.isdigit, groups))]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(limits if address_space == resource.RLIM_INFINITY else [*limits, address_space])


def require_memory(size: int, what: str, advice: str = "") -> None:
    if size > _SURELY_FREE and size > (available := available_memory()):
        raise DfaError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, and {available / 2**30:.1f} GiB is available{advice}"
        )


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.*)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def vector_extension() -> str:
    """The widest that an x86 processor has, or nothing."""
    return "AVX-512" if has_feature("avx512f") else "AVX2" if has_feature("avx2") else ""


def cache_bytes(level: int) -> int:
    """Of the first core's cache for data, or 0 if Linux does not say."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"(\d+)K", _text(folder / "size"))
        if size and _text(folder / "level") == str(level) and _text(folder / "type") != "Instruction":
            return int(size[1]) << 10
    return 0


def has_feature(name: str) -> bool:
    """Of the processor, as Linux names it."""
    return name in _text(Path("/proc/cpuinfo")).split()


def _group_files(controller: str, name: str) -> list[str]:
    """A file's text in each enclosing control group. Version 2 has no controller's name, and version 1 a tree each."""
    for line in _text(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            return [_text(_GROUP_TREES / controllers / folder / name) for folder in (group, *group.parents)]
    return []


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def peak_memory() -> int:
    """This process's, in bytes. macOS counts those, and Linux KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def cache_folder() -> Path:
    """Where compiled kernels, tuning results and downloads are kept. With a read-only home, only for this process."""
    folder = Path(
        os.environ.get("DFA_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dfa"
    )
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    folder = Path(tempfile.mkdtemp(prefix="dfa-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
