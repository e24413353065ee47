"""How every command starts and ends: one message for one failure, and no rank left waiting."""

from __future__ import annotations

import argparse
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from dfa.errors import DfaError, SharedError, explain
from dfa.parallel.launcher import launched_rank, prepare_libraries

if TYPE_CHECKING:
    from dfa.parallel.world import World


class Parser(argparse.ArgumentParser):
    """Raises its errors, and prints its help on one rank only."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"python -m dfa.{command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise SharedError(f"{message} (see --help)")

    def print_help(self, file: Any = None) -> None:
        if launched_rank() == 0:
            super().print_help(file)


def run_command(main: Callable[[World], None]) -> None:
    prepare_libraries()
    from dfa.parallel.world import join_world

    try:
        world = join_world()
    except DfaError as error:
        # No rank can reach the others, and a launcher may kill them all when the first one exits.
        _report(f"error: {error}") if launched_rank() == 0 else time.sleep(2)
        raise SystemExit(1) from None
    try:
        main(world)
    except SharedError as error:
        if world.rank == 0:
            _report(f"error: {error}")
        world.release()
        world.rest()
        raise SystemExit(1) from None
    except (Exception, KeyboardInterrupt) as error:
        # When several ranks fail alike, the lowest speaks first and its abort silences the rest.
        time.sleep(min(3.0, 0.3 * world.rank**0.5))
        where = f"rank {world.rank}: " if world.size > 1 else ""
        if isinstance(error, DfaError | OSError | MemoryError):
            _report(f"error: {where}{explain(error)}")
        elif isinstance(error, KeyboardInterrupt):
            _report("interrupted")
        else:
            _report(f"{traceback.format_exc()}error: {where}{type(error).__name__}: {error}")
        world.abort()
    world.release()


def _report(message: str) -> None:
    os.write(sys.stderr.fileno(), f"{message}\n".encode(errors="backslashreplace"))
