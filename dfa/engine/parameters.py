"""The numbers that a rank keeps for its slices."""

from dataclasses import dataclass

from dfa.devices.base import Device
from dfa.devices.memory import Arena, View
from dfa.network import Network, Slice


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


def reserve(device: Device, arena: Arena, network: Network, piece: Slice, rule: str | None) -> Parameters:
    layer = network.layers[piece.layer]
    copies = 1 + (device.formulas.states if rule else 0)
    stacked, *state = (device.panelled(arena, layer.inputs + 1, piece.width) for _ in range(copies))
    has_feedback = rule == "dfa" and piece.layer < network.last
    feedback = device.panelled(arena, network.outputs, piece.width) if has_feedback else None
    return Parameters(stacked, tuple(state), feedback)
