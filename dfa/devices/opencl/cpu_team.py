"""Decides how many threads each launch invites."""

from time import perf_counter, process_time

_WINDOW = 0.03
_LONGEST_WAIT = 16  # windows


class Team:
    """Threads that meet every few microseconds crawl when another program takes one's core, so the team then shrinks.

    The plan keeps its threads, and the members share their work out, so the results do not change. One stall may be
    chance, so it takes two in a row. The full team is tried again after a while, which grows if that fails.
    """

    def __init__(self, threads: int) -> None:
        self.size = self._full = threads
        self._wall = self._busy = self._calm = 0.0
        self._wait = 0

    def __enter__(self) -> None:
        self._wall -= perf_counter()
        self._busy -= process_time()

    def __exit__(self, *_: object) -> None:
        self._wall += perf_counter()
        self._busy += process_time()
        if self._wall > _WINDOW:
            self.adapt(self._busy / self._wall, self._wall)
            self._wall = self._busy = 0.0

    def adapt(self, cores: float, seconds: float) -> None:
        """The team got this many cores' time, over its last few launches."""
        if self.size > 1 and cores < self.size - 0.45:
            self.size = max(1, int(cores)) if self._wait else self.size
            self._calm, self._wait = 0.0, min(max(1, 4 * self._wait), _LONGEST_WAIT)
        elif self.size == self._full:
            self._wait = 0
        else:
            self._calm += seconds
            if self._calm >= self._wait * max(_WINDOW, min(seconds, 0.25)):
                self.size, self._calm = self._full, 0.0
