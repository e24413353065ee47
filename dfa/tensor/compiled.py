"""A graph on a device, ready to be called with arrays."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.config.settings import Settings
from dfa.devices import ops
from dfa.devices.choose import Demand, open_device
from dfa.devices.memory import View
from dfa.formulas.traced import Formulas
from dfa.parallel.world import World
from dfa.tensor.graph import Node, Shape
from dfa.tensor.layout import Place, matrix_shape
from dfa.tensor.lowering import Lowering

_STAGES_IN_A_WAKING = 150
"""Each call wakes its threads, for 30 to 100 µs. On 2 cores a second thread broke even at 15 million multiply-adds."""
_EXPECTED_CALLS = 1000
"""Nobody says how often a function will run, and `auto` weighs that against a GPU's time to compile."""


class Compiled:
    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node], settings: Settings) -> None:
        lowering = Lowering(arguments, outputs)
        work = [op.a.shape[0] * op.a.shape[1] * op.b.shape[1] for op in lowering.ops if isinstance(op, ops.Matmul)]
        demand = Demand(sum(work) / _STAGES_IN_A_WAKING, sum(work) * _EXPECTED_CALLS)
        device = self.device = open_device(World(), settings, Formulas(for_tensors=True), demand, print)
        machine.require_memory(lowering.memory.arena.size * device.dtype.itemsize, "the function")
        device.allocate(lowering.memory.arena)
        for view, values in lowering.memory.constants.items():
            device.write(view, values)
        self._program = device.bind(lowering.ops, 1) if lowering.ops else None
        self._arguments = [
            self._host(view, node.shape) for view, node in zip(lowering.arguments, arguments, strict=True)
        ]
        self._outputs = [self._reader(place) for place in lowering.outputs]
        # A device with memory of its own copies these parts of the arena.
        self._pushed = [] if device.shares_memory else [view.span() for view in lowering.arguments]
        self._pulled = [] if device.shares_memory else [place.stored.span() for place in lowering.outputs]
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
            return [read() for read in self._outputs]

    def _host(self, view: View, shape: Shape) -> Array:
        """The host's memory for a matrix, in a shape that has the same last axis."""
        return self.device.strip(view, next(view.strips())).reshape(shape)

    def _reader(self, place: Place) -> Callable[[], Array]:
        stored, entries = place
        if place.is_stored_as(entries.reshape(matrix_shape(entries.shape))):
            return self._host(stored, entries.shape).copy
        matrix = self._host(stored, stored.shape)
        return lambda: np.asarray(matrix.take(entries))
