"""Sorts a tick's operations into stages, between which all of a GPU's work-groups meet.

A meeting costs more than a small layer. So where operations treat each row apart, as a forward pass does, they
form a chain: one work-group takes a few rows through all of them, within one stage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dfa.devices.hazards import Access, accesses
from dfa.devices.memory import Matrix, View
from dfa.devices.ops import Elementwise, Gather, GatherImages, Matmul, Op, Reduce, Score


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    chained_rows: int = 0
    """Its rows, if it may be a link of a chain."""
    split: bool = False
    """Whether it takes two stages: one for partial sums, and one to add them."""
    ahead: int = 0
    """1 if it does the next tick's work, at the end of this one."""
    number: int = 0
    """Its place in the tick."""
    readers: frozenset[int] | None = None
    """The numbers of all that read its result, if nothing beyond this tick can."""


class Link(NamedTuple):
    node: Node
    waits: bool
    """Whether it needs the work-group to have finished the links before it."""


Chain = list[Link]
"""An operation on its own is a chain of one."""


class _Touch(NamedTuple):
    node: Node
    access: Access
    by_rows: bool
    """Whether each of the operation's rows touches only the same row of the view."""

    def chains_to(self, other: _Touch) -> bool:
        return self.by_rows and other.by_rows and self.access.view.rows == other.access.view.rows


def with_readers(nodes: Sequence[Node]) -> list[Node]:
    """Numbers them, and finds who touches each result that is in a temporary matrix, until its place is used again."""
    latest: dict[Matrix, dict[View, int]] = defaultdict(dict)
    readers: dict[int, set[int]] = {}
    for number, node in enumerate(nodes):
        made = node.op.out if isinstance(node.op, Elementwise | Reduce) else None
        for _, (view, _, writes) in accesses(node.op, node.op.lag):
            for written, writer in latest[view.matrix].items():
                if view.overlaps(written) and not (writes and made):  # other writers may read it in place
                    readers[writer].add(number)
        if made and made.matrix.temporary:
            latest[made.matrix][made], readers[number] = number, set()
    return [
        replace(node, number=number, readers=frozenset(readers[number]) if number in readers else None)
        for number, node in enumerate(nodes)
    ]


def stages(nodes: Sequence[Node]) -> list[list[Chain]]:
    """Each operation goes to the earliest stage that its inputs allow."""
    ends: dict[Node, int] = {}
    result: list[list[Chain]] = []
    for node, clashes in _with_clashes(_rotated(nodes)):
        stage = max((ends[old.node] + (0 if new.chains_to(old) else 1) for old, new in clashes), default=0)
        if node.ahead:
            stage = max(stage, len(result) - 1)
        ends[node] = stage + 1 if node.split else stage
        result += [[] for _ in range(ends[node] + 1 - len(result))]
        result[stage] = _joined(result[stage], node, {old.node for old, _ in clashes})
    return result


def _joined(chains: list[Chain], node: Node, needed: set[Node]) -> list[Chain]:
    """Puts a node at the end of the chains that it needs, which become one."""
    apart: list[Chain] = []
    joined: Chain = []
    for chain in chains:
        if any(link.node in needed for link in chain):
            joined += chain
        else:
            apart.append(chain)
    last_wait = max((index for index, link in enumerate(joined) if link.waits), default=0)
    waits = any(link.node in needed for link in joined[last_wait:])
    return [*apart, [*joined, Link(node, waits)]]


def _rotated(nodes: Sequence[Node]) -> list[Node]:
    """Moves some of a lone rank's first operations to the end of the tick before, beside the scoring.

    The product with B joins the score's chain there, and the next batch is gathered by work-groups that would idle.
    An operation that needs nothing from its own tick can move without changing any result.
    """
    if not any(isinstance(node.op, Score) for node in nodes):
        return list(nodes)
    staying, moving = [], []
    for node, clashes in _with_clashes(nodes):
        op = node.op
        has_spare_slot = isinstance(op, Gather | GatherImages) and op.out.matrix.slots > 1
        if not clashes and (has_spare_slot or (node.chained_rows and op.lag == 1)):
            moving.append(replace(node, ahead=1))
        else:
            staying.append(node)
    return staying + moving


def _with_clashes(nodes: Sequence[Node]) -> Iterator[tuple[Node, list[tuple[_Touch, _Touch]]]]:
    """Each node, with each pair of an earlier node's touch and its own that must keep their order."""
    history: dict[Matrix, list[_Touch]] = defaultdict(list)
    for node in nodes:
        touches = _touches(node)
        pairs = ((old, new) for new in touches for old in history[new.access.view.matrix])
        yield node, [(old, new) for old, new in pairs if new.access.clashes(old.access)]
        for touch in touches:
            history[touch.access.view.matrix].append(touch)


def _touches(node: Node) -> list[_Touch]:
    op, touches = node.op, []
    for view, access in accesses(op, op.lag - node.ahead):
        read_whole = view.shared or view.matrix.base or (isinstance(op, Matmul) and view is op.b)
        touches.append(_Touch(node, access, len(view.rows) == node.chained_rows and not read_whole))
    return touches
