"""The working memory of one schedule on one rank."""

from collections.abc import Hashable, Sequence

from dfa.devices.base import Device
from dfa.devices.memory import Arena, Panel, View, row_stride
from dfa.network import Slice
from dfa.parallel.actions import ring_slots
from dfa.parallel.schedule import Schedule, Value


class Buffers:
    """A buffer is reserved when first asked for, so a rank has only those that its tasks touch."""

    def __init__(self, schedule: Schedule, rank: int, device: Device, arena: Arena, steps: int) -> None:
        """`steps` is the most in one pass over the data."""
        self.schedule, self._device, self._arena, self._steps = schedule, device, arena, steps
        self._ring = ring_slots(schedule, rank)
        self._views: dict[Hashable, View] = {}
        self.rates: set[float] = set()
        """The learning rates that have a table of factors."""

    def has(self, name: str) -> bool:
        return name in self._views

    def output(self, layer: int) -> View:
        """A block for each slice, so that each is one message."""
        return self._batch(
            ("output", layer), [piece.width for piece in self.schedule.placement.layers[layer]], self._ring
        )

    def input(self, piece: Slice) -> View:
        """The output of the layer below, or the gathered samples."""
        if piece.layer:
            return self.output(piece.layer - 1)
        batch, inputs = self.schedule.batch, self.schedule.network.inputs
        copies = self._device.input_copies(inputs, piece.width, batch)
        return self._reserved("input", batch, [Panel(inputs, row_stride(inputs))], self._ring, copies)

    def error(self) -> View:
        return self._batch("error", [self.schedule.network.outputs], self._ring)

    def delta(self, piece: Slice) -> View:
        """δa. In a hidden layer the forward pass leaves f'(a) here, and the feedback multiplies it in place."""
        schedule = self.schedule
        if piece.layer == schedule.network.last:
            return self.error().cut(None, piece.neurons)
        panels = self._panels(piece)
        if schedule.rule == "backprop":  # there it is also a left-hand matrix, whose blocks must share a stride
            panels = [panel._replace(stride=max(each.stride for each in panels)) for panel in panels]
        return self._reserved(("delta", piece), schedule.batch, panels, schedule.lag(piece.layer) + 1)

    def passed_back(self, source: Slice, target: Slice) -> View:
        return self._batch(("back", source, target), [target.width], self._ring)

    def joined(self) -> View:
        """The output layer's slices, side by side."""
        return self._batch("joined", [self.schedule.network.outputs], 1)

    def gradient(self, piece: Slice) -> View:
        return self._reserved(
            ("gradient", piece), self.schedule.network.layers[piece.layer].inputs + 1, self._panels(piece), 1
        )

    def ones(self) -> View:
        """The input that a bias multiplies."""
        return self._table("ones", self.schedule.batch, 1, 1)

    def scaling(self) -> View:
        return self._table("scaling", 2, self.schedule.network.inputs, 1)

    def factors(self, rate: float) -> View:
        self.rates.add(rate)
        return self._table(("factors", rate), 1, max(1, len(self._device.formulas.factors.outputs)), self._steps)

    def scores(self) -> View:
        return self._table("scores", self.schedule.batch, 2, self._steps)

    def predictions(self) -> View:
        return self._table("predictions", self.schedule.batch, self.schedule.network.outputs, self._steps)

    def place_of(self, value: Value) -> View:
        rows = self.schedule.micro_rows[value.micro]
        if value.source is None:
            return self.error().cut(rows)
        if value.target is None:
            return self.output(value.source.layer).cut(rows, value.source.neurons)
        return self.passed_back(value.source, value.target).cut(rows)

    def _panels(self, piece: Slice) -> list[Panel]:
        return self._device.panels(self.schedule.network.layers[piece.layer].inputs, piece.width, self.schedule.batch)

    def _batch(self, key: Hashable, widths: Sequence[int], slots: int) -> View:
        return self._reserved(
            key, self.schedule.batch, [Panel(width, row_stride(max(widths))) for width in widths], slots
        )

    def _table(self, key: Hashable, rows: int, width: int, slots: int) -> View:
        return self._reserved(key, rows, [Panel(width, width)], slots)

    def _reserved(self, key: Hashable, rows: int, panels: Sequence[Panel], slots: int, copies: int = 1) -> View:
        if key not in self._views:
            self._views[key] = self._arena.panelled(rows, panels, slots, copies)
        return self._views[key]
