"""The operations that devices run.

A program is a list of operations, repeated once a tick. At tick t an operation works on step
t - lag, and sits out if there is no such step. That alone fills and drains a pipeline.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from dfa.devices.memory import Matrix, View
from dfa.formulas.expr import FUNCTIONS
from dfa.network import Pair


@dataclass(frozen=True)
class Op:
    lag: int = field(default=0, kw_only=True)
    READ: ClassVar[tuple[str, ...]] = ()
    WRITTEN: ClassVar[tuple[str, ...]] = ()
    """The fields that other operations may also touch."""

    def reads(self) -> list[View]:
        return [view for name in self.READ if (view := getattr(self, name))]

    def writes(self) -> list[View]:
        return [view for name in self.WRITTEN if (view := getattr(self, name))]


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
    """The sum is a gradient: step the weights in `out`, and their state."""

    state: tuple[View, ...]
    factors: View
    room: View | None = None
    """Where a device may keep partial sums, if the batch is very tall. Otherwise no gradient is ever stored."""

    def cut(self, rows: range | None, columns: range | None) -> Optimize:
        state = tuple(view.cut(rows, columns) for view in self.state)
        return Optimize(state, self.factors, self.room and self.room.cut(rows, columns))


Epilogue = Activate | Scale | Optimize


@dataclass(frozen=True)
class Matmul(Op):
    """out = finish(start + a @ b). A `start` of one row is added to every row."""

    out: View
    a: View
    b: View
    start: View | None = None
    finish: Epilogue | None = None
    scaling: View | None = None
    """If given, `a` is not stored. It stands for the step's samples, which the device gathers as it needs them."""
    last_term: tuple[View, View] | None = None
    """One more column of `a` and row of `b`, each stored as a row. Only for a device that skips zeros."""
    rounded: bool = False
    """Whether `a` and `b` are rounded to bf16 first. Only for a device that rounds."""
    READ = "a", "b", "start"

    @property
    def panelled(self) -> View:
        """The operand whose strips say how the columns are shared out."""
        return self.out if self.a.transposed or self.b.transposed else self.b

    def cut(self, rows: range | None, columns: range | None) -> Matmul:
        """The matmul that makes one rectangle of the output."""
        finish = self.finish
        match finish:
            case Activate(activation, View() as slope):
                finish = Activate(activation, slope.cut(rows, columns))
            case Optimize():
                finish = finish.cut(rows, columns)
        start = self.start and self.start.cut(rows if len(self.start.rows) > 1 else None, columns)
        return Matmul(
            self.out.cut(rows, columns),
            self.a.cut(rows),
            self.b.cut(None, columns),
            start,
            finish,
            self.scaling,
            self.last_term and (self.last_term[0].cut(None, rows), self.last_term[1].cut(None, columns)),
            self.rounded,
            lag=self.lag,
        )

    def reads(self) -> list[View]:
        return [*super().reads(), *(self.last_term or ())]

    def writes(self) -> list[View]:
        match self.finish:
            case Activate(_, View() as slope):
                return [self.out, slope]
            case Optimize(state):
                return [self.out, *state]
        return [self.out]


@dataclass(frozen=True)
class RowOp(Op):
    """An operation on samples that do not affect each other. Each view in READ and WRITTEN has their rows."""

    samples: range = field(kw_only=True)
    """Which of the batch."""

    def part(self, share: range) -> Self:
        views = {name: view for name in (*self.READ, *self.WRITTEN) if (view := getattr(self, name))}
        tall = {name: len(view.rows) // len(self.samples) for name, view in views.items()}
        cut = {name: view.cut(range(share.start * tall[name], share.stop * tall[name])) for name, view in views.items()}
        return replace(self, samples=self.samples[share.start : share.stop], **cut)


class Frame(NamedTuple):
    """Where an image lies within a larger one of zeros: pixel (y, x) is at corner + (y, x) * step."""

    size: Pair
    corner: Pair = (0, 0)
    step: Pair = (1, 1)


@dataclass(frozen=True)
class Gather(RowOp):
    """out = samples * scaling[0] + scaling[1], in the columns that `scaling` has.

    Rows past the last sample repeat it.
    """

    out: View
    scaling: View
    WRITTEN = ("out",)


@dataclass(frozen=True)
class GatherImages(RowOp):
    """Like Gather, into a frame.

    Each row of `moves` is (down, across, mirrored); what moves in from outside is zero.
    """

    out: View
    scaling: View
    image: Pair
    frame: Frame
    moves: View | None
    READ = ("moves",)
    WRITTEN = ("out",)


@dataclass(frozen=True)
class Score(RowOp):
    """Compares outputs with the step's targets.

    Each row of `scores` gets (loss, index of the largest output). `error` gets the gradient of the batch's
    mean loss, and beside it, if it is twice as wide, the rule's signal. Both are zero in rows past the
    last sample, so a short batch needs no other care.
    """

    outputs: View
    error: View
    scores: View
    READ = ("outputs",)
    WRITTEN = "error", "scores"


@dataclass(frozen=True)
class Combine(RowOp):
    """out = source, out += source or out *= source. Each is within one strip."""

    out: View
    source: View
    how: Literal["copy", "add", "multiply"]
    READ = ("source",)
    WRITTEN = ("out",)


@dataclass(frozen=True)
class Dropout(RowOp):
    """Zeroes a share of `out` and its slopes, and scales up the rest, by a hash of the step's key, the sample
    and the unit.
    """

    out: View
    slope: View
    key: View
    share: float
    first_unit: int
    """The number of column 0 among all the network's units."""
    WRITTEN = "out", "slope"

    def reads(self) -> list[View]:
        return [self.key]


ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "copy": lambda a: a,
    "multiply_add": lambda a, b, c: a * b + c,
}


def _own_rows(view: View, share: range) -> View:
    return view.cut(share) if len(view.rows) > 1 else view


@dataclass(frozen=True)
class Elementwise(RowOp):
    """out = function(*inputs). An input with one row, or one column, is repeated."""

    out: View
    function: str
    inputs: tuple[View, ...]
    WRITTEN = ("out",)

    def reads(self) -> list[View]:
        return list(self.inputs)

    def part(self, share: range) -> Self:
        inputs = tuple(_own_rows(view, share) for view in self.inputs)
        return replace(super().part(share), inputs=inputs)


@dataclass(frozen=True)
class Reduce(RowOp):
    """The sum or maximum of each row, or else of each few neighbouring rows."""

    out: View
    source: View
    how: Literal["sum", "max"]
    along_rows: bool
    READ = ("source",)
    WRITTEN = ("out",)


@dataclass(frozen=True)
class Take(RowOp):
    """out = source[rows, columns], where the indices repeat as an `Elementwise` input does.

    With no `columns`, whole rows are taken, and an index past either end takes the row at that end.
    """

    out: View
    source: View
    rows: View
    columns: View | None
    WRITTEN = ("out",)

    def reads(self) -> list[View]:
        return [view for view in (self.source, self.rows, self.columns) if view]

    def part(self, share: range) -> Self:
        columns = self.columns and _own_rows(self.columns, share)
        return replace(super().part(share), rows=_own_rows(self.rows, share), columns=columns)


@dataclass(frozen=True)
class ScatterAdd(Op):
    """out = 0, and then out[rows[k]] += source[k] for each k in order."""

    out: View
    source: View
    rows: View
    READ = "source", "rows"
    WRITTEN = ("out",)


@dataclass(frozen=True)
class Pool(RowOp):
    """Activates a convolution's sums, a row a pixel, and puts the largest of each cell in `out`'s frame, and in `kept`.

    When training, each cell also leaves its winner's slope, and that pixel's number within the image.
    """

    sums: View
    out: View
    kept: View | None
    slopes: View | None
    winners: View | None
    activation: str
    grid: Pair
    cell: Pair
    frame: Frame
    READ = ("sums",)
    WRITTEN = "out", "kept", "slopes", "winners"


@dataclass(frozen=True)
class Unpool(RowOp):
    """Gives each cell's δ to its winner, in `out`'s frame. The other pixels get zero."""

    out: View
    delta: View
    winners: View
    grid: Pair
    cell: Pair
    frame: Frame
    READ = "delta", "winners"
    WRITTEN = ("out",)


RUN_GROUP = 5
"""`AddWinners` reads a patch in runs of one cache line, and takes a multiple of this many."""


@dataclass(frozen=True)
class AddWinners(Op):
    """patchesᵀ @ the unpooled δ, without its zeros. Only for devices that skip losers.

    `sums` has a row for each channel, in an order of the device's own. It is added to, unless `fresh`.
    """

    sums: View
    patches: View
    delta: View
    winners: View
    fresh: bool
    READ = "patches", "delta", "winners"
    WRITTEN = ("sums",)

    def part(self, channels: range) -> AddWinners:
        delta, winners = self.delta.cut(None, channels), self.winners.cut(None, channels)
        return replace(self, sums=self.sums.cut(channels), delta=delta, winners=winners)


@dataclass(frozen=True)
class Settle(Op):
    """out = finish(the gradient that `AddWinners` left in `sums`)."""

    out: View
    sums: View
    patches: Matrix
    finish: Optimize | None
    READ = ("sums",)
    WRITTEN = ("out",)

    def cut(self, rows: range | None, columns: range | None) -> Settle:
        finish = self.finish and self.finish.cut(rows, columns)
        return replace(self, out=self.out.cut(rows, columns), sums=self.sums.cut(columns), finish=finish)


@dataclass(frozen=True)
class Permute(Op):
    """Rearranges one strip of weights, whose rows are (channel, tap), for going backwards through an image."""

    out: View
    source: View
    taps: int
    first: int
    steps: tuple[int, int, int]
    """An entry lands at `first` + (channel, tap, column) · steps within `out`."""
    READ = ("source",)
    WRITTEN = ("out",)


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
class Exchange(Op):
    """Copies `place` into a ring, or out of it, waiting for room or for the message. Only for devices that do mail."""

    place: View
    ring: Ring
    reader: int | None
    """Which of the ring's readers this is. None sends."""
    crowded: bool
    """Whether the ranks outnumber the cores."""
    READ = ("place",)

    def writes(self) -> list[View]:
        return [] if self.reader is None else [self.place]
