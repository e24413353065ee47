"""A graph on a device, ready to be called with arrays."""

import threading
from collections.abc import Mapping, Sequence

from dfa import graph, passes
from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.config.settings import Settings
from dfa.devices.choose import Demand, open_device
from dfa.devices.memory import Arena, View
from dfa.formulas.traced import Formulas
from dfa.graph import Node, strides
from dfa.graph.rewriting import beneath
from dfa.lowering import Lowering, lowerable
from dfa.lowering.context import Context, Place
from dfa.lowering.memory import Memory, padded
from dfa.parallel.world import World
from dfa.passes.options import Options
from dfa.tensor.carried import Carried

_STAGES_IN_A_WAKING = 150
"""Each call wakes its threads, for 30 to 100 µs. On 2 cores a second thread broke even at 15 million multiply-adds."""
_EXPECTED_CALLS = 1000
"""Nobody says how often a function will run, and `auto` weighs that against a GPU's time to compile."""


class _Arguments(Context):
    def __init__(self, views: Mapping[Node, View], batch: int) -> None:
        self._views, self.batch = views, batch

    def argument(self, node: Node) -> Place:
        return Place(self._views[node], strides.in_order(node.size), node.per_sample)


class Compiled:
    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node], settings: Settings, batch: int = 1) -> None:
        """The array of a per-sample node has the `batch` along a first axis."""
        outputs = passes.optimised(outputs, Options())
        device = self.device = open_device(
            World(), settings, Formulas(trains=False, images=True, for_tensors=True), _demand(outputs), print
        )
        outputs, memory = lowerable(outputs, device.largest_head), Memory(Arena(), device.spare_numbers)
        can_carry = device.shares_memory and not any(node.per_sample for node in arguments)
        self._carried, views = Carried(arguments, outputs if can_carry else [], memory.arena), dict[Node, View]()
        for pair in self._carried.pairs:
            given, result = arguments[pair.argument], outputs[pair.result]
            is_shared = list(map(beneath, outputs)).count(beneath(result)) > 1
            if beneath(result).primitive != "elementwise" or is_shared:  # other operations write padded rows
                result = outputs[pair.result] = graph.elementwise("copy", result)
            views[given], views[result] = Carried.view(pair, given, False), Carried.view(pair, result, True)
        copied_in = {place: node for place, node in enumerate(arguments) if node not in views}
        copied_out = {place: node for place, node in enumerate(outputs) if node not in views or node in arguments}
        destinations = {node: views[node] for node in outputs if node not in copied_out.values()}
        views |= {node: _reserve(memory, node, batch) for node in copied_in.values()}
        destinations |= {node: _reserve(memory, node, batch) for node in dict.fromkeys(copied_out.values())}
        todo = Lowering({"all": outputs}, _Arguments(views, batch), memory, destinations).ops("all", range(batch))
        machine.require_memory(memory.arena.size * device.dtype.itemsize, "the function")
        device.allocate(memory.arena)
        memory.write_constants(device)
        self._program = device.bind(todo, 1) if todo else None

        def host(node: Node, view: View) -> Array:
            return device.strip(view, next(view.strips())).reshape(
                (batch, *node.shape) if node.per_sample else node.shape
            )

        self._copied_in = [(place, host(node, views[node])) for place, node in copied_in.items()]
        self._copied_out = [host(node, destinations[node]) for node in copied_out.values()]
        # A device with memory of its own copies these parts of the arena.
        self._pushed = [] if device.shares_memory else [view.span() for view in views.values()]
        self._pulled = [] if device.shares_memory else [view.span() for view in destinations.values()]
        self._lock = threading.Lock()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        device, carried = self.device, self._carried
        with self._lock:
            step = carried.take_in(arrays, device.host) if carried.pairs else 0
            for place, host in self._copied_in:
                host[...] = arrays[place]
            for span in self._pushed:
                device.push(span)
            if self._program:
                self._program(step, step + 1, step, step + 1)
            for span in self._pulled:
                device.pull(span)
            results = [host.copy() for host in self._copied_out]
            if carried.pairs:
                for pair, result in zip(carried.pairs, carried.give_out(step, device.host), strict=True):
                    results.insert(pair.result, result)
            return results


def _reserve(memory: Memory, node: Node, batch: int) -> View:
    rows, columns = node.matrix_shape
    return memory.lasting(rows * batch if node.per_sample else rows, padded(columns))


def _demand(outputs: Sequence[Node]) -> Demand:
    work = sum(node.size * node.inputs[0].shape[2] for node in graph.ordered(outputs) if node.primitive == "contract")
    return Demand(work / _STAGES_IN_A_WAKING, work * _EXPECTED_CALLS)
