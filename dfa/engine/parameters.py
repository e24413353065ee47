"""The numbers that a rank keeps for its slices."""

import math
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.devices.base import Device
from dfa.devices.memory import Arena, Panel, View
from dfa.network import Network, Slice, mirror_name
from dfa.network.block import stored_shape, weights_in
from dfa.parallel.schedule import Schedule
from dfa.rules import Rules
from dfa.rules.arrivals import feedback_columns
from dfa.rules.local import READOUT


class Stored(NamedTuple):
    values: View
    state: tuple[View, ...]
    """The optimizer's, each laid out like the values."""
    transposed: bool
    """Whether a file has it column by column."""
    is_vector: bool = False

    def rows(self, rows: range) -> "Stored":
        return self._replace(values=self.values.cut(rows), state=tuple(view.cut(rows) for view in self.state))


def tensor_names(network: Network, rule: str | None) -> list[str]:
    """What a model file holds for each layer that has one. What one layer's rule needs, all layers keep."""
    rules, names = Rules(rule or "frozen"), network.parameter_names()
    if "direct" in rules.routes:
        names.append("feedback")
    if "local" in rules.routes:
        names.append(READOUT)
    return names + network.mirror_names() if rules.mirrored else names


def state_names(network: Network, rule: str, states: int) -> list[str]:
    """What a checkpoint holds besides."""
    rules, stepped = Rules(rule), network.parameter_names()
    if rules.learns_feedback:
        stepped.append("feedback")
    if "local" in rules.routes:
        stepped.append(READOUT)
    return [f"{name}.{i}" for name in stepped for i in range(states)]


class Parameters:
    """One slice's. All that have the same number of columns share one layout, so that one matmul can use them."""

    def __init__(self, device: Device, arena: Arena, schedule: Schedule, piece: Slice) -> None:
        self._device, self._arena, self._schedule, self._piece = device, arena, schedule, piece
        network, rules = schedule.network, schedule.rules
        block = self._block = network.layers[piece.layer]
        states, weights = device.formulas.states if schedule.rule else 0, weights_in(block, piece.width)
        self._panels: dict[int, list[Panel]] = {}
        for each in sorted(weights.values(), key=lambda each: each.terms):  # the largest decides
            self._panels[each.columns] = self._fastest(each.terms, each.columns, schedule.batch * each.positions)

        self.tensors: dict[str, Stored] = {}
        spare_rows: dict[int, Stored] = {}
        shapes = block.parameters(piece.width)
        for name in sorted(shapes, key=lambda name: name not in weights):
            rows, columns = stored_shape(block, piece.width, name)
            if name in weights:  # a bias lies in the row below its weights
                stacked = self._reserve(rows + 1, columns, states, weights[name].transposed)
                stored, spare_rows[columns] = stacked.rows(range(rows)), stacked.rows(range(rows, rows + 1))
            else:
                spare = spare_rows.pop(columns, None) if rows == 1 else None
                stored = spare._replace(transposed=False) if spare else self._reserve(rows, columns, states, False)
            self.tensors[name] = stored._replace(is_vector=len(shapes[name]) == 1)
        for name in block.matrices() if rules.mirrored and piece.layer else ():
            values, _, transposed, _ = self.tensors[name]
            self.tensors[mirror_name(name)] = self._reserve(*values.shape, 0, transposed)
        self._pixels_in_feedback, self._errors = math.prod(network.feedback_image(piece.layer)), network.error_shape[-1]
        if "direct" in rules.routes and piece.layer < network.last:
            columns = feedback_columns(self._pixels_in_feedback, piece.width)
            self._panels.setdefault(columns, device.panels(self._errors, columns, schedule.batch * network.positions))
            self.tensors["feedback"] = self._reserve(
                self._errors, columns, states if rules.learns_feedback else 0, True
            )
        if "local" in rules.routes and (shape := network.tensor_shape(READOUT, piece.layer)):
            self.tensors[READOUT] = self._reserve(shape[1], shape[0], states, True)

    def panels(self, width: int) -> list[Panel]:
        if width not in self._panels:
            self._panels[width] = self._device.panels(1, width, self._schedule.batch)
        return self._panels[width]

    def fetch(self, name: str, part: Slice) -> Array:
        """Some rows of a tensor, as a file has them."""
        view, transposed, columns = self._locate(name, part)
        if self._by_pixel(name):
            values = self._pixels(view)[:, :, columns.start : columns.stop]
        else:
            values = self._device.read(view.cut(None, columns))
        shape = self._schedule.network.tensor_shape(name, part.layer) or ()
        return (values.T if transposed else values).reshape(part.width, *shape[1:])

    def load(self, name: str, part: Slice, values: Array) -> None:
        view, transposed, columns = self._locate(name, part)
        if self._by_pixel(name):
            whole = self._pixels(view)
            whole[:, :, columns.start : columns.stop] = values.reshape(part.width, self._block.pixels, -1).T
            self._device.write(view, whole.reshape(view.shape))
        else:
            matrix = np.reshape(values, (len(columns), -1)).T if transposed else np.reshape(values, (-1, len(columns)))
            self._device.write(view.cut(None, columns), matrix)

    def _fastest(self, inputs: int, width: int, rows: int) -> list[Panel]:
        if not self._schedule.rule:
            return self._device.serving_panels(inputs, width, rows)
        return self._device.panels(inputs, width, rows)

    def _reserve(self, rows: int, columns: int, states: int, transposed: bool) -> Stored:
        values, *state = (self._arena.panelled(rows, self.panels(columns)) for _ in range(1 + states))
        return Stored(values, tuple(state), transposed)

    def _locate(self, name: str, part: Slice) -> tuple[View, bool, range]:
        """A block that cannot be sliced is always handled whole."""
        kind, _, state = name.partition(".")
        stored, first = self.tensors[kind], self._piece.start
        view = stored.state[int(state)] if state else stored.values
        by_neuron = self._schedule.network.is_by_neuron(kind, part.layer) or kind == "feedback"
        columns = range(part.start - first, part.stop - first) if by_neuron else range(len(view.columns))
        return view, stored.transposed, columns

    def _by_pixel(self, name: str) -> bool:
        return name.partition(".")[0] == "feedback" and self._pixels_in_feedback > 1

    def _pixels(self, view: View) -> Array:
        return self._device.read(view).reshape(self._errors, self._block.pixels, -1)
