"""Operations as the kernels read them: a struct of integers for each kind, generated from its class here."""

import re
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple, get_args

from dfa.devices.memory import View
from dfa.graph.images import Pooling

Finish = IntEnum("Finish", "STORE ACTIVATE ACTIVATE_WITH_SLOPE SCALE OPTIMIZE")


class Operand(NamedTuple):
    """A matrix within one strip. No slots means no operand."""

    offset: int = 0
    stride: int = 0
    slots: int = 0
    slot_size: int = 0

    @staticmethod
    def of(view: View | None) -> "Operand":
        if view is None:
            return Operand()
        (strip,) = view.strips()
        return Operand(strip.offset, strip.stride, view.matrix.slots, view.matrix.slot_size)


class Input(NamedTuple):
    """An operand that may repeat. With a step of 0, all samples, rows of a sample or columns read the same."""

    matrix: Operand = Operand()
    sample_step: int = 0
    """In rows."""
    row_step: int = 0
    column_step: int = 0


class Picture(NamedTuple):
    """An image, its pooling cells, and the frame that its output lies in."""

    height: int
    width: int
    cell_height: int
    cell_width: int
    cells_down: int
    cells_across: int
    frame_height: int
    frame_width: int
    top: int
    left: int
    step_down: int
    step_across: int

    @staticmethod
    def of(pooling: Pooling) -> "Picture":
        frame = pooling.frame
        return Picture(*pooling.grid, *pooling.cell, *pooling.cells, *frame.size, *frame.corner, *frame.step)


class Ending(NamedTuple):
    """What becomes of a sum."""

    out: Operand
    finish: int = Finish.STORE
    activation: int = 0
    side: Operand = Operand()
    """The slopes, or the optimizer's factors."""
    state_spacing: int = 0
    """From a weight to its first state, and from each state to the next."""


class Matmul(NamedTuple):
    rows: int
    columns: int
    depth: int
    """The terms of each sum."""
    ending: Ending
    a: Operand
    a_rows: int
    a_depths: int
    """Where the offsets of `a`'s rows and terms start in the tables. They make any layout one case."""
    b: Operand
    start: Operand
    paired: bool
    """Whether `a` and `b` hold pairs of bf16 numbers."""
    has_last_term: bool
    last_a: int
    last_b: int
    """Where that term's column and row start."""
    prefetches_a: bool = False
    """Whether it prefetches the rows of `a`, since another core has just made some of them."""
    next_offset: int = 0
    next_stride: int = 0
    """What it prefetches otherwise: the next panel, and the bytes to advance with each term."""


class Sparse(NamedTuple):
    """Heads some matmuls that share their `a`, which the sparse kernel can do together."""

    panels: int
    fuses_next: bool = False
    """Whether it also does the next head's matmuls, while their weights are in its registers."""


class WinogradWeights(NamedTuple):
    """Transforms one panel of 3×3 kernels."""

    channels: int
    columns: int
    first_column: int
    """Among the transformed weights."""
    out: Operand
    weights: Operand
    bias: Operand


class Squares(NamedTuple):
    """A matrix of 3×3 patches, taken by squares of 2×2 outputs."""

    squares: int
    channels: int
    block: int
    """The most squares that are transformed at one go."""
    point_rows: int
    """From one point's to the next's. It is odd, so that the points do not compete for a cache set."""
    image_width: int
    vector_starts: int
    vectors: int
    """Where the tables list the channels at which a pixel's vectors start, and how many there are."""
    images: Operand
    corners: int
    taps: int
    """As a matmul's `a`, `a_rows` and `a_depths`."""
    transformed: Operand


class Winograd(NamedTuple):
    inputs: Squares
    columns: int
    ending: Ending
    weights: Operand
    sums: Operand
    """These two are transformed, and lie in the thread's room."""


class WinogradGradient(NamedTuple):
    inputs: Squares
    columns: int
    image_squares: int
    delta: Operand
    changes: Operand
    """The transformed δ."""
    sums: Operand
    totals: Operand
    """The gradient so far. These three lie in the thread's room."""


class WinogradTotals(NamedTuple):
    """Ends one panel of a gradient's totals. Or it `starts` them, from the ending's `out` if it has one."""

    rows: int
    columns: int
    first_column: int
    starts: bool
    ending: Ending
    totals: Operand


class Gather(NamedTuple):
    rows: int
    columns: int
    first_sample: int
    """Within the batch."""
    first_column: int
    sample_length: int
    out: Operand
    scaling: Operand
    turned: bool = False
    """Whether each sample becomes a column of `out`."""


class GatherImages(NamedTuple):
    images: int
    channels: int
    first_sample: int
    image_size: int
    """Numbers from one framed image to the next."""
    picture: Picture
    out: Operand
    scaling: Operand
    moves: Operand


class Score(NamedTuple):
    rows: int
    columns: int
    error_width: int
    """The columns, or twice as many if the rule has a signal of its own."""
    first_row: int
    positions: int
    """A sample's rows."""
    kept: int
    spread: int
    """A target y counts as y × kept + spread. These are the bits of real numbers."""
    outputs: Operand
    error: Operand
    scores: Operand
    room: Operand = Operand()
    """For a CPU, to transpose in."""


class Dropout(NamedTuple):
    rows: int
    columns: int
    first_row: int
    first_unit: int
    dropped: int
    """How many of every 2²⁴ draws."""
    out: Operand
    slopes: Operand
    key: Operand


class Pool(NamedTuple):
    images: int
    channels: int
    activation: int
    rises: bool
    """Whether the activation never falls, so that only the largest sum needs activating."""
    only_frames: bool
    """Whether it just copies the images."""
    picture: Picture
    out: Operand
    sums: Operand
    slopes: Operand
    winners: Operand


class Unpool(NamedTuple):
    images: int
    channels: int
    picture: Picture
    out: Operand
    delta: Operand
    winners: Operand


class AddWinners(NamedTuple):
    cells: int
    channels: int
    depth: int
    """Numbers in the runs that cover a patch."""
    fresh: bool
    image_cells: int
    image_places: int
    corners: int
    starts: int
    """Where the offsets of the patches, and of a patch's runs, start in the tables."""
    sums: Operand
    images: Operand
    delta: Operand
    winners: Operand


class FinishWinners(NamedTuple):
    rows: int
    columns: int
    places: int
    """Where the tables say which of a channel's sums belongs to each row."""
    ending: Ending
    sums: Operand


class SpreadWinners(NamedTuple):
    images: int
    neurons: int
    kernel_height: int
    kernel_width: int
    top: int
    left: int
    """The padding."""
    picture: Picture
    out: Operand
    room: Operand
    delta: Operand
    winners: Operand
    weights: Operand


class Permute(NamedTuple):
    rows: int
    columns: int
    taps: int
    first: int
    tap_step: int
    column_step: int
    out: Operand
    source: Operand


class Transpose(NamedTuple):
    rows: int
    columns: int
    """Of `out`."""
    out: Operand
    source: Operand


class Pair(NamedTuple):
    """Rounds to bf16, two terms to a word."""

    rows: int
    columns: int
    down: bool
    """Whether the terms are rows. Otherwise they are columns."""
    first_term: int
    out: Operand
    source: Operand


class Exchange(NamedTuple):
    party: int
    """0 sends, and the others are the ring's readers."""
    readers: int
    ranks_a_core: int
    counters: int
    messages: int
    """Where these start in the shared window, in 32-bit words."""
    slots: int
    size: int
    place: Operand


class Worklist(NamedTuple):
    """A CPU's program starts with one for each thread."""

    first: int
    length: int
    """Of the thread's entries, counted from the program's start."""
    tasks: int
    """Of all threads, in one tick."""


class Wait(NamedTuple):
    pairs: int
    threads: int
    """Where the tables list the threads to wait for, each with its task. One below 1 is of the tick before."""


class Done(NamedTuple):
    task: int


class Elementwise(NamedTuple):
    rows: int
    columns: int
    sample_rows: int
    function: int
    has_spare_lanes: bool
    """Whether a row's last vector may be written whole."""
    out: Operand
    a: Input
    b: Input
    c: Input


class Reduce(NamedTuple):
    rows: int
    columns: int
    depth: int
    adds: bool
    """Otherwise it takes the maximum."""
    along_rows: bool
    out: Operand
    source: Operand


class Take(NamedTuple):
    rows: int
    columns: int
    sample_rows: int
    height: int
    """The rows that an index chooses among."""
    out: Operand
    source: Input
    from_rows: Input
    from_columns: Input


class ScatterAdd(NamedTuple):
    rows: int
    """One for each sample."""
    columns: int
    depth: int
    height: int
    """A sample's rows in `source`, and in `out`."""
    out: Operand
    source: Operand
    to_rows: Input


class Attention(NamedTuple):
    sequences: int
    positions: int
    width: int
    head_size: int
    first_head: int
    end_head: int
    causal: bool
    out: Operand
    packed: Operand
    cotangent: Operand
    room: Operand = Operand()


ImageRecord = GatherImages | Pool | Unpool
MatrixRecord = Gather | Score | Dropout | Permute | Elementwise | Reduce | Take | ScatterAdd
"""These have `rows` and `columns` of entries that a GPU can share out."""
Control = Worklist | Wait | Done
Record = (
    Matmul
    | ImageRecord
    | MatrixRecord
    | Sparse
    | AddWinners
    | FinishWinners
    | SpreadWinners
    | Attention
    | WinogradWeights
    | Winograd
    | WinogradGradient
    | WinogradTotals
    | Transpose
    | Pair
    | Exchange
    | Control
)
KINDS = {kind: number for number, kind in enumerate(get_args(Record))}


class Entry(NamedTuple):
    """Of a CPU's table."""

    record: Record
    lag: int = 0

    def numbers(self) -> list[int]:
        found = [KINDS[type(self.record)], self.lag, *_flat(self.record)]
        return found + [0] * (ENTRY_LENGTH - len(found))


def _flat(fields: tuple[Any, ...]) -> list[int]:
    numbers = []
    for value in fields:
        if isinstance(value, tuple):
            numbers += _flat(value)
        else:
            numbers.append(value)
    return numbers


def _parts(kind: type) -> dict[str, type]:
    return kind.__annotations__


def _length(kind: type) -> int:
    return sum(map(_length, _parts(kind).values())) if issubclass(kind, tuple) else 1


ENTRY_LENGTH = 2 + max(map(_length, KINDS))


def operands_of(fields: Any, path: str = "") -> Iterator[tuple[str, Operand]]:
    """A record's matrices, each with the way to it in C."""
    for name, value in fields._asdict().items():
        if isinstance(value, Operand):
            yield path + name, value
        elif isinstance(value, tuple):
            yield from operands_of(value, f"{path}{name}.")


def without_offsets(fields: Any) -> Any:
    if isinstance(fields, Operand):
        return fields._replace(offset=0)
    return type(fields)(*map(without_offsets, fields)) if isinstance(fields, tuple) else fields


def c_name(kind: type) -> str:
    """Such as gather_images."""
    return re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower()


LAUNCH_FIELDS = (
    "first_op",
    "end_op",
    "batch",
    "first_position",
    "samples",
    "end_position",
    "byte_inputs",
    "first_tick",
    "end_tick",
    "first_step",
    "end_step",
    "only_tick",
)
pack_launch = struct.Struct(f"{len(LAUNCH_FIELDS)}i").pack


def _struct(kind: type) -> str:
    fields = (f"{part.__name__ if issubclass(part, tuple) else 'long'} {name};" for name, part in _parts(kind).items())
    return f"typedef struct {{ {' '.join(fields)} }} {kind.__name__};"


DECLARATIONS = "\n".join(
    [
        "enum { " + ", ".join(c_name(kind).upper() for kind in KINDS) + " };",
        "enum { " + ", ".join(f"{member.name} = {member.value}" for member in Finish) + " };",
        *map(_struct, [Operand, Input, Picture, Ending, Squares, *KINDS]),
        f"typedef struct {{ long kind, lag, record[{ENTRY_LENGTH - 2}]; }} Entry;",
        "typedef struct { int " + ", ".join(LAUNCH_FIELDS) + "; } Launch;",
    ]
)
