"""A graph on a device, ready to be called with arrays."""

import threading
from collections.abc import Sequence

from dfa import passes
from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.config.settings import Settings
from dfa.devices import ops
from dfa.devices.choose import Demand, open_device
from dfa.devices.memory import Arena, View
from dfa.formulas.traced import Formulas
from dfa.graph import Node, strides
from dfa.lowering import Lowering, lowerable
from dfa.lowering.context import Context, Place
from dfa.lowering.memory import Memory, padded
from dfa.parallel.world import World
from dfa.passes.options import Options

_STAGES_IN_A_WAKING = 150
"""Each call wakes its threads, for 30 to 100 µs. On 2 cores a second thread broke even at 15 million multiply-adds."""
_EXPECTED_CALLS = 1000
"""Nobody says how often a function will run, and `auto` weighs that against a GPU's time to compile."""


class _Edges(Context):
    """A matrix for each argument and each result."""

    def __init__(self, nodes: Sequence[Node], memory: Memory, batch: int) -> None:
        self.batch, self.views = batch, dict[Node, View]()
        for node in dict.fromkeys(nodes):
            rows, columns = node.matrix_shape
            self.views[node] = memory.lasting(rows * batch if node.per_sample else rows, padded(columns))

    def argument(self, node: Node) -> Place:
        return Place(self.views[node], strides.in_order(node.size), node.per_sample)


class Compiled:
    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node], settings: Settings, batch: int = 0) -> None:
        """With a `batch`, the array of each per-sample node has that many along a first axis."""
        outputs, memory = lowerable(passes.optimised(outputs, Options())), Memory(Arena())
        edges = _Edges([*arguments, *outputs], memory, batch or 1)
        lowering = Lowering({"all": outputs}, edges, memory, {node: edges.views[node] for node in outputs})
        todo = lowering.ops("all", range(edges.batch))
        work = sum(op.a.shape[0] * op.a.shape[1] * op.b.shape[1] for op in todo if isinstance(op, ops.Matmul))
        demand = Demand(work / _STAGES_IN_A_WAKING, work * _EXPECTED_CALLS)
        device = self.device = open_device(World(), settings, Formulas(for_tensors=True), demand, print)
        machine.require_memory(memory.arena.size * device.dtype.itemsize, "the function")
        device.allocate(memory.arena)
        memory.write_constants(device)
        self._program = device.bind(todo, 1) if todo else None

        def host(node: Node) -> Array:
            view = edges.views[node]
            return device.strip(view, next(view.strips())).reshape(
                (batch, *node.shape) if node.per_sample else node.shape
            )

        self._arguments, self._outputs = list(map(host, arguments)), list(map(host, outputs))
        # A device with memory of its own copies these parts of the arena.
        self._pushed = [] if device.shares_memory else [edges.views[node].span() for node in arguments]
        self._pulled = [] if device.shares_memory else [edges.views[node].span() for node in outputs]
        self._turn = threading.Lock()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        with self._turn:
            for host, array in zip(self._arguments, arrays, strict=True):
                host[...] = array
            for span in self._pushed:
                self.device.push(span)
            if self._program:
                self._program(0, 1, 0, 1)
            for span in self._pulled:
                self.device.pull(span)
            return [host.copy() for host in self._outputs]
