"""The plain baseline: each operation is a few lines of NumPy."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from dfa.basics.arrays import Array
from dfa.devices import numpy_images, ops
from dfa.devices.base import Device, Program
from dfa.devices.memory import Arena, View
from dfa.formulas.traced import Formulas, activation_with_slope
from dfa.graph.images import Pair


def to_bf16(values: Array) -> Array:
    """Keeps 8 significant bits, with ties to even."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 256), exponents - 8))


class NumpyDevice(Device):
    def __init__(self, formulas: Formulas, precision: str, threads: int) -> None:
        super().__init__(formulas, precision)
        self.name = f"numpy {np.__version__}"
        self.threads = threads
        threadpool_limits(threads, "blas")

    def allocate(self, arena: Arena) -> None:
        super().allocate(arena)
        self._strips = cache(lambda view, slot: [self.strip(view, strip, slot) for strip in view.strips()])

    def feed(
        self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32], first: int = 0, total: int = 0
    ) -> None:
        self.fed, self._inputs, self._targets, self._order = inputs, inputs, targets, order
        self._first, self._total = first, total or len(order)

    def bind(self, todo: Sequence[ops.Op], batch: int) -> Program:
        runs: dict[type, Callable[[Any, int], None]] = {
            ops.Matmul: self._matmul,
            ops.Gather: partial(self._gather, batch),
            ops.GatherImages: partial(self._gather_images, batch),
            ops.Score: partial(self._score, batch),
            ops.Dropout: self._dropout,
            ops.Pool: self._pool,
            ops.Unpool: self._unpool,
            ops.Permute: self._permute,
            ops.Elementwise: self._elementwise,
            ops.Reduce: self._reduce,
            ops.Take: self._take,
            ops.ScatterAdd: self._scatter_add,
        }

        def program(first_tick: int, end_tick: int, first_step: int, end_step: int) -> None:
            with np.errstate(all="ignore"):  # a diverging loss is reported once, by the trainer
                for tick in range(first_tick, end_tick):
                    for op in todo:
                        if first_step <= tick - op.lag < end_step:
                            runs[type(op)](op, tick - op.lag)

        return program

    def _at(self, view: View, step: int) -> Array:
        """The view's numbers. Only a view of one strip can be written through the result."""
        matrix = view.matrix
        if matrix.window and matrix.base:
            array = numpy_images.patches(self._at(matrix.base.whole, step), matrix.window)[
                view.rows.start : view.rows.stop
            ]
        else:
            strips = self._strips(view, step % matrix.slots)
            array = strips[0] if len(strips) == 1 else np.hstack(strips)
        return array.T if view.transposed else array

    def _images(self, view: View, size: Pair, step: int) -> Array:
        return self._at(view, step).reshape(-1, *size, len(view.columns))

    def _put(self, view: View, step: int, values: Array) -> None:
        self._at(view, step)[:] = values.reshape(view.shape)

    def _matmul(self, op: ops.Matmul, step: int) -> None:
        out = self._at(op.out, step)
        a, b = self._at(op.a, step), self._at(op.b, step)
        total = to_bf16(a) @ to_bf16(b) if op.rounded else a @ b
        if op.start:
            total += self._at(op.start, step)
        match op.finish:
            case None:
                out[:] = total
            case ops.Activate(activation, slope):
                out[:], slopes = activation_with_slope(activation)(total)
                if slope:
                    self._at(slope, step)[:] = slopes
            case ops.Scale():
                out *= total
            case ops.Optimize(state, factors):
                stored = [out, *(self._at(view, step) for view in state)]
                shared = self._at(factors, step)[0, : len(self.formulas.factors.outputs)]
                stepped = self.formulas.optimize(total, *stored, *shared)
                # A formula may return one of its inputs, which is about to be overwritten.
                stepped = [np.copy(new) if any(new is old for old in stored) else new for new in stepped]
                for array, values in zip(stored, stepped, strict=True):
                    array[:] = values

    def _samples(self, batch: int, op: ops.RowOp, step: int) -> Array:
        return np.asarray(self._order.take(step * batch - self._first + np.asarray(op.samples), mode="clip"))

    def _scaled(self, batch: int, op: ops.Gather | ops.GatherImages, step: int) -> Array:
        assert self._inputs is not None
        scale, offset = self._at(op.scaling, step)
        return np.asarray(self._inputs[self._samples(batch, op, step)] * scale + offset)

    def _gather(self, batch: int, op: ops.Gather, step: int) -> None:
        self._put(op.out, step, self._scaled(batch, op, step))

    def _gather_images(self, batch: int, op: ops.GatherImages, step: int) -> None:
        images = self._scaled(batch, op, step).reshape(len(op.samples), *op.image, -1)
        images = numpy_images.moved(images, self._at(op.moves, step)) if op.moves else images
        self._put(op.out, step, numpy_images.framed(images, op.frame))

    def _score(self, batch: int, op: ops.Score, step: int) -> None:
        assert self._targets is not None
        formulas, z, (samples, places) = self.formulas, self._at(op.outputs, step), np.divmod(op.samples, op.positions)
        y = self._targets[self._order.take(step * batch - self._first + samples, mode="clip")]
        y = y.reshape(len(z), op.positions, -1)[np.arange(len(z)), places]
        y = y if formulas.dense_targets else (y == np.arange(z.shape[1])).astype(self.dtype)
        scores, (kept, spread) = self._at(op.scores, step), formulas.smoothing
        scores[:, 1] = formulas.merit(z)[0].argmax(axis=1)
        if formulas.softmax:
            z, slopes = formulas.logit(z)
            z = z - z.max(axis=1, keepdims=True)
            z -= np.log(np.exp(z).sum(axis=1, keepdims=True))
        terms, error = np.broadcast_arrays(*formulas.loss(z, y * kept + spread), z)[:2]
        if formulas.softmax:
            error = (error - np.exp(z) * error.sum(axis=1, keepdims=True)) * slopes
        if len(op.error.columns) > z.shape[1]:
            error = np.hstack([error, *formulas.signal(error, y)])
        scores[:, 0] = terms.sum(axis=1)
        left = min(batch, self._total - step * batch)
        self._put(op.error, step, np.where(samples[:, None] < left, error / (left * op.positions), 0))

    def _by_sample(self, op: ops.RowOp, view: View, step: int) -> Array:
        """[samples, rows, columns], where a shared view has one sample."""
        return self._at(view, step).reshape(-1, op.height(view), len(view.columns))

    def _elementwise(self, op: ops.Elementwise, step: int) -> None:
        inputs = (self._by_sample(op, view, step) for view in op.inputs)
        self._by_sample(op, op.out, step)[:] = ops.ELEMENTWISE_FUNCTIONS[op.function](*inputs)

    def _reduce(self, op: ops.Reduce, step: int) -> None:
        source, (rows, columns) = self._at(op.source, step), op.out.shape
        groups = source.reshape(rows, -1, columns)
        self._put(op.out, step, groups.sum(axis=1) if op.how == "sum" else groups.max(axis=1))

    def _take(self, op: ops.Take, step: int) -> None:
        source = self._by_sample(op, op.source, step)
        rows = self._by_sample(op, op.rows, step).astype(int).clip(0, source.shape[1] - 1)
        columns = self._by_sample(op, op.columns, step).astype(int) if op.columns else np.arange(op.out.shape[1])
        self._by_sample(op, op.out, step)[:] = source[np.arange(len(source))[:, None, None], rows, columns]

    def _scatter_add(self, op: ops.ScatterAdd, step: int) -> None:
        out = self._by_sample(op, op.out, step)
        rows = self._by_sample(op, op.rows, step)[:, :, 0].astype(int).clip(0, out.shape[1] - 1)
        out[:] = 0
        np.add.at(out, (np.arange(len(out))[:, None], rows), self._by_sample(op, op.source, step))

    def _dropout(self, op: ops.Dropout, step: int) -> None:
        """The same hash as in kernels/elements.cl, so that both devices drop the same units."""
        rows, units = (np.arange(length, dtype=np.uint32) for length in op.out.shape)
        key = self._at(op.key, step)[0].astype(np.uint32)
        draws = np.add.outer(key + (op.first_row + rows) * 0x9E3779B1, (op.first_unit + units) * 0x85EBCA77)
        draws = (draws ^ draws >> 16) * 0x7FEB352D
        draws = (draws ^ draws >> 15) * 0x846CA68B
        for view in op.out, op.slope:
            self._at(view, step)[:] *= (draws >> 8 >= op.dropped) * self.dtype.type(2**24 / (2**24 - op.dropped))

    def _pool(self, op: ops.Pool, step: int) -> None:
        grid, cell, frame, activation = op.pooling
        values, slopes = activation_with_slope(activation)(self._images(op.sums, grid, step))
        winners = numpy_images.pool(values, cell)
        self._put(op.out, step, numpy_images.framed(numpy_images.take(values, winners), frame))
        if op.slopes:
            self._put(op.slopes, step, numpy_images.take(np.broadcast_to(slopes, values.shape), winners))
        if op.winners:
            self._put(op.winners, step, winners)

    def _unpool(self, op: ops.Unpool, step: int) -> None:
        delta, winners = (self._images(view, op.pooling.cells, step) for view in (op.delta, op.winners))
        pixels = numpy_images.unpool(delta, winners, op.pooling.grid)
        self._put(op.out, step, numpy_images.framed(pixels, op.pooling.frame))

    def _permute(self, op: ops.Permute, step: int) -> None:
        source = self._at(op.source, step).reshape(-1, op.taps, len(op.source.columns))
        self.host[
            op.out.span().start + op.first + np.tensordot((1, op.tap_step, op.column_step), np.indices(source.shape), 1)
        ] = source
