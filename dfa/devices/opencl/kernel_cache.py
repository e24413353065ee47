"""Keeps compiled programs between runs, and never trusts a file that has changed since it was written.

A program is kept as its binary, which loads in a tenth of the time that PoCL takes to recognise its source. PoCL also
loads whatever is in its own cache, and crashes on a damaged file. So each program has a seal, with the checksums of
the binary and of its files there. A broken seal gives it a new build option, and so a fresh place in PoCL's cache.
"""

import fcntl
import hashlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32

from dfa.basics import machine
from dfa.devices.opencl import runtime
from dfa.devices.opencl.runtime import cl

FirstLaunch = Callable[[cl.Program], object]
"""PoCL finishes compiling at a program's first launch."""
_LONGEST_BUILD = 3600  # seconds
_RECENT_PROGRAMS = 16
_recent: dict[tuple[cl.Context, str], cl.Program] = {}
"""Even from its cache, PoCL takes longer to build a program than a small fit takes."""


def launch_first(context: cl.Context, source: str, first_launch: FirstLaunch) -> None:
    """Compiles or finds the program, and hands it to `first_launch`."""
    key = context, source
    if program := _recent.pop(key, None):
        first_launch(program)
    else:
        program = _from_disk(context, source, first_launch)
    _recent[key] = program
    for oldest in list(_recent)[:-_RECENT_PROGRAMS]:
        _recent.pop(oldest, None)


def _from_disk(context: cl.Context, source: str, first_launch: FirstLaunch) -> cl.Program:
    device = context.devices[0]
    if runtime.nvidia_generation(device):  # its driver has a cache that checks itself
        return _launched(runtime.build(context, source), first_launch)
    path = _path(device, source)
    if not _is_intact(path):
        with _sole_compiler():
            if not _is_intact(path):  # another job may have compiled it while this one waited
                return _compile_and_keep(context, source, first_launch, path)
    _sweep_litter()
    return _launched(runtime.build(context, path.with_suffix(".bin").read_bytes()), first_launch)


def _path(device: cl.Device, text: str) -> Path:
    """PoCL's version names the processor. From PoCL 4 on it is the same for its two devices, which share programs."""
    target = f"{device.version} {device.driver_version}" if runtime.is_pocl(device) else runtime.describe(device)
    identity = f"{target} {device.platform.version} {runtime.pocl_folder()} {text}"
    return _folder() / hashlib.sha256(identity.encode()).hexdigest()[:32]


def earlier_variants(device: cl.Device, family: str) -> list[Any]:
    """What has been noted of the programs that differ from this text only in their formulas, the latest first."""
    notes = []
    for path in _folder().glob(f"{_path(device, family).name}-*.json"):
        with suppress(OSError, ValueError):
            text = path.read_bytes()
            if path.stem.endswith(f"-{crc32(text)}"):
                notes.append((path.stat().st_mtime, json.loads(text)))
    return [note for _, note in sorted(notes, key=lambda pair: -pair[0])]


def note_variant(device: cl.Device, family: str, note: object) -> None:
    text = json.dumps(note).encode()
    with suppress(OSError):
        Path(f"{_path(device, family)}-{crc32(text)}.json").write_bytes(text)


def _compile_and_keep(context: cl.Context, source: str, first_launch: FirstLaunch, path: Path) -> cl.Program:
    before = _pocl_entries()
    program = _launched(runtime.build(context, source, f"-DCACHE_ENTRY={os.urandom(8).hex()}"), first_launch)
    binaries: Any = program.get_info(cl.program_info.BINARIES)
    with suppress(OSError):  # a full disk costs only the next run's time
        path.with_suffix(".bin").write_bytes(binaries[0])
        files = [file for entry in _pocl_entries() - before for file in entry.rglob("*") if file.is_file()]
        seal = {str(file): crc32(file.read_bytes()) for file in [path.with_suffix(".bin"), *files]}
        path.with_suffix(".seal").write_text(json.dumps(seal))
    return program


def _launched(program: cl.Program, first_launch: FirstLaunch) -> cl.Program:
    first_launch(program)
    return program


def _is_intact(path: Path) -> bool:
    try:
        seal = json.loads(path.with_suffix(".seal").read_bytes())
        return bool(seal) and all(crc32(Path(file).read_bytes()) == checksum for file, checksum in seal.items())
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def _pocl_entries() -> set[Path]:
    return set(runtime.pocl_folder().glob("??/*"))


def _sweep_litter() -> None:
    """PoCL leaves an empty file behind at each build."""
    for file in runtime.pocl_folder().glob("tempfile_*"):
        with suppress(OSError):  # another job may be sweeping too
            if time.time() - file.stat().st_mtime > _LONGEST_BUILD:
                file.unlink()


def _folder() -> Path:
    folder = machine.cache_folder() / f"programs-{platform.node()}"
    folder.mkdir(exist_ok=True)
    return folder


@contextmanager
def _sole_compiler() -> Iterator[None]:
    """Jobs that start together take turns, so that one compiles and each knows which files are its own."""
    with (_folder() / "lock").open("w") as lock:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
