"""What this process may use of the machine."""

import atexit
import math
import os
import platform
import re
import resource
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from dfa.errors import DfaError

_SURELY_FREE = 64 << 20


def usable_cores() -> frozenset[str]:
    """The physical cores that this process may run on. Hyperthreads share a core's multipliers, so count once."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(map(str, range(os.cpu_count() or 1)))
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return frozenset(_text(Path(topology.format(cpu))) or str(cpu) for cpu in os.sched_getaffinity(0))


def core_quota() -> float:
    """How many cores' time a container or Slurm job allows."""
    limits = [limit.split() for limit in _control_group("cpu.max")]
    return min((math.ceil(int(quota) / int(period)) for quota, period in limits), default=math.inf)


def available_memory() -> int:
    import psutil

    limits = [psutil.virtual_memory().available, *map(int, _control_group("memory.max"))]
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


def has_feature(name: str) -> bool:
    """Of the processor, as Linux names it."""
    return name in _text(Path("/proc/cpuinfo")).split()


def _control_group(name: str) -> list[str]:
    """A limit, from each enclosing control group that sets it."""
    group = Path(_text(Path("/proc/self/cgroup")).rpartition("::/")[2] or ".")
    limits = [_text("/sys/fs/cgroup" / folder / name) for folder in (group, *group.parents)]
    return [limit for limit in limits if limit[:1].isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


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
