"""The memory of one schedule on one rank that several tasks, or the host, share."""

from collections.abc import Hashable, Sequence

from dfa.basics.parts import row_stride
from dfa.devices.base import Device
from dfa.devices.memory import Arena, Matrix, Panel, View
from dfa.network import Slice
from dfa.parallel.actions import ring_slots
from dfa.parallel.replicas import WIDTH
from dfa.parallel.schedule import Schedule, Value


class Buffers:
    """A buffer is reserved when first asked for, so a rank has only those that its tasks touch.

    Each has a row for each sample of the batch, or in a convolution for each of its pixels.
    """

    def __init__(self, schedule: Schedule, rank: int, device: Device, arena: Arena, steps: int) -> None:
        """`steps` is the most in one pass over the data."""
        self.schedule, self.device, self._arena, self._steps = schedule, device, arena, steps
        self._network, self._ring = schedule.network, ring_slots(schedule, rank)
        self.replica, self.first_row = schedule.placement.replica(rank), schedule.first_row(rank)
        self._views: dict[Hashable, View] = {}
        self.rates: set[tuple[float, float]] = set()
        """The learning rates and decays that have a table of factors."""

    def has(self, name: str) -> bool:
        return name in self._views

    def of_samples(self, view: View, samples: range) -> View:
        tall = len(view.rows) // self.schedule.batch
        return view.cut(range(samples.start * tall, samples.stop * tall))

    def place_of(self, value: Value) -> View:
        if value.source and value.is_between_replicas:
            arrives = value.kind == "gradient" and value.replica != self.replica
            name, part = ("arrived", value.replica) if arrives else (value.kind, value.micro)
            return self._between_replicas(name, value.source).cut(self.schedule.shared(value.source).part(part))
        if value.source is None:
            whole = self._message(value.kind, value)
        elif value.target is None:
            whole = self.output(value.source.layer).cut(None, value.source.neurons)
        else:
            whole = self.passed_back(value.source, value.target)
        return self.of_samples(whole, self.schedule.micro_rows[value.micro])

    def samples(self, width: int = 0) -> View:
        """The gathered batch. If only matmuls read it, its first caller gives their columns."""
        if self.has("input"):
            return self._views["input"]
        batch, inputs, first = self.schedule.batch, self._network.inputs, self._network.layers[0]
        if first.input_frame:
            channels = first.input_shape[-1]
            return self._reserved(
                "input", batch * self._network.stored_rows(0), [Panel(channels, channels)], self._ring
            )
        copies = self.device.input_copies(inputs, width, batch) if width else 1
        return self._reserved("input", batch, [Panel(inputs, row_stride(inputs))], self._ring, copies)

    def output(self, layer: int) -> View:
        """A strip for each slice, so that each is one message."""
        pieces = self.schedule.placement.layers[layer]
        tall, _, stride = self.schedule.layout(Value("output", 0, pieces[0]))
        return self._reserved(
            ("output", layer), self.schedule.batch * tall, [Panel(piece.width, stride) for piece in pieces], self._ring
        )

    def error(self) -> View:
        return self._message("error", Value("error", 0))

    def hidden_error(self) -> View:
        return self._message("hidden error", Value("hidden error", 0))

    def passed_back(self, source: Slice, target: Slice) -> View:
        return self._message(("back", source, target), Value("back", 0, source, target))

    def joined_outputs(self) -> View:
        """The last layer's slices, side by side."""
        outputs = self._network.outputs
        return self._reserved("joined", self.schedule.batch, [Panel(outputs, row_stride(outputs))], 1)

    def gradient(self, weights: View) -> View:
        """The part that matches `weights`, of a matrix laid out like theirs."""
        matrix = weights.matrix
        return self._reserved(("gradient", matrix), matrix.rows, _panels_of(matrix), 1).cut(
            weights.rows, weights.columns
        )

    def shared(self, kind: str, piece: Slice, name: str) -> View:
        """One tensor within a replica's "gradient" of a slice, or within the "total" of all replicas'."""
        if (kind, piece, name) not in self._views:
            spot, whole = self.schedule.shared(piece).spots[name], self._between_replicas(kind, piece)
            self._views[kind, piece, name] = Arena.within(whole, *spot)
        return self._views[kind, piece, name]

    def _between_replicas(self, kind: str, piece: Slice) -> View:
        rows = self.schedule.sharers * self.schedule.shared(piece).part_rows
        return self._reserved((kind, piece), rows, [Panel(WIDTH, WIDTH)], 1)

    def scaling(self) -> View:
        return self._table("scaling", 2, self._network.inputs, 1)

    def late_offsets(self) -> View:
        return self._table("late offsets", 1, self._network.inputs, 1)

    def factors(self, rate: float, decay: float) -> View:
        self.rates.add((rate, decay))
        return self._table(("factors", rate, decay), 1, max(1, len(self.device.formulas.factors.outputs)), self._steps)

    def keys(self) -> View:
        """A random number for each step's dropout."""
        return self._table("keys", 1, 1, self._steps)

    def moves(self) -> View:
        return self._table("moves", self.schedule.batch, 3, self._steps)

    def scores(self) -> View:
        return self._table("scores", self.schedule.batch * self._network.positions, 2, self._steps)

    def predictions(self) -> View:
        rows = self.schedule.batch * self._network.positions
        return self._table("predictions", rows, self._network.outputs, self._steps)

    def _message(self, key: Hashable, value: Value) -> View:
        tall, width, stride = self.schedule.layout(value)
        return self._reserved(key, self.schedule.batch * tall, [Panel(width, stride)], self._ring)

    def _table(self, key: Hashable, rows: int, width: int, slots: int) -> View:
        return self._reserved(key, rows, [Panel(width, width)], slots)

    def _reserved(self, key: Hashable, rows: int, panels: Sequence[Panel], slots: int, copies: int = 1) -> View:
        if key not in self._views:
            self._views[key] = self._arena.panelled(rows, panels, slots, copies)
        return self._views[key]


def _panels_of(matrix: Matrix) -> list[Panel]:
    return [Panel(len(strip.columns), strip.stride) for strip in matrix.strips]
