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


def launch_first(context: cl.Context, source: str, first_launch: FirstLaunch, *nvidia_options: str) -> None:
    """Compiles or finds the program, and hands it to `first_launch`."""
    key = context, source
    if program := _recent.pop(key, None):
        first_launch(program)
    elif runtime.nvidia_generation(context.devices[0]):  # its driver has a cache that checks itself
        program = _launched(runtime.build(context, source, *nvidia_options), first_launch)
    else:
        program = _from_disk(context, source, first_launch)
    _recent[key] = program
    for oldest in list(_recent)[:-_RECENT_PROGRAMS]:
        _recent.pop(oldest, None)


def _from_disk(context: cl.Context, source: str, first_launch: FirstLaunch) -> cl.Program:
    device = context.devices[0]
    path = _path(device, source)
    binary = path.with_suffix(".bin")
    # A program that started PoCL itself has its files elsewhere, so its seal has the binary alone.
    if len(_sealed_files(path)) >= (2 if runtime.is_pocl(device) else 1):
        _sweep_litter()
        return _launched(runtime.build(context, binary.read_bytes()), first_launch)
    with _sole_compiler():
        sealed, before = _sealed_files(path), _pocl_entries()  # another job may have compiled it meanwhile
        if sealed:
            program = _launched(runtime.build(context, binary.read_bytes()), first_launch)
        else:
            program = _launched(runtime.build(context, source, f"-DCACHE_ENTRY={os.urandom(8).hex()}"), first_launch)
            binaries: Any = program.get_info(cl.program_info.BINARIES)
        with suppress(OSError):  # a full disk costs only the next run's time
            if not sealed:
                binary.write_bytes(binaries[0])
            new = [file for entry in _pocl_entries() - before for file in entry.rglob("*") if file.is_file()]
            seal = {str(file): crc32(file.read_bytes()) for file in [binary, *sealed, *new]}
            path.with_suffix(".seal").write_text(json.dumps(seal))
    return program


def _path(device: cl.Device, text: str) -> Path:
    """PoCL's version names the processor. From PoCL 4 on it is the same for its two devices, which share programs."""
    target = f"{device.version} {device.driver_version}" if runtime.is_pocl(device) else runtime.describe(device)
    identity = f"{target} {device.platform.version} {runtime.pocl_folder()} {text}"
    return _folder() / hashlib.sha256(identity.encode()).hexdigest()[:32]


def earlier_variant(device: cl.Device, family: str, serves: Callable[[Any], bool]) -> tuple[Any, str] | None:
    """The note and the source of the latest program that serves, of those that differ only in their formulas."""
    found = []
    for path in _folder().glob(f"{_path(device, family).name}-*.variant"):
        with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            heading = file.readline()
            if serves(note := json.loads(heading)):
                found.append((path.stat().st_mtime, path, note, len(heading)))
    for _, path, note, start in sorted(found, reverse=True):
        with suppress(OSError):
            text = path.read_bytes()
            if path.stem.endswith(f"-{crc32(text)}"):
                return note, text[start:].decode()
    return None


def note_variant(device: cl.Device, family: str, note: object, source: str) -> None:
    text = f"{json.dumps(note)}\n{source}".encode()
    with suppress(OSError):
        Path(f"{_path(device, family)}-{crc32(text)}.variant").write_bytes(text)


def _launched(program: cl.Program, first_launch: FirstLaunch) -> cl.Program:
    first_launch(program)
    return program


def _sealed_files(path: Path) -> list[Path]:
    """None at all, if one of them has changed."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        seal = json.loads(path.with_suffix(".seal").read_bytes())
        if all(crc32(Path(file).read_bytes()) == checksum for file, checksum in seal.items()):
            return list(map(Path, seal))
    return []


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
