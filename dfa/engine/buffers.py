"""The working memory of one schedule on one rank."""

from collections.abc import Hashable, Sequence

from dfa.devices.base import Device
from dfa.devices.memory import Arena, View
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
        """A block for each slice, so that each is one message. Layer -1 is the gathered inputs."""
        schedule = self.schedule
        widths = [piece.width for piece in schedule.placement.layers[layer]] if layer >= 0 else [schedule.network.inputs]
        return self._batch(("output", layer), widths, self._ring)

    def error(self) -> View:
        return self._batch("error", [self.schedule.network.outputs], self._ring)

    def slope(self, piece: Slice) -> View:
        return self._batch(("slope", piece), [piece.width], self.schedule.lag(piece.layer) + 1)

    def delta(self, piece: Slice) -> View:
        if piece.layer == self.schedule.network.last:
            return self.error().cut(None, piece.neurons)
        return self._panelled(("delta", piece), self.schedule.batch, piece.width, self.schedule.rule == "backprop")

    def passed_back(self, source: Slice, target: Slice) -> View:
        return self._batch(("back", source, target), [target.width], self._ring)

    def joined(self) -> View:
        """The output layer's slices, side by side."""
        return self._batch("joined", [self.schedule.network.outputs], 1)

    def gradient(self, piece: Slice) -> View:
        return self._panelled(("gradient", piece), self.schedule.network.layers[piece.layer].inputs + 1, piece.width, False)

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

    def _batch(self, key: Hashable, widths: Sequence[int], slots: int) -> View:
        if key not in self._views:
            self._views[key] = self._arena.tensor(self.schedule.batch, widths, slots)
        return self._views[key]

    def _table(self, key: Hashable, rows: int, width: int, slots: int) -> View:
        if key not in self._views:
            self._views[key] = self._arena.tensor(rows, [width], slots, strides=[width])
        return self._views[key]

    def _panelled(self, key: Hashable, rows: int, width: int, one_stride: bool) -> View:
        if key not in self._views:
            self._views[key] = self._device.panelled(self._arena, rows, width, one_stride)
        return self._views[key]
