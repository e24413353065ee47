"""What a GPU's plan is made of: stages of work, whose jobs call routines."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

from dfa.devices.opencl.gpu_stages import Node
from dfa.devices.opencl.gpu_tiles import Gpu


class Routine(Hashable, Protocol):
    """A kernel file, compiled with one set of constants. Equal routines are compiled once."""

    def template(self) -> str: ...

    def constants(self, gpu: Gpu) -> Mapping[str, object]: ...

    def room(self, gpu: Gpu) -> int:
        """The runs of local memory that it uses."""


class Call(NamedTuple):
    routine: Routine
    nodes: tuple[Node, ...]
    """The operations that it does. They all have one lag."""
    offsets: tuple[int, ...]
    """Where its matrices begin, in the order of the routine's parameters."""
    job_offset: int = 0
    """Tiles are numbered down the rows first, so a chain reaches those to the right by adding multiples of its jobs."""
    waits: bool = False


class Work(NamedTuple):
    """Jobs of one kind. Each makes the same calls, with its own number."""

    calls: list[Call]
    jobs: int
    time: float
    """Of one job, in nanoseconds."""


class Plan(NamedTuple):
    stages: list[list[Work]]
    """Work-groups take a stage's jobs in turn, the longest first."""
    opening: list[Work]
    """Done once, at the start of a launch."""
    scratch: int
    """Numbers of room for partial sums and rounded copies."""

    @property
    def calls(self) -> list[Call]:
        return [call for stage in [self.opening, *self.stages] for work in stage for call in work.calls]

    @property
    def lead_ticks(self) -> int:
        """How many ticks before a launch's first its work begins."""
        return max((node.ahead for call in self.calls for node in call.nodes), default=0)
