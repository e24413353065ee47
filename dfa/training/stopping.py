"""Requests to stop: signals and the time budget."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

OUT_OF_TIME = 1000
"""A reason to stop. The others are signals' numbers, and 0 is none."""


class Stopping:
    def __init__(self, budget: float | None) -> None:
        self._deadline = perf_counter() + (budget or float("inf"))
        self.signal = 0
        """The last that was caught."""

    def reason(self) -> int:
        if self.signal:
            return self.signal
        return OUT_OF_TIME if perf_counter() > self._deadline else 0

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Enter this after compiling, because LLVM puts in handlers of its own."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
