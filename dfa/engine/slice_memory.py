"""Tells the lowering where the arguments of a slice's graph lie."""

from collections.abc import Sequence

from dfa.devices.memory import Panel, View
from dfa.devices.ops import Optimize
from dfa.engine.buffers import Buffers
from dfa.engine.learning import Learning
from dfa.engine.parameters import Parameters
from dfa.graph import Node, strides
from dfa.lowering.context import Context, Place
from dfa.network import Slice
from dfa.rules.local import READOUT


class SliceMemory(Context):
    def __init__(
        self,
        piece: Slice,
        buffers: Buffers,
        parameters: Parameters,
        learning: Learning,
        inputs: View,
        slopes_below: Sequence[View | None],
    ) -> None:
        self._piece, self._buffers, self._parameters, self._learning = piece, buffers, parameters, learning
        self._inputs, self._slopes_below = inputs, slopes_below
        self.batch, self.slots = buffers.schedule.batch, buffers.schedule.lag(piece.layer) + 1

    @property
    def micro_batches(self) -> list[range]:
        return self._buffers.schedule.micro_rows

    def argument(self, node: Node) -> Place:
        place = Place(self._stored(*node.detail), strides.in_order(node.size), node.per_sample)
        if node.detail.kind == "key":
            return place._replace(per_sample=False)
        if node.detail.kind == "input":
            frame = self._buffers.schedule.network.layers[self._piece.layer].input_frame
            return place._replace(frame=frame, scaling=None if self._inputs.matrix.copies else self._buffers.scaling())
        return place

    def panels(self, width: int) -> list[Panel]:
        return self._parameters.panels(width)

    def optimizer(self, parameter: Node) -> Optimize:
        name, learning = parameter.detail.which or "feedback", self._learning
        rate = learning.rates[-1 if name == READOUT else self._piece.layer]
        rate *= learning.feedback_rate if name == "feedback" else 1
        trained = self._parameters.tensors[name]
        return Optimize(trained.state, self._buffers.factors(rate, 0.0 if trained.is_vector else learning.decay))

    def images_at_once(self, numbers: int) -> int:
        return self._buffers.device.images_at_once(numbers)

    def _stored(self, kind: str, which: str | int) -> View:
        buffers, piece = self._buffers, self._piece
        match kind, which:
            case "input", _:
                return self._inputs
            case "parameter" | "feedback", str(name):
                return self._parameters.tensors[name or kind].values
            case "error" | "signal", _:
                return self._error(kind == "signal")
            case "from above", int(index):
                return buffers.passed_back(buffers.schedule.placement.layers[piece.layer + 1][index], piece)
            case "slope below", int(index) if slope := self._slopes_below[index]:
                return slope
            case "total", str(name):
                return buffers.shared(kind, piece, name)
            case "key", _:
                return buffers.keys()
            case "late offsets", _:
                return buffers.late_offsets()
        raise AssertionError(f"nothing is called {kind} {which}")

    def _error(self, signal: bool) -> View:
        """A rule's own signal lies beside the error."""
        network = self._buffers.schedule.network
        if self._piece.layer == network.last:
            return self._buffers.error().cut(None, self._piece.neurons)
        if network.has_head:
            return self._buffers.hidden_error()
        first = network.outputs if signal and self._buffers.schedule.rules[self._piece.layer].signal else 0
        return self._buffers.error().cut(None, range(first, first + network.outputs))
