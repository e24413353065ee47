"""The operations that devices run.

A program is a list of operations, repeated once a tick. At tick t an operation works on step
t - lag, and sits out if there is no such step. That alone fills and drains a pipeline.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from dfa.devices.memory import View


@dataclass(frozen=True)
class Activate:
    """out = f(sum), and slope = f'(sum) when training."""

    activation: str
    slope: View | None = None


@dataclass(frozen=True)
class Scale:
    """out = sum ⊙ out"""


@dataclass(frozen=True)
class Optimize:
    """The sum is a gradient: step the weights in `out`, and their state. The gradient is never stored."""

    state: tuple[View, ...]
    factors: View


@dataclass(frozen=True)
class Matmul:
    """out = finish(start + a @ b). A `start` of one row is added to every row."""

    out: View
    a: View
    b: View
    start: View | None = None
    finish: Activate | Scale | Optimize | None = None
    lag: int = 0
    scaling: View | None = None
    """If given, `a` is not stored. It stands for the step's samples, which the device gathers as it needs them."""

    @property
    def panelled(self) -> View:
        """The operand whose blocks say how the columns are shared out."""
        return self.out if self.a.transposed or self.b.transposed else self.b

    def cut(self, rows: range | None, columns: range | None) -> Matmul:
        """The matmul that makes one rectangle of the output."""
        finish = self.finish
        match finish:
            case Activate(activation, View() as slope):
                finish = Activate(activation, slope.cut(rows, columns))
            case Optimize(state, factors):
                finish = Optimize(tuple(view.cut(rows, columns) for view in state), factors)
        start = self.start and self.start.cut(rows if len(self.start.rows) > 1 else None, columns)
        return Matmul(
            self.out.cut(rows, columns),
            self.a.cut(rows),
            self.b.cut(None, columns),
            start,
            finish,
            self.lag,
            self.scaling,
        )

    def reads(self) -> list[View]:
        return [self.a, self.b] + ([self.start] if self.start else [])

    def writes(self) -> list[View]:
        match self.finish:
            case Activate(_, View() as slope):
                return [self.out, slope]
            case Optimize(state):
                return [self.out, *state]
        return [self.out]


@dataclass(frozen=True)
class Gather:
    """out = some columns of the step's samples * scaling[0] + scaling[1]. Rows past the last sample repeat it."""

    out: View
    scaling: View
    lag: int = 0
    first_row: int = 0
    """Where in the batch row 0 of `out`'s tensor lies. The columns are those of `scaling`."""

    def reads(self) -> list[View]:
        return []

    def writes(self) -> list[View]:
        return [self.out]


@dataclass(frozen=True)
class Score:
    """Compares outputs with the step's targets.

    Each row of `scores` gets (loss, index of the largest output). `error` gets the gradient of the
    batch's mean loss, which is zero in rows past the last sample: a short batch needs no other care.
    """

    outputs: View
    error: View
    scores: View
    lag: int = 0

    def reads(self) -> list[View]:
        return [self.outputs]

    def writes(self) -> list[View]:
        return [self.error, self.scores]


@dataclass(frozen=True)
class Combine:
    """out = source, out += source or out *= source"""

    out: View
    source: View
    how: Literal["copy", "add", "multiply"]
    lag: int = 0

    def reads(self) -> list[View]:
        return [self.source]

    def writes(self) -> list[View]:
        return [self.out]


COUNTER_INTS = 32
"""The room that keeps a shared counter clear of its neighbours' cache lines."""


class Ring(NamedTuple):
    """A queue in memory that a host's ranks share. Offsets count 32-bit words, and `size` counts numbers."""

    counters: int
    messages: int
    size: int
    slots: int
    """A power of two."""
    readers: int


@dataclass(frozen=True)
class Exchange:
    """Copies `place` into a ring, or out of it, waiting for room or for the message. Only for devices that do mail."""

    place: View
    ring: Ring
    reader: int | None
    """Which of the ring's readers this is. None sends."""
    crowded: bool
    """Whether the ranks outnumber the cores."""
    lag: int = 0

    def reads(self) -> list[View]:
        return [self.place]

    def writes(self) -> list[View]:
        return [] if self.reader is None else [self.place]


Op = Matmul | Gather | Score | Combine | Exchange
