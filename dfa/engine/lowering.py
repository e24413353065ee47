"""The algorithm: each task as device operations. Rows are samples, so every product is transposed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dfa.devices.base import Device
from dfa.devices.memory import View
from dfa.devices.ops import (
    Activate,
    Combine,
    Dropout,
    Frame,
    Gather,
    GatherImages,
    Matmul,
    Op,
    Optimize,
    Scale,
    Score,
    Settle,
)
from dfa.engine import convolution
from dfa.engine.buffers import Buffers
from dfa.engine.parameters import Parameters, Trained
from dfa.formulas.rules import RULES
from dfa.network import Network, Pair, Slice
from dfa.parallel.schedule import Task

TALLEST = 1024
"""A gradient over more rows than this is given room to be added up in parts."""
ROUNDED_FROM = 128
"""Inputs and neurons that repay rounding a layer's operands, given a batch of a quarter as many."""


@dataclass(frozen=True)
class Learning:
    rates: Sequence[float] = ()
    """Each layer's learning rate. With none, gradients are left in their buffers and nothing is stepped."""
    decay: float = 0.0
    dropout: float = 0.0
    moved_image: Pair | None = None
    """The size of the samples as images, if they are shifted or mirrored."""
    feedback_rate: float = 1.0
    rounded: Sequence[int] = ()
    """The layers whose matmuls with their weights are in bf16."""


def rounded_layers(device: Device, network: Network, batch: int, filled: float) -> list[int]:
    """Whole layers decide, so that slicing changes no result. `filled` is below 1 if the inputs are mostly zero.

    Convolutions stay exact, as do the layer that reads them and a first layer that gains more by skipping zeros.
    """
    return [
        index
        for index, layer in enumerate(network.layers)
        if device.rounds
        and min(layer.inputs, layer.width, 4 * batch) >= ROUNDED_FROM
        and not network.reading(index)
        and (index or filled == 1)
    ]


class Lowering:
    def __init__(
        self,
        buffers: Buffers,
        parameters: Mapping[Slice, Parameters],
        learning: Learning,
        keeps_outputs: bool,
        keeps_zeros: bool,
    ) -> None:
        """With `keeps_zeros`, the samples are gathered without their late offsets o: an input is h + o."""
        self._keeps_zeros = keeps_zeros
        self._buffers, self._schedule, self._network = buffers, buffers.schedule, buffers.schedule.network
        self._parameters, self._learning, self._keeps_outputs = parameters, learning, keeps_outputs
        self._rule = RULES[self._schedule.rule or "frozen"]

    def ops(self, task: Task) -> list[Op]:
        rows = self._schedule.rows(task.micros)
        if task.piece is None:
            return list(self._score(rows))
        lower = {"forward": self._forward, "backward": self._backward, "update": self._update}[task.kind]
        return [replace(op, lag=task.lag) if task.lag else op for op in lower(task.piece, rows)]

    def _forward(self, piece: Slice, rows: range) -> Iterator[Op]:
        """h = f(W h_below + b), keeping f'(a) for the update."""
        buffers, layer, own = self._buffers, self._network.layers[piece.layer], self._parameters[piece]
        if piece.layer == 0:
            yield from self._gather(piece, rows)
        if layer.window:
            yield from convolution.forward(buffers, piece, rows, self._input(piece), own)
            return
        below, trains = buffers.of_samples(self._input(piece), rows), self._schedule.rule is not None
        out = buffers.output(piece.layer).cut(rows, piece.neurons)
        finish = Activate(layer.activation, self._delta(piece, rows) if trains else None) if layer.activation else None
        bias = own.bias.values
        if self._keeps_zeros and piece.layer == 0:  # W (h + o) + b = W h + (W o + b)
            bias = buffers.neuron_row("shifted bias", bias)
            if rows.start == 0:
                yield Matmul(bias, buffers.late_offsets(), own.weight.values, own.bias.values)
        yield Matmul(out, below, own.weight.values, bias, finish, self._scaling(below), rounded=self._rounds(piece))
        if finish and finish.slope and self._learning.dropout:
            first = sum(each.width for each in self._network.layers[: piece.layer]) + piece.start
            for block in finish.slope.strips():
                part, slope = out.cut(None, block.columns), finish.slope.cut(None, block.columns)
                yield Dropout(
                    part, slope, buffers.keys(), self._learning.dropout, first + block.columns.start, samples=rows
                )

    def _gather(self, piece: Slice, rows: range) -> Iterator[Op]:
        buffers, window, moved = self._buffers, self._network.layers[0].window, self._learning.moved_image
        out = buffers.of_samples(buffers.samples(piece, bool(moved)), rows)
        if image := window.image if window else moved:
            frame = Frame(window.padded, window.padding) if window else Frame(image)
            yield GatherImages(
                out, buffers.scaling(), image, frame, buffers.moves().cut(rows) if moved else None, samples=rows
            )
        elif out.matrix.copies:
            yield Gather(out, buffers.scaling(), samples=rows)

    def _score(self, rows: range) -> Iterator[Op]:
        """e = (softmax(a_N) - y) / n, or the like for another loss."""
        buffers, scored = self._buffers, self._schedule.scored
        outputs = buffers.output(self._network.last).cut(rows)
        if self._keeps_outputs or not scored:
            yield from _joined(buffers.predictions().cut(rows), outputs, rows)
        if scored:
            if len(outputs.matrix.strips) > 1:
                joined = buffers.scratch("joined", self._schedule.batch, self._network.outputs).cut(rows)
                yield from _joined(joined, outputs, rows)
                outputs = joined
            yield Score(outputs, buffers.error().cut(rows), buffers.scores().cut(rows), samples=rows)

    def _update(self, piece: Slice, rows: range) -> Iterator[Op]:
        buffers, own, delta = self._buffers, self._parameters[piece], self._delta(piece, rows)
        if own.feedback and self._rule.route == "direct":
            outputs, error = self._network.outputs, buffers.error().cut(rows)
            signal = error.cut(None, range(outputs, 2 * outputs)) if self._rule.signal else error
            # Direct Feedback Alignment: δa = (B e) ⊙ f'(a), where the buffer holds f'(a) until now.
            yield Matmul(self._by_sample(piece, buffers.delta(piece), rows), signal, own.feedback.values, None, Scale())
            if self._rule.learns_feedback:
                yield self._step(own.feedback, piece, rows, signal, self._own_output(piece, rows))

        # The gradients of b and W are δa and δa h_belowᵀ.
        batch, total = range(self._schedule.batch), None
        if self._keeps_zeros and piece.layer == 0 and rows.stop == batch.stop:
            total = buffers.neuron_row("total delta", own.bias.values)
            yield Matmul(total, buffers.ones().cut(batch).T, self._delta(piece, batch))
        terms = total if total and rows == batch else delta
        yield self._step(own.bias, piece, rows, buffers.ones().cut(range(len(terms.rows))), terms)
        below, layer = buffers.of_samples(self._input(piece), rows), self._network.layers[piece.layer]
        if convolution.skips_losers(buffers, piece):
            yield (added := convolution.add_winners(buffers, piece, rows, below))
            if rows.stop == self._schedule.batch:
                out, finish = self._ending(own.weight, piece, rows)
                yield Settle(out, added.sums, below.matrix, finish)
            return
        if layer.kept < layer.positions:
            yield (unpooled := convolution.unpool(buffers, piece, rows))
            delta = unpooled.out
        # With late offsets, δa (h + o)ᵀ = δa hᵀ + (Σ δa) oᵀ.
        step = replace(self._step(own.weight, piece, rows, below, delta), rounded=self._rounds(piece))
        yield replace(step, last_term=(buffers.late_offsets(), total)) if total else step

    def _step(self, trained: Trained, piece: Slice, rows: range, inputs: View, delta: View) -> Matmul:
        """Micro-batches add inputsᵀ delta to a sum, and the last of them steps the optimizer."""
        so_far = self._buffers.gradient(trained.values) if rows.start else None
        out, finish = self._ending(trained, piece, rows)
        if finish and len(delta.rows) > TALLEST:
            finish = replace(finish, room=self._buffers.gradient(trained.values))
        return Matmul(out, inputs.T, delta, so_far, finish, self._scaling(inputs))

    def _ending(self, trained: Trained, piece: Slice, rows: range) -> tuple[View, Optimize | None]:
        """Where the gradient up to these rows goes: into a step of the weights, or into its buffer."""
        learning, own = self._learning, self._parameters[piece]
        if rows.stop < self._schedule.batch or not learning.rates:
            return self._buffers.gradient(trained.values), None
        rate = learning.rates[piece.layer] * (learning.feedback_rate if trained is own.feedback else 1)
        factors = self._buffers.factors(rate, 0.0 if trained is own.bias else learning.decay)
        return trained.values, Optimize(trained.state, factors)

    def _backward(self, piece: Slice, rows: range) -> Iterator[Op]:
        """Backprop: δa = (W_aboveᵀ δa_above) ⊙ f'(a). Each slice above contributes a term of the product."""
        buffers, layers, own = self._buffers, self._schedule.placement.layers, self._parameters[piece]
        delta = self._delta(piece, rows)
        if piece.layer < self._network.last and not self._served_in_place(piece):
            total, *others = (buffers.passed_back(source, piece) for source in layers[piece.layer + 1])
            own_rows = buffers.of_samples(total, rows)
            yield from (Combine(own_rows, buffers.of_samples(other, rows), "add", samples=rows) for other in others)
            for block in delta.strips():
                part, factor = delta.cut(None, block.columns), own_rows.cut(None, block.columns)
                yield Combine(part, factor, "multiply", samples=rows)
        weight = own.backward.values if own.backward and self._rule.mirrored else own.weight.values
        for target in layers[piece.layer - 1] if piece.layer else []:
            if self._network.layers[target.layer].window:
                yield from convolution.pass_back(buffers, piece, target, rows, weight)
            else:
                in_place = self._served_in_place(target)
                out = self._delta(target, rows) if in_place else buffers.passed_back(piece, target).cut(rows)
                finish = Scale() if in_place else None
                yield Matmul(out, delta, weight.cut(target.neurons).T, None, finish, rounded=self._rounds(piece))

    def _rounds(self, piece: Slice) -> bool:
        return piece.layer in self._learning.rounded

    def _served_in_place(self, piece: Slice) -> bool:
        """Whether the slice is dense, and this rank has both it and the whole layer above."""
        involved = piece, *self._schedule.placement.layers[piece.layer + 1]
        return not self._network.layers[piece.layer].window and all(each in self._parameters for each in involved)

    def _input(self, piece: Slice) -> View:
        buffers, moved = self._buffers, bool(self._learning.moved_image)
        stored = buffers.output(piece.layer - 1) if piece.layer else buffers.samples(piece, moved)
        return buffers.patches(stored, self._network.reading(piece.layer))

    def _own_output(self, piece: Slice, rows: range) -> View:
        if self._network.layers[piece.layer].window:
            return self._by_sample(piece, self._buffers.pooled("kept", piece), rows)
        return self._buffers.output(piece.layer).cut(rows, piece.neurons)

    def _by_sample(self, piece: Slice, view: View, rows: range) -> View:
        """With one row for each sample, even in a convolution."""
        return (self._buffers.flat(view) if self._network.layers[piece.layer].window else view).cut(rows)

    def _delta(self, piece: Slice, rows: range) -> View:
        return self._buffers.of_samples(self._buffers.delta(piece), rows)

    def _scaling(self, inputs: View) -> View | None:
        return None if inputs.matrix.copies else self._buffers.scaling()


def _joined(out: View, source: View, rows: range) -> Iterator[Op]:
    for block in source.strips():
        yield Combine(out.cut(None, block.columns), source.cut(None, block.columns), "copy", samples=rows)
