"""The algorithm: each task as device operations. Rows are samples, so every product is transposed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from dfa.devices.memory import View, ceil_div, even_parts
from dfa.devices.ops import Activate, Combine, Gather, Matmul, Op, Optimize, Scale, Score
from dfa.engine.buffers import Buffers
from dfa.engine.parameters import Parameters
from dfa.network import Slice
from dfa.parallel.schedule import Task

TALLEST = 1024
"""A taller batch adds up its gradient in parts, which fit the caches. The order of the sum is the same."""


class Lowering:
    def __init__(self, buffers: Buffers, parameters: Mapping[Slice, Parameters], rates: Sequence[float]) -> None:
        """`rates` has each layer's learning rate."""
        self.buffers, self.schedule = buffers, buffers.schedule
        self._parameters, self._rates = parameters, rates

    def ops(self, task: Task) -> Iterator[Op]:
        rows = self.schedule.rows(task.micros)
        if task.piece is None:
            return self._score(rows)
        if task.kind == "forward":
            return self._forward(task.piece, rows)
        if task.kind == "backward":
            return self._backward(task.piece, rows)
        parts = even_parts(rows, ceil_div(len(rows), TALLEST))
        return chain.from_iterable(self._update(task.piece, part, task.lag) for part in parts)

    def _forward(self, piece: Slice, rows: range) -> Iterator[Op]:
        """h = f(W h_below + b), keeping f'(a) for the update."""
        below, own = self.buffers.input(piece).cut(rows), self._parameters[piece]
        if piece.layer == 0 and below.tensor.copies:
            yield Gather(below, self.buffers.scaling())
        activation = self.schedule.network.layers[piece.layer].activation
        finish = (
            Activate(activation, self.buffers.delta(piece).cut(rows) if self.schedule.rule else None)
            if activation
            else None
        )
        yield Matmul(
            self.buffers.output(piece.layer).cut(rows, piece.neurons),
            below,
            own.weight,
            own.bias,
            finish,
            0,
            self._scaling(below),
        )

    def _score(self, rows: range) -> Iterator[Op]:
        """e = (softmax(a_N) - y) / n"""
        outputs = self.buffers.output(self.schedule.network.last).cut(rows)
        if len(outputs.tensor.blocks) > 1 or not self.schedule.scored:
            joined = self.buffers.joined() if self.schedule.scored else self.buffers.predictions()
            for block in outputs.blocks():
                yield Combine(joined.cut(rows, block.columns), outputs.cut(None, block.columns), "copy")
            outputs = joined.cut(rows)
        if self.schedule.scored:
            yield Score(outputs, self.buffers.error().cut(rows), self.buffers.scores().cut(rows))

    def _update(self, piece: Slice, rows: range, lag: int) -> Iterator[Op]:
        own, delta = self._parameters[piece], self.buffers.delta(piece).cut(rows)
        if own.feedback:
            # Direct Feedback Alignment: δa = (B e) ⊙ f'(a), where `delta` holds f'(a) until now
            yield Matmul(delta, self.buffers.error().cut(rows), own.feedback, None, Scale(), lag)

        # The gradients of b and W are δa and δa h_belowᵀ. Micro-batches add to a sum, and the last one steps.
        below = self.buffers.input(piece)
        factors = self.buffers.factors(self._rates[piece.layer])
        for part, inputs in (own.bias_row, self.buffers.ones()), (own.weight_rows, below):
            so_far = self.buffers.gradient(piece).cut(part) if rows.start else None
            if rows.stop < self.schedule.batch:
                yield Matmul(
                    self.buffers.gradient(piece).cut(part),
                    inputs.cut(rows).T,
                    delta,
                    so_far,
                    None,
                    lag,
                    self._scaling(inputs),
                )
            else:
                step = Optimize(tuple(state.cut(part) for state in own.state), factors)
                yield Matmul(own.stacked.cut(part), inputs.cut(rows).T, delta, so_far, step, lag, self._scaling(inputs))

    def _backward(self, piece: Slice, rows: range) -> Iterator[Op]:
        """Backprop: δa = (W_aboveᵀ δa_above) ⊙ f'(a). Each slice above contributes a term of the product."""
        layers, delta = self.schedule.placement.layers, self.buffers.delta(piece).cut(rows)
        if piece.layer < self.schedule.network.last and not self._next_to(piece):
            total, *others = (self.buffers.passed_back(source, piece).cut(rows) for source in layers[piece.layer + 1])
            yield from (Combine(total, other, "add") for other in others)
            yield Combine(delta, total, "multiply")
        for target in layers[piece.layer - 1] if piece.layer else []:
            weight = self._parameters[piece].weight.cut(target.neurons).T
            if self._next_to(target):
                yield Matmul(self.buffers.delta(target).cut(rows), delta, weight, None, Scale())
            else:
                yield Matmul(self.buffers.passed_back(piece, target).cut(rows), delta, weight)

    def _scaling(self, inputs: View) -> View | None:
        return None if inputs.tensor.copies else self.buffers.scaling()

    def _next_to(self, piece: Slice) -> bool:
        """Whether this rank has both the slice and the whole layer above it."""
        return all(other in self._parameters for other in (piece, *self.schedule.placement.layers[piece.layer + 1]))
