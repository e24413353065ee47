"""The working memory of one schedule on one rank."""

import math
from collections.abc import Callable, Hashable, Sequence

from dfa.basics.parts import LINE, round_up, row_stride
from dfa.devices.base import Device
from dfa.devices.memory import Arena, Matrix, Panel, View
from dfa.engine.parameters import layout
from dfa.network import Slice, Window
from dfa.parallel.actions import ring_slots
from dfa.parallel.schedule import Schedule, Value


class Buffers:
    """A buffer is reserved when first asked for, so a rank has only those that its tasks touch.

    Each has a row for each sample of the batch, or in a convolution for each of its pixels.
    """

    def __init__(self, schedule: Schedule, rank: int, device: Device, arena: Arena, steps: int) -> None:
        """`steps` is the most in one pass over the data."""
        self.schedule, self.device, self._arena, self._steps = schedule, device, arena, steps
        self._network, self._ring = schedule.network, ring_slots(schedule, rank)
        self._views: dict[Hashable, View] = {}
        self.rates: set[tuple[float, float]] = set()
        """The learning rates and decays that have a table of factors."""

    def has(self, name: str) -> bool:
        return name in self._views

    def of_samples(self, view: View, samples: range) -> View:
        tall = len(view.rows) // self.schedule.batch
        return view.cut(range(samples.start * tall, samples.stop * tall))

    def place_of(self, value: Value) -> View:
        if value.source is None:
            whole = self.error()
        elif value.target is None:
            whole = self.output(value.source.layer).cut(None, value.source.neurons)
        else:
            whole = self.passed_back(value.source, value.target)
        return self.of_samples(whole, self.schedule.micro_rows[value.micro])

    def samples(self, piece: Slice, moved: bool) -> View:
        """The gathered batch, for a slice of the first layer."""
        batch, inputs, window = self.schedule.batch, self._network.inputs, self._network.layers[0].window
        if window:
            channels = inputs // math.prod(window.image)
            return self._reserved("input", batch * self._network.pixels(0), [Panel(channels, channels)], self._ring)
        readers = layout(self.device, self.schedule, piece)
        copies = 1 if moved else self.device.input_copies(inputs, readers, batch)
        thread = min(panel.thread for panel in readers)
        return self._reserved("input", batch, [Panel(inputs, row_stride(inputs), thread)], self._ring, copies)

    def output(self, layer: int) -> View:
        """A strip for each slice, so that each is one message."""
        pieces = self.schedule.placement.layers[layer]
        tall, _, stride = self.schedule.layout(Value("output", 0, pieces[0]))
        return self._reserved(
            ("output", layer), self.schedule.batch * tall, [Panel(piece.width, stride) for piece in pieces], self._ring
        )

    def patches(self, images: View, window: Window | None) -> View:
        """The left-hand matrix of a layer that reads `images`."""
        return self._once(("patches", images), lambda: Arena.patches(images, window)) if window else images

    def error(self) -> View:
        return self._message("error", Value("error", 0))

    def passed_back(self, source: Slice, target: Slice) -> View:
        return self._message(("back", source, target), Value("back", 0, source, target))

    def delta(self, piece: Slice) -> View:
        """δa. In a hidden layer the forward pass leaves f'(a) here, and the feedback multiplies it in place.

        A convolution has it only for the winner of each pooling cell.
        """
        schedule, layer = self.schedule, self._network.layers[piece.layer]
        if piece.layer == self._network.last:
            return self.error().cut(None, piece.neurons)
        panels = _one_strip(piece) if layer.window else layout(self.device, schedule, piece)
        if schedule.route == "layerwise":  # there it is also a left-hand matrix, whose strips must share a stride
            panels = [panel._replace(stride=max(each.stride for each in panels)) for panel in panels]
        return self._reserved(("delta", piece), schedule.batch * layer.kept, panels, schedule.lag(piece.layer) + 1)

    def pooled(self, name: str, piece: Slice) -> View:
        """For a convolution: something with the shape of its output, and no border."""
        rows = self.schedule.batch * self._network.layers[piece.layer].kept
        return self._reserved((name, piece), rows, _one_strip(piece), self.schedule.lag(piece.layer) + 1)

    def unpooled(self, name: str, piece: Slice, rows: int) -> View:
        """For a convolution: room for some pixels, which lasts only within a task."""
        return self._reserved((name, piece), rows, _one_strip(piece), 1)

    def flat(self, images: View) -> View:
        """The same memory, with a sample's pixels along one row."""
        return self._once(("flat", images), lambda: Arena.flattened(images, self.schedule.batch))

    def scratch(self, key: Hashable, rows: int, width: int) -> View:
        return self._reserved(key, rows, [Panel(width, row_stride(width))], 1)

    def gradient(self, weights: View) -> View:
        """The part that matches `weights`, of a matrix laid out like theirs."""
        matrix = weights.matrix
        return self._reserved(("gradient", matrix), matrix.rows, _panels_of(matrix), 1).cut(
            weights.rows, weights.columns
        )

    def ones(self) -> View:
        """The input that a bias multiplies."""
        return self._table("ones", self.schedule.batch * max(layer.kept for layer in self._network.layers), 1, 1)

    def scaling(self) -> View:
        return self._table("scaling", 2, self._network.inputs, 1)

    def late_offsets(self) -> View:
        return self._table("late offsets", 1, self._network.inputs, 1)

    def neuron_row(self, name: str, weights: View) -> View:
        """A number for each neuron of a slice, laid out like its weights."""
        return self._reserved((name, weights.matrix), 1, _panels_of(weights.matrix), 1)

    def factors(self, rate: float, decay: float) -> View:
        self.rates.add((rate, decay))
        return self._table(("factors", rate, decay), 1, max(1, len(self.device.formulas.factors.outputs)), self._steps)

    def keys(self) -> View:
        """A random number for each step's dropout."""
        return self._table("keys", 1, 1, self._steps)

    def moves(self) -> View:
        return self._table("moves", self.schedule.batch, 3, self._steps)

    def scores(self) -> View:
        return self._table("scores", self.schedule.batch, 2, self._steps)

    def predictions(self) -> View:
        return self._table("predictions", self.schedule.batch, self._network.outputs, self._steps)

    def _message(self, key: Hashable, value: Value) -> View:
        tall, width, stride = self.schedule.layout(value)
        return self._reserved(key, self.schedule.batch * tall, [Panel(width, stride)], self._ring)

    def _table(self, key: Hashable, rows: int, width: int, slots: int) -> View:
        return self._reserved(key, rows, [Panel(width, width)], slots)

    def _reserved(self, key: Hashable, rows: int, panels: Sequence[Panel], slots: int, copies: int = 1) -> View:
        return self._once(key, lambda: self._arena.panelled(rows, panels, slots, copies))

    def _once(self, key: Hashable, make: Callable[[], View]) -> View:
        if key not in self._views:
            self._views[key] = make()
        return self._views[key]


def _panels_of(matrix: Matrix) -> list[Panel]:
    return [Panel(len(strip.columns), strip.stride, strip.thread) for strip in matrix.strips]


def _one_strip(piece: Slice) -> list[Panel]:
    return [Panel(piece.width, round_up(piece.width, LINE))]
