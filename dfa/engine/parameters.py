"""The numbers that a rank keeps for its slices."""

from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.basics.parts import LINE, round_up
from dfa.devices.base import Device
from dfa.devices.memory import Arena, Panel, View
from dfa.formulas.rules import RULES
from dfa.network import Slice
from dfa.parallel.schedule import Schedule


class Trained(NamedTuple):
    values: View
    state: tuple[View, ...] = ()
    """The optimizer's, each laid out like the values."""

    def rows(self, rows: range) -> "Trained":
        return Trained(self.values.cut(rows), tuple(view.cut(rows) for view in self.state))


def tensor_names(rule: str | None) -> list[str]:
    """What a model file holds for each layer."""
    definition = RULES[rule or "frozen"]
    names = ["weight", "bias"]
    if definition.route == "direct":
        names.append("feedback")
    if definition.mirrored:
        names.append("backward")
    return names


def state_names(rule: str, states: int) -> list[str]:
    """What a checkpoint holds besides."""
    stepped = ["weight", "bias", "feedback"] if RULES[rule].learns_feedback else ["weight", "bias"]
    return [f"{name}.{i}" for name in stepped for i in range(states)]


def layout(device: Device, schedule: Schedule, piece: Slice) -> list[Panel]:
    """The panels of a slice's weights in training, and of all that has the same columns."""
    layer = schedule.network.layers[piece.layer]
    if schedule.relayed and piece.layer == 0:
        return device.relaying_panels(piece.width)
    return device.panels(layer.inputs, piece.width, schedule.batch * layer.positions)


class Parameters:
    """One slice's. Matrices are stored transposed, a column to a neuron, and the bias is the weights' last row."""

    def __init__(self, device: Device, arena: Arena, schedule: Schedule, piece: Slice) -> None:
        network, rule = schedule.network, RULES[schedule.rule or "frozen"]
        self._device, self._piece, self._network = device, piece, network
        layer = self._layer = network.layers[piece.layer]
        states = device.formulas.states if schedule.rule else 0

        def reserve(rows: int, panels: list[Panel], states: int) -> Trained:
            return Trained(arena.panelled(rows, panels), tuple(arena.panelled(rows, panels) for _ in range(states)))

        panels = (
            layout(device, schedule, piece)
            if schedule.rule
            else device.serving_panels(layer.inputs, piece.width, schedule.batch * layer.positions)
        )
        stacked = reserve(layer.inputs + 1, panels, states)
        self.weight, self.bias = stacked.rows(range(layer.inputs)), stacked.rows(range(layer.inputs, layer.inputs + 1))
        self.backward = reserve(layer.inputs, panels, 0) if rule.mirrored and piece.layer else None
        self.feedback = None
        if rule.route == "direct" and piece.layer < network.last:
            if layer.window:  # a column for each channel of each pooled pixel
                panels = device.panels(network.outputs, layer.kept * round_up(piece.width, LINE), schedule.batch)
            self.feedback = reserve(network.outputs, panels, states * rule.learns_feedback)

    def fetch(self, name: str, part: Slice) -> Array:
        """Some neurons' rows of a tensor, as a file has them."""
        view, columns = self._locate(name, part)
        if self._by_pixel(name):
            values = self._pixels(view)[:, :, columns.start : columns.stop].T
        else:
            values = self._device.read(view.cut(None, columns)).T
        return values.reshape(part.width, *(self._network.tensor_shape(name, part.layer) or ())[1:])

    def load(self, name: str, part: Slice, values: Array) -> None:
        view, columns = self._locate(name, part)
        if self._by_pixel(name):
            whole = self._pixels(view)
            whole[:, :, columns.start : columns.stop] = values.reshape(part.width, self._layer.kept, -1).T
            self._device.write(view, whole.reshape(view.shape))
        else:
            self._device.write(view.cut(None, columns), np.reshape(values, (part.width, -1)).T)

    def _locate(self, name: str, part: Slice) -> tuple[View, range]:
        kind, _, state = name.partition(".")
        trained: Trained = getattr(self, kind)
        return trained.state[int(state)] if state else trained.values, range(
            part.start - self._piece.start, part.stop - self._piece.start
        )

    def _by_pixel(self, name: str) -> bool:
        return name.startswith("feedback") and self._layer.window is not None

    def _pixels(self, view: View) -> Array:
        return self._device.read(view).reshape(self._network.outputs, self._layer.kept, -1)
