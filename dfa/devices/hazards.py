"""Which operations must keep their order, because one writes what the other touches."""

from collections.abc import Iterator
from typing import NamedTuple

from dfa.devices.memory import View
from dfa.devices.ops import Op


class Access(NamedTuple):
    view: View
    slot: int
    writes: bool

    def clashes(self, other: "Access") -> bool:
        """For accesses to one matrix."""
        return (self.writes or other.writes) and self.slot == other.slot and self.view.overlaps(other.view)


def accesses(op: Op, lag: int) -> Iterator[tuple[View, Access]]:
    """For each of its views. One that shows a matrix in another shape counts as all of that matrix."""
    for views, writes in (op.reads(), False), (op.writes(), True):
        for view in views:
            yield view, Access(view.matrix.base.whole if view.matrix.base else view, lag % view.matrix.slots, writes)
