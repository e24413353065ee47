"""The operations that devices run.

A program is a list of operations, repeated once a tick. At tick t an operation works on step
t - lag, and sits out if there is no such step. That alone fills and drains a pipeline.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple, Self

from dfa.basics.parts import LINE
from dfa.devices.memory import Matrix, View
from dfa.formulas.expr import FUNCTIONS
from dfa.formulas.stored import Formula
from dfa.graph.attention import Attending
from dfa.graph.images import Frame, Pair, Pooling, Window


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

    activation: Formula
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


class Role(IntEnum):
    """What a matmul is for. Those that concern the same weights come in this order, from an error to the next batch."""

    BACKWARD = 1
    """Makes δ. Only it may have a transposed `b`, or `Scale`."""
    GRADIENT = 2
    """Only it has a transposed `a`."""
    SHIFT = 3
    """Multiplies the column of the gradient's last term by the weights, to give the next one its bias."""
    FORWARD = 4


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
    role: Role = Role.FORWARD
    weights: Matrix | None = None
    """Those that it reads, or steps, or makes the δ for. A device may take a run of such matmuls panel by panel."""
    first_sample: int = 0
    """With `scaling`: the place in the batch of the first row of `a`'s matrix."""
    READ = "a", "b", "start"

    @property
    def panelled(self) -> View:
        """The operand whose strips say how the columns are shared out."""
        into_panels = isinstance(self.finish, Scale) and len(self.out.matrix.strips) > 1
        return self.out if self.role == Role.GRADIENT or self.b.transposed or into_panels else self.b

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
            self.role,
            self.weights,
            self.first_sample,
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
    """An operation on samples that do not affect each other.

    Each view in READ and WRITTEN has the same number of rows for each sample, unless it is `shared`.
    """

    samples: range = field(kw_only=True)
    """Which of the batch."""

    def height(self, view: View) -> int:
        """The rows that one sample sees."""
        return len(view.rows) if view.shared else len(view.rows) // len(self.samples)

    def part(self, share: range) -> Self:
        views = {name: self._cut(view, share) for name in (*self.READ, *self.WRITTEN) if (view := getattr(self, name))}
        return replace(self, samples=self.samples[share.start : share.stop], **views)

    def _cut(self, view: View, share: range) -> Any:
        height = self.height(view)
        return view if view.shared else view.cut(range(share.start * height, share.stop * height))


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
    last sample or the batch, so a short batch needs no other care.
    """

    outputs: View
    error: View
    scores: View
    positions: int = 1
    """A sample's rows, each with a target of its own. `samples` counts rows."""
    READ = ("outputs",)
    WRITTEN = "error", "scores"


@dataclass(frozen=True)
class Dropout(RowOp):
    """Zeroes a share of `out` and `slope`, and scales up the rest. The key, the row and the unit decide which."""

    out: View
    slope: View
    key: View
    share: float
    first_unit: int
    """The number of column 0 among all the network's units."""
    WRITTEN = "out", "slope"

    def reads(self) -> list[View]:
        return [self.key]

    @property
    def first_row(self) -> int:
        return self.samples.start * self.height(self.out)

    @property
    def dropped(self) -> int:
        """Of every 2²⁴ draws."""
        return int(self.share * 2**24)


ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: function.numpy for name, function in FUNCTIONS.items()},
    "copy": lambda a: a,
    "multiply_add": lambda a, b, c: a * b + c,
}


@dataclass(frozen=True)
class Elementwise(RowOp):
    """out = function(*inputs). An input with one row for a sample, or with one column, is repeated."""

    out: View
    function: str
    inputs: tuple[View, ...]
    WRITTEN = ("out",)

    def reads(self) -> list[View]:
        return list(self.inputs)

    def part(self, share: range) -> Self:
        return replace(super().part(share), inputs=tuple(self._cut(view, share) for view in self.inputs))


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
    """For each sample: out = source[rows, columns], where the indices repeat as an `Elementwise` input does.

    With no `columns`, whole rows are taken, and an index past either end takes the row at that end.
    """

    out: View
    source: View
    rows: View
    columns: View | None
    READ = "source", "rows", "columns"
    WRITTEN = ("out",)


@dataclass(frozen=True)
class ScatterAdd(RowOp):
    """For each sample: out = 0, and then out[rows[k]] += source[k] for each k in order."""

    out: View
    source: View
    rows: View
    READ = "source", "rows"
    WRITTEN = ("out",)


@dataclass(frozen=True)
class Attention(RowOp):
    """For each sequence, the result of attention. Only for a device with a `largest_head`.

    Given the result's `cotangent`, `out` gets that of `packed` instead.
    """

    out: View
    packed: View
    cotangent: View | None
    attending: Attending
    some_heads: range
    READ = "packed", "cotangent"
    WRITTEN = ("out",)

    @property
    def width(self) -> int:
        return len(self.packed.columns) // 3

    @property
    def head_size(self) -> int:
        return self.width // self.attending.heads

    @property
    def room(self) -> int:
        """Numbers that a thread needs to itself: rows for each key, and for each query in hand."""
        return 2 * (self.height(self.out) + 4 * LINE) * (self.head_size + 4 * LINE)

    def writes(self) -> list[View]:
        first, end = self.some_heads.start * self.head_size, self.some_heads.stop * self.head_size
        starts = range(0, len(self.out.columns), self.width)
        return [self.out.cut(None, range(start + first, start + end)) for start in starts]


@dataclass(frozen=True)
class Pool(RowOp):
    """Activates some images' sums, a row a pixel, and puts the largest of each cell in `out`'s frame.

    Each cell may also leave its winner's slope, and that pixel's number within the image.
    """

    sums: View
    out: View
    slopes: View | None
    winners: View | None
    pooling: Pooling
    READ = ("sums",)
    WRITTEN = "out", "slopes", "winners"

    @property
    def only_frames(self) -> bool:
        """Whether it just copies the images."""
        plain = Pooling(self.pooling.grid, (1, 1), self.pooling.frame)
        return self.pooling == plain and not (self.slopes or self.winners)


@dataclass(frozen=True)
class Unpool(RowOp):
    """Gives each cell's δ to its winner, in `out`'s frame. The other pixels get zero."""

    out: View
    delta: View
    winners: View
    pooling: Pooling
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
    pooling: Pooling
    fresh: bool
    READ = "patches", "delta", "winners"
    WRITTEN = ("sums",)

    def part(self, channels: range) -> AddWinners:
        delta, winners = self.delta.cut(None, channels), self.winners.cut(None, channels)
        return replace(self, sums=self.sums.cut(channels), delta=delta, winners=winners)


@dataclass(frozen=True)
class FinishWinners(Op):
    """out = finish(the gradient that `AddWinners` left in `sums`)."""

    out: View
    sums: View
    patches: Matrix
    finish: Optimize | None
    READ = ("sums",)
    WRITTEN = ("out",)

    def cut(self, rows: range | None, columns: range | None) -> FinishWinners:
        finish = self.finish and self.finish.cut(rows, columns)
        return replace(self, out=self.out.cut(rows, columns), sums=self.sums.cut(columns), finish=finish)


@dataclass(frozen=True)
class SpreadWinners(RowOp):
    """out = the gradient by a pooled convolution's input, from its winners alone. Only for devices that skip losers.

    `weights` has a row for each neuron, with each tap's channels in whole cache lines. `room` has the padded images.
    """

    out: View
    room: View
    delta: View
    winners: View
    weights: View
    window: Window
    pooling: Pooling
    READ = "delta", "winners", "weights"
    WRITTEN = "out", "room"


@dataclass(frozen=True)
class Permute(Op):
    """Rearranges one strip of weights, whose rows are (channel, tap), for going backwards through an image."""

    out: View
    source: View
    taps: int
    first: int
    tap_step: int
    column_step: int
    """An entry lands this far into `out`: first + channel + tap × tap_step + column × column_step."""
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
    ranks_a_core: int
    """On this host, rounded up."""
    READ = ("place",)

    def writes(self) -> list[View]:
        return [] if self.reader is None else [self.place]
