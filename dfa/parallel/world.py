"""The ranks of a job. This class is the job of one process, which needs no MPI."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, NoReturn, TypeVar

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.errors import DfaError, SharedError, explain
from dfa.parallel.launcher import under_launcher

T = TypeVar("T")


class Route(NamedTuple):
    """Where a buffer goes. All ranks on the route name the same source, destinations and tag."""

    buffer: Array
    source: int
    destinations: Sequence[int]
    tag: int


class Batch(NamedTuple):
    """Transfers that start or end together."""

    start: Callable[[], object]
    wait: Callable[[], object]


class World:
    size = 1
    polls = False
    """Whether messages keep moving while it is `computing`."""
    sole_run = False
    """Whether the process will end after one run, so that nothing need be kept in reserve for another."""

    def __init__(self, rank: int = 0) -> None:
        """A lone process can take another `rank`, to rehearse that rank's work."""
        self.rank = rank
        own = machine.usable_cores()
        nodes = dict(self.gather_all((rank, (self._node_name(), own))))
        self.nodes = [name for name, _ in nodes.values()]
        """Each rank's host."""
        self.neighbours = [other for other, (name, _) in nodes.items() if name == nodes[rank][0]]
        """The ranks on this host."""
        self.node_cores = int(
            min(len(frozenset().union(*(nodes[r][1] for r in self.neighbours))), machine.core_quota())
        )
        self.spans_hosts = len(self.neighbours) < self.size
        self.crowded = len(self.neighbours) > self.node_cores
        self.own_cores = max(1, min(len(own), self.node_cores // len(self.neighbours)))

    def _node_name(self) -> str:
        return ""

    def gather_all(self, item: T) -> list[T]:
        """Everyone's item. For small objects only."""
        return [item]

    def rest(self) -> None:
        """A barrier at which ranks sleep, leaving the cores to those still working."""

    def attempt(self, work: Callable[[], T], ranks: Sequence[int] | None = None) -> T:
        """Runs work that involves no other rank. If it fails anywhere, every rank raises the same error.

        The result is None on ranks outside `ranks`.
        """
        result: Any = None
        problem = None
        try:
            result = work() if ranks is None or self.rank in ranks else None
        except (DfaError, OSError, MemoryError) as error:
            problem = explain(error)
        self.rest()
        problems = self.gather_all(problem)
        if first := next(filter(None, problems), None):
            everywhere = problems.count(first) == len(ranks or problems)
            raise SharedError(first if everywhere else f"rank {problems.index(first)}: {first}")
        return result  # type: ignore[no-any-return]

    def from_root(self, work: Callable[[], T]) -> T:
        """Runs work on rank 0, and gives everyone the small result."""
        return self.gather_all(self.attempt(work, [0]))[0]

    def largest(self, numbers: Array) -> Array:
        """The elementwise maximum over ranks."""
        return numbers

    def move(self, array: Array | None, source: int, destination: int) -> Array | None:
        """Takes an array from one rank to another, where it is returned. Other ranks get None at once."""
        return array

    def spread(self, array: Array | None, ranks: Sequence[int]) -> Array | None:
        """Gives rank 0's array to `ranks`, as one read-only copy for each host."""
        return array

    def shared_zeros(self, size: int) -> Array | None:
        """Bytes that a host's ranks can all read and write, if every host has the room."""
        return None

    def connect(self, route: Route) -> object:
        """A transfer that can be repeated."""
        raise AssertionError("one rank has nobody to talk to")

    def batch(self, transfers: Sequence[Any]) -> Batch:
        raise AssertionError("one rank has nobody to talk to")

    def computing(self) -> AbstractContextManager[None]:
        """For a time in which this thread makes no MPI call. Messages between hosts keep moving meanwhile."""
        return nullcontext()

    def release(self) -> None:
        """Frees all transfers and shared memory. Every rank must call it."""

    def abort(self) -> NoReturn:
        raise SystemExit(1)


@cache
def join_world() -> World:
    if not under_launcher():
        return World()
    from dfa.parallel.comm import MpiWorld

    return MpiWorld()
