"""How a job ends on an error: with one message, and no rank left waiting."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dfa.errors import DfaError, SharedError, explain

if TYPE_CHECKING:
    from dfa.parallel.world import World


@contextmanager
def ending_together(world: World) -> Iterator[None]:
    """An error that the other ranks cannot know of aborts the job, since they would wait for ever."""
    try:
        yield
    except (SharedError, SystemExit):
        world.release()
        raise
    except BaseException as error:
        if world.size == 1:
            raise
        # When several ranks fail alike, the lowest speaks first and its abort silences the rest.
        time.sleep(min(3.0, 0.3 * world.rank**0.5))
        report(failure_message(error, f"rank {world.rank}: "))
        world.abort()
    world.release()


def failure_message(error: BaseException, where: str) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, DfaError | OSError | MemoryError):
        return f"error: {where}{explain(error)}"
    return f"{traceback.format_exc()}error: {where}{type(error).__name__}: {error}"


def report(message: str) -> None:
    os.write(sys.stderr.fileno(), f"{message}\n".encode(errors="backslashreplace"))
