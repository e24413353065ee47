"""Decides how many threads each launch invites."""

_WINDOW = 0.03
_LONGEST_WAIT = 16  # windows
_LOST_CORES, _STALLED = 0.45, 0.2
"""A team has lost a core if it got this much less time than it had threads, and stalled for this share of it."""


class Team:
    """Threads that wait for each other every few microseconds crawl when another program takes one's core.

    The team then shrinks, and gets a plan for its size, which gives the same results. One stall may be chance, so
    it takes two in a row. The full team is tried again after a while, which grows if that fails.
    """

    def __init__(self, threads: int) -> None:
        self.size = self._full = threads
        self._wall = self._lost = self._stalled = self._calm = 0.0
        self._wait = 0

    def launched(self, threads: int, seconds: float, busy: float, stalled: float) -> None:
        """A launch of so many took `busy` seconds of the processor's time, and stalled for this share of it."""
        self._wall += seconds
        self._lost += threads * seconds - busy
        self._stalled += stalled * seconds
        if self._wall > _WINDOW:
            self.adapt(self.size - self._lost / self._wall, self._wall, self._stalled / self._wall)
            self._wall = self._lost = self._stalled = 0.0

    def adapt(self, cores: float, seconds: float, stalled: float) -> None:
        """The team got this many cores' time, over its last few launches."""
        if self.size > 1 and cores < self.size - _LOST_CORES and stalled > _STALLED:
            self.size = max(1, int(cores), self.size * 3 // 4) if self._wait else self.size
            self._calm, self._wait = 0.0, min(max(1, 4 * self._wait), _LONGEST_WAIT)
        elif self.size == self._full:
            self._wait = 0
        else:
            self._calm += seconds
            if self._calm >= self._wait * max(_WINDOW, min(seconds, 0.25)):
                self.size, self._calm = self._full, 0.0
