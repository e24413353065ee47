"""Sorts the threads' shares into stages, with a barrier between each two."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dfa.devices.hazards import Access, accesses
from dfa.devices.memory import Matrix
from dfa.devices.opencl.cpu_shares import CpuShape, Share, shares
from dfa.devices.ops import Exchange, Gather, GatherImages, Matmul, Op, Optimize, Role

Group = list[Share]
"""Of one operation, or of several matmuls that go through the same weights together."""


class _Touch(NamedTuple):
    access: Access
    thread: int

    def clashes(self, other: "_Touch") -> bool:
        has_own_copy = self.access.view.matrix.copies > 1 and self.thread != other.thread
        return not has_own_copy and self.access.clashes(other.access)


def stages(ops: Sequence[Op], shape: CpuShape) -> list[list[Group]]:
    """Each group goes to the earliest stage that its inputs allow.

    So the updates of small layers, which in DFA wait for nothing but the error, run beside those of the large ones.
    """
    groups = _groups(ops, shape)
    if shape.threads == 1:
        return [groups]
    result: list[list[Group]] = []
    history: dict[Matrix, list[tuple[_Touch, int]]] = defaultdict(list)
    floor, relayed = 0, dict[Matrix, int]()
    for group in groups:
        touches = [_Touch(access, thread) for thread, op in group for _, access in accesses(op, op.lag)]
        waits = [
            stage if old.thread == new.thread else stage + 1
            for new in touches
            for old, stage in history[new.access.view.matrix]
            if new.clashes(old)
        ]
        first = group[0][1]
        if isinstance(first, Exchange):  # mail keeps its place in the order
            floor = max(0, len(result) - 1, *waits)
        stage = max([floor, *waits])
        if isinstance(first, Matmul) and first.role >= Role.SHIFT and all(thread for thread, _ in group):
            # Thread 0 starts on one part of a relayed batch while the next is made.
            stage = relayed[first.out.matrix] = max(stage, relayed.get(first.out.matrix, -1) + 1)
        result += [[] for _ in range(stage + 1 - len(result))]
        result[stage].append(group)
        for touch in touches:
            history[touch.access.view.matrix].append((touch, stage))
    return result


def _groups(ops: Sequence[Op], shape: CpuShape) -> list[Group]:
    """Weights too large for the cache go through their δ, their step and the next forward pass a panel at a time."""
    gradients = [op for op in ops if isinstance(op, Matmul) and op.role == Role.GRADIENT]
    stepped = sum(len(view.rows) * len(view.columns) for op in gradients for view in op.writes())
    steps = any(isinstance(op.finish, Optimize) for op in gradients)
    overflows = steps and stepped > shape.profile.cached_weights * shape.threads
    groups: list[Group] = []
    members: list[Matmul] = []
    gathers_first = sorted(ops, key=lambda op: not isinstance(op, Gather | GatherImages))  # they would split a group
    for op in gathers_first:
        parts = shares(op, shape)
        if not (isinstance(op, Matmul) and len(parts) == len({strip.thread for strip in op.panelled.strips()})):
            members = []
            groups.append(parts)
        elif members and (overflows or op.role == Role.SHIFT) and all(_may_follow(each, op) for each in members):
            members.append(op)
            groups[-1] += parts
        else:
            members = [op]
            groups.append(parts)
    return groups


def _may_follow(first: Matmul, second: Matmul) -> bool:
    """Whether the second can do each block of the weights as soon as the first has."""
    layouts = [[(strip.columns, strip.thread) for strip in op.panelled.strips()] for op in (first, second)]
    if not first.weights or first.weights is not second.weights or layouts[0] != layouts[1]:
        return False
    is_bias = first.role == second.role == Role.GRADIENT and first.a.shape[0] == 1
    if first.role >= second.role and not is_bias:
        return False
    # A left-hand matrix is read whole for each panel, and a forward pass leaves partial sums in `out` from its start.
    needs_whole = any(second.a.matrix is view.matrix for view in first.writes())
    return not needs_whole and (
        second.role != Role.FORWARD or second.out.matrix not in (first.a.matrix, first.b.matrix)
    )
