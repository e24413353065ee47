"""Keeps copies in bf16 of the matrices that warp-groups multiply, in step with all that writes to them.

A matmul refreshes its output's copy as it finishes. Any other writer is followed by a `Refresh`. The host or
another program may have written too, so a launch opens by refreshing what it would otherwise read stale.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dfa.basics.parts import ceil_div
from dfa.devices.hazards import accesses
from dfa.devices.memory import View
from dfa.devices.opencl.gpu_costs import ENTRIES, NANOSECONDS_A_BYTE
from dfa.devices.opencl.gpu_layout import BLOCK, RUN, Addressing, Blocks
from dfa.devices.opencl.gpu_stages import Node
from dfa.devices.opencl.gpu_tiles import Gpu
from dfa.devices.opencl.gpu_work import Call, Work
from dfa.devices.opencl.source import kernel_text
from dfa.devices.ops import Matmul, Op

_BLOCKS_A_JOB = 4


class Copy(NamedTuple):
    """Of a matrix as it is stored, so that one serves a forward pass and a gradient."""

    source: Addressing
    source_at: int
    blocks: Blocks
    at: int
    """In the scratch."""


@dataclass(frozen=True)
class Refresh(Op):
    """It counts as writing the view, so that those who read the copy wait for it."""

    view: View
    WRITTEN = ("view",)


class RefreshRoutine(NamedTuple):
    source: Addressing
    blocks: Blocks

    def template(self) -> str:
        return kernel_text("gpu_refresh.cl")

    def room(self, gpu: Gpu) -> int:
        return 0

    def constants(self, gpu: Gpu) -> dict[str, object]:
        source = self.source.covered(self.blocks.down * BLOCK, self.blocks.across * BLOCK)
        return {"SOURCE": source, "BLOCKS": self.blocks, "JOB_SIZE": _BLOCKS_A_JOB}


class Upkeep(NamedTuple):
    writers: list[int]
    """The places in the tick of the operations after which the copy must be refreshed."""
    opens: bool


class _Event(NamedTuple):
    place: int
    writes: bool
    lag: int


def stored(view: View) -> View:
    return View(view.matrix, view.rows, view.columns)


def upkeep(view: View, todo: Sequence[Op], readers: Iterable[int]) -> Upkeep:
    """`readers` are the places of those that read the copy."""
    events = [_Event(place, False, todo[place].lag) for place in readers]
    events += [_Event(place, True, op.lag) for place, op in enumerate(todo) if _writes_to(op, view)]
    # Each step has its own slot of a ring, and meets the operations in the order of their lags.
    is_ring = view.matrix.slots > 1
    events.sort(key=lambda event: (event.lag if is_ring else 0, event))
    sources, opens, last_write = set(), False, None
    for event in events:
        if event.writes:
            last_write = event
        elif last_write:
            sources.add(last_write.place)
        # At another lag, the writer may have run in an earlier launch.
        opens |= not last_write or last_write.lag != event.lag
    if opens and not is_ring:  # any writer may be the last to run, while the pipeline fills or drains
        sources = {event.place for event in events if event.writes}
    return Upkeep(sorted(sources), opens)


def refreshes_itself(op: Op, view: View) -> bool:
    """A convolution's gradient numbers its rows in an order of its own."""
    return isinstance(op, Matmul) and stored(op.out) == view and not op.a.matrix.window


def refresh_work(copy: Copy, node: Node | None, gpu: Gpu) -> Work:
    """With no node it refreshes every slot, for the opening."""
    call = Call(RefreshRoutine(copy.source, copy.blocks), (node,) if node else (), (copy.source_at, copy.at))
    jobs = ceil_div(copy.blocks.down * copy.blocks.across, _BLOCKS_A_JOB) * (1 if node else copy.blocks.slots)
    return Work([call], jobs, ENTRIES + _BLOCKS_A_JOB * BLOCK * BLOCK * (RUN + 2) * NANOSECONDS_A_BYTE)


def _writes_to(op: Op, view: View) -> bool:
    touches = (access for _, access in accesses(op, op.lag) if access.writes)
    return any(access.view.matrix is view.matrix and access.view.overlaps(view) for access in touches)
