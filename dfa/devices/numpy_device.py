"""The plain baseline: each operation is a few lines of NumPy."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from dfa.devices.base import Array, Device, Program
from dfa.devices.memory import Arena, View
from dfa.devices.ops import Activate, Combine, Gather, Matmul, Op, Optimize, Scale, Score
from dfa.formulas.traced import Formulas


class NumpyDevice(Device):
    def __init__(self, formulas: Formulas, precision: str, threads: int) -> None:
        super().__init__(formulas, precision)
        self.name = f"numpy {np.__version__}"
        self.threads = threads
        threadpool_limits(threads, "blas")

    def allocate(self, arena: Arena) -> None:
        super().allocate(arena)
        self._blocks = cache(lambda view, slot: [self.block(view, block, slot) for block in view.blocks()])

    def feed(self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32]) -> None:
        self._inputs, self._targets, self._order = inputs, targets, order

    def bind(self, ops: Sequence[Op], batch: int) -> Program:
        bound = [(op.lag, self._bind(op, batch)) for op in ops]

        def program(first_tick: int, end_tick: int, first_step: int, end_step: int) -> None:
            with np.errstate(all="ignore"):  # a diverging loss is reported once, by the trainer
                for tick in range(first_tick, end_tick):
                    for lag, run in bound:
                        if first_step <= tick - lag < end_step:
                            run(tick - lag)

        return program

    def _bind(self, op: Op, batch: int) -> Callable[[int], None]:
        match op:
            case Matmul():
                return partial(self._matmul, op)
            case Gather():
                return partial(self._gather, op, batch)
            case Score():
                return partial(self._score, op, batch)
            case Combine():
                return partial(self._combine, op)
        raise AssertionError("this device does no mail")

    def _at(self, view: View, step: int) -> Array:
        """The view's numbers. Only a view of one block can be written through the result."""
        blocks = self._blocks(view, step % view.tensor.slots)
        array: Array = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
        return array.T if view.transposed else array

    def _matmul(self, op: Matmul, step: int) -> None:
        out = self._at(op.out, step)
        total = self._at(op.a, step) @ self._at(op.b, step)
        if op.start:
            total += self._at(op.start, step)
        match op.finish:
            case None:
                out[:] = total
            case Activate(activation, slope):
                out[:], slopes = self.formulas.activations[activation](total)
                if slope:
                    self._at(slope, step)[:] = slopes
            case Scale():
                out *= total
            case Optimize(state, factors):
                stored = [out, *(self._at(view, step) for view in state)]
                stepped = self.formulas.optimize(total, *stored, *self._at(factors, step)[0])
                for array, values in zip(stored, stepped, strict=True):
                    array[:] = values

    def _positions(self, view: View, batch: int, step: int) -> Array:
        return step * batch + np.arange(view.rows.start, view.rows.stop)

    def _gather(self, op: Gather, batch: int, step: int) -> None:
        assert self._inputs is not None
        samples = self._order.take(self._positions(op.out, batch, step), mode="clip")
        scale, offset = self._at(op.scaling, step)
        np.add(self._inputs[samples] * scale, offset, out=self._at(op.out, step))

    def _score(self, op: Score, batch: int, step: int) -> None:
        assert self._targets is not None
        positions = self._positions(op.error, batch, step)
        z = self._at(op.outputs, step)
        labels = self._targets[self._order.take(positions, mode="clip")]
        y = (labels == np.arange(z.shape[1])).astype(self.dtype)
        scores = self._at(op.scores, step)
        scores[:, 1] = z.argmax(axis=1)
        if self.formulas.softmax:
            z = z - z.max(axis=1, keepdims=True)
            z -= np.log(np.exp(z).sum(axis=1, keepdims=True))
        terms, error = self.formulas.loss(z, y)
        if self.formulas.softmax:
            error = error - np.exp(z) * error.sum(axis=1, keepdims=True)
        scores[:, 0] = terms.sum(axis=1)
        count = len(self._order)
        self._at(op.error, step)[:] = np.where(positions[:, None] < count, error / min(batch, count - step * batch), 0)

    def _combine(self, op: Combine, step: int) -> None:
        out, source = self._at(op.out, step), self._at(op.source, step)
        out[:] = source if op.how == "copy" else out + source if op.how == "add" else out * source
