"""What the engine asks of a device."""

import contextlib
import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dfa.basics.arrays import Array, stored_type
from dfa.basics.parts import LINE, round_up
from dfa.devices.memory import Arena, Panel, Strip, View
from dfa.devices.ops import Op
from dfa.formulas.traced import Formulas

Program = Callable[[int, int, int, int], None]
"""program(first tick, end tick, first step, end step): runs those ticks, skipping work outside those steps."""


def paged_zeros(count: int, dtype: DTypeLike) -> Array:
    """On pages of their own, which any runtime can share, and which cost nothing until they are touched."""
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE") and len(pages) > 1 << 20:
        with contextlib.suppress(OSError):  # some kernels are built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype)


class Device(ABC):
    name: str
    threads = 1
    shares_memory = True
    does_mail = False
    holds_the_interpreter = False
    """Whether other Python threads stand still while its programs run."""
    fed: object = None
    """The inputs that programs now read."""
    largest_buffer: float = math.inf
    """Bytes."""
    skips_losers = False
    """Whether it has `AddWinners`, `FinishWinners` and `SpreadWinners`."""
    scatters = False
    """Whether its `ScatterAdd` costs little beside a matmul."""
    largest_head: float = 0
    """That its `Attention` takes."""
    spare_numbers = 0
    """That it would spend on temporaries before using any again, since operations that share one must take turns."""
    skips_zeros = False
    """Whether zeros in a matmul's `a` save it time, and it takes a `last_term`."""
    compiles_programs = False
    """Whether each program takes seconds to compile, so that its time is better estimated than measured."""
    has_bf16 = False
    """Whether it multiplies rounded operands with an instruction for them, rather than slowly."""
    host: Array
    """The arena as the host sees it. `pull` and `push` keep it in step with a device that has its own memory."""

    def __init__(self, formulas: Formulas, precision: str) -> None:
        self.formulas = formulas
        self.dtype = np.dtype(stored_type(precision))
        self.rounds = precision == "bf16"
        """Whether training's large matmuls are to round their operands."""

    @abstractmethod
    def bind(self, todo: Sequence[Op], batch: int) -> Program:
        """Prepares operations for replay. Step t takes samples order[t * batch:][:batch]."""

    def estimated_seconds(self, todo: Sequence[Op]) -> float:
        """For one tick of these operations. Only for a device that compiles its programs."""
        raise AssertionError("this device's programs are timed")

    @abstractmethod
    def feed(
        self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32], first: int = 0, total: int = 0
    ) -> None:
        """Sets the samples that programs read from now on. A rank passes None for what it never reads.

        With a `total`, `order` is only a stretch of a pass that long, from position `first` on.
        """

    def forget_samples(self) -> None:
        """Lets go of the arrays that were fed, and of any copies of them."""
        self.feed(None, None, np.zeros(1, np.int32))

    def panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        """The fastest layout for a slice's weights, and for all that has the same columns."""
        return [Panel(width, round_up(width, LINE))]

    def serving_panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        """The same for weights that are only read."""
        return self.panels(inputs, width, batch)

    def input_copies(self, inputs: int, width: int, batch: int) -> int:
        """How many copies of a gathered batch the first layer wants. With 0, its matmuls do the gathering."""
        return 1

    def images_at_once(self, numbers: int) -> int:
        """How many images to convolve before pooling them, where each gives this many sums."""
        return sys.maxsize

    def allocate(self, arena: Arena) -> None:
        """Makes the arena real, filled with zeros. Programs bound to an earlier arena must not run again."""
        self.host = paged_zeros(max(arena.size, LINE), self.dtype)  # an idle rank has an empty arena

    def use_mail(self, window: Array) -> None:
        """Sets the shared memory that holds the rings of `Exchange` operations."""
        raise AssertionError("this device does no mail")

    def mail_shares(self) -> tuple[float, float]:
        """The parts of the running time since the last call that went on copying mail, and on waiting for it."""
        return 0.0, 0.0

    def pull(self, span: slice) -> None:
        """Brings part of `host` up to date with the device."""
        return

    def push(self, span: slice) -> None:
        """Brings the device up to date with part of `host`."""
        return

    def finish(self) -> None:
        """Waits for all work given so far."""
        return

    def read(self, view: View, slot: int = 0) -> Array:
        self.pull(view.span(slot))
        return np.hstack([self.strip(view, strip, slot) for strip in view.strips()])

    def write(self, view: View, values: Array | float, slot: int = 0) -> None:
        self.pull(view.span(slot))
        values = np.broadcast_to(values, view.shape)
        for strip in view.strips():
            self.strip(view, strip, slot)[:] = values[:, strip.columns.start : strip.columns.stop]
        self.push(view.span(slot))

    def strip(self, view: View, strip: Strip, slot: int = 0) -> Array:
        """One strip of a view, as an array that shares the host's memory."""
        size = self.dtype.itemsize
        offset = (strip.offset + slot % view.matrix.slots * view.matrix.slot_size) * size
        return np.ndarray(
            (len(view.rows), len(strip.columns)), self.dtype, self.host, offset, (strip.stride * size, size)
        )

    def read_steps(self, view: View, steps: range) -> Array:
        """The rows of several slots of a one-strip matrix, one slot after another."""
        span, array = self._steps(view, steps)
        self.pull(span)
        return array[:, : len(view.columns)].copy()

    def write_steps(self, view: View, steps: range, values: Array) -> None:
        span, array = self._steps(view, steps)
        array[:, : len(view.columns)] = values
        self.push(span)

    def _steps(self, view: View, steps: range) -> tuple[slice, Array]:
        (strip,) = view.matrix.strips
        size = view.matrix.slot_size
        span = slice(strip.offset + steps.start * size, strip.offset + steps.stop * size)
        return span, self.host[span].reshape(-1, strip.stride)
