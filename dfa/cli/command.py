"""How every command starts, reads its flags and ends."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import re
import sys
import time
from collections.abc import Callable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NoReturn

from dfa.errors import DfaError, SharedError
from dfa.parallel.ending import ending_together, failure_message, report
from dfa.parallel.launcher import launched_rank, prepare_libraries, under_launcher, write_past_launcher

if TYPE_CHECKING:
    from dfa.parallel.world import World


_OBJECTS_A_COLLECTION = 100_000
"""At Python's 700, a tenth of a command's start goes on looking for garbage among its imports."""


class Parser(argparse.ArgumentParser):
    """Raises its errors, and prints its help on one rank only."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            prog=f"python -m dfa.{command}",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[^ =]+)", message)
        close = get_close_matches(unknown[1], self._option_string_actions, 1, 0.75) if unknown else []
        raise SharedError(f"{message}. Did you mean {close[0]}?" if close else f"{message} (see --help)")

    def print_help(self, file: Any = None) -> None:
        if launched_rank() == 0:
            super().print_help(file)


def run_command(main: Callable[[World], None]) -> None:
    prepare_libraries()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)  # or the interpreter would spend 20 ms looking for garbage as it ends
    if sys.stdout is None:  # it was closed, as by >&-
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    elif under_launcher() and launched_rank() == 0:
        write_past_launcher()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from dfa.parallel.world import join_world

    try:
        world = join_world()
    except DfaError as error:
        # No rank can reach the others, and a launcher may kill them all when the first one exits.
        report(f"error: {error}") if launched_rank() == 0 else time.sleep(2)
        raise SystemExit(1) from None
    try:
        with ending_together(world):
            main(world)
    except SharedError as error:
        if world.rank == 0:
            report(f"error: {error}")
        world.rest()
        raise SystemExit(1) from None
    except (DfaError, OSError, MemoryError, KeyboardInterrupt) as error:
        report(failure_message(error, ""))
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
