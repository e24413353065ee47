"""The numbers that a rank keeps for its slices."""

from dataclasses import dataclass

from dfa.devices.base import Device
from dfa.devices.memory import Arena, View
from dfa.network import Slice
from dfa.parallel.schedule import Schedule


@dataclass(frozen=True)
class Parameters:
    """One slice's. Matrices are stored transposed, a column to a neuron, and the bias is the last row."""

    stacked: View
    state: tuple[View, ...]
    """The optimizer's, each laid out like `stacked`."""
    feedback: View | None

    @property
    def weight_rows(self) -> range:
        return self.stacked.rows[:-1]

    @property
    def bias_row(self) -> range:
        return self.stacked.rows[-1:]

    @property
    def weight(self) -> View:
        return self.stacked.cut(self.weight_rows)

    @property
    def bias(self) -> View:
        return self.stacked.cut(self.bias_row)

    def named(self) -> dict[str, View]:
        """The tensors of a model file."""
        return {"weight": self.weight, "bias": self.bias} | ({"feedback": self.feedback} if self.feedback else {})


def reserve(device: Device, arena: Arena, schedule: Schedule, piece: Slice) -> Parameters:
    network, inputs = schedule.network, schedule.network.layers[piece.layer].inputs
    panels = device.panels(inputs, piece.width, schedule.batch)
    copies = 1 + (device.formulas.states if schedule.rule else 0)
    stacked, *state = (arena.panelled(inputs + 1, panels) for _ in range(copies))
    has_feedback = schedule.rule == "dfa" and piece.layer < network.last
    return Parameters(stacked, tuple(state), arena.panelled(network.outputs, panels) if has_feedback else None)
