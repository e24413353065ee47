"""When each stored node is worked out, and how long its memory must last."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum

from dfa.graph import SUMS_OVER_SAMPLES, Node, strides

UNSTORED = *strides.VIEWS, "columns", "patches"
"""These only look at another node's memory."""
EPILOGUES = "activated", "pooled", "folded", "scaled_product", "fused_step"
"""These do the matmul that is their first input, and store no sums."""
STEPS = "step", "fused_step", "assigned"


class Turn(Enum):
    """With which of a batch's micro-batches a node is worked out."""

    FIRST = "it is the same for all samples"
    EACH = "it belongs to the samples, or adds them up"
    LAST = "it needs a sum over the whole batch"


def stored_under(node: Node) -> Node:
    while node.primitive in UNSTORED:
        node = node.inputs[0]
    return node


def sources(node: Node) -> list[Node]:
    """The stored nodes that a stored node reads."""
    inputs = (*node.inputs[0].inputs, *node.inputs[1:]) if node.primitive in EPILOGUES else node.inputs
    return list(map(stored_under, inputs))


class Lifetimes:
    """A node belongs to the first phase that needs it. Phases are the tasks of a step, such as its forward pass."""

    def __init__(self, phases: Mapping[str, Sequence[Node]]) -> None:
        self.order: dict[str, list[Node]] = {}
        self.turn: dict[Node, Turn] = {}
        self.extras: dict[Node, dict[str, Node]] = defaultdict(dict)
        self._phase: dict[Node, str] = {}
        for phase, outputs in phases.items():
            self._add(phase, outputs)
        self.readers = Counter[Node]()
        self.crossing: set[Node] = set()
        """Read in a later phase, which may trail by some steps."""
        self.lasting = {stored_under(node) for outputs in phases.values() for node in outputs}
        """Needed for longer than one task."""
        for phase, nodes in self.order.items():
            for node in nodes:
                for source in sources(node):
                    self.readers[source] += 1
                    if self._phase[source] != phase:
                        self.crossing.add(source)
                    if self.turn[source] != self.turn[node] or source.primitive in SUMS_OVER_SAMPLES:
                        self.lasting.add(source)
        self.lasting |= self.crossing

    def _add(self, phase: str, outputs: Sequence[Node]) -> None:
        found, todo = set(), list(map(stored_under, outputs))
        while todo:
            if (node := todo.pop()) not in found and node not in self._phase:
                found.add(node)
                todo += sources(node)
        # Weights are stepped only once nothing else will read them.
        steps = [node for node in outputs if node.primitive in STEPS]
        self.order[phase] = []
        for node in [*sorted(found.difference(steps), key=lambda node: node.serial), *steps]:
            self._phase[node], self.turn[node] = phase, self._turn(node)
            if node.primitive == "extra":
                self._phase[node] = self._phase[node.inputs[0]]
                self.extras[node.inputs[0]][node.detail] = node
            elif node.inputs:
                self.order[phase].append(node)

    def _turn(self, node: Node) -> Turn:
        if node.per_sample or node.primitive in (*SUMS_OVER_SAMPLES, "fused_step"):
            return Turn.EACH
        is_late = node.primitive in STEPS or any(self.turn[source] != Turn.FIRST for source in sources(node))
        return Turn.LAST if is_late else Turn.FIRST
