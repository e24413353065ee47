"""What each primitive is lowered with: it finds operands as matrices, gives out memory, and collects operations."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dfa.basics.arrays import Array
from dfa.devices import ops
from dfa.devices.memory import Arena, Matrix, Panel, View
from dfa.graph import Node, strides
from dfa.graph.images import Pooling, Window
from dfa.lowering.context import Context, Place
from dfa.lowering.lifetimes import Lifetimes, Turn
from dfa.lowering.memory import Memory, padded

Operations = Callable[[range], Iterable[ops.Op]]
"""For some of the batch's samples."""


class Instruction(NamedTuple):
    turn: Turn
    operations: Operations


class Builder:
    def __init__(
        self, context: Context, memory: Memory, lifetimes: Lifetimes, destinations: Mapping[Node, View]
    ) -> None:
        self.context, self.memory, self.batch = context, memory, context.batch
        self.lifetimes, self._destinations = lifetimes, destinations
        self.places: dict[Node, Place] = {}
        self.weights_of: dict[Matrix, Matrix] = {}
        """For a slope, and so for the δ that takes its place: the weights of its matmul."""
        self.instructions: list[Instruction] = []
        self.turn = Turn.EACH
        """Of the node in hand."""
        self._temporaries: dict[Node, View] = {}
        self._scratch: list[View] = []

    # Operands

    def place(self, node: Node) -> Place:
        """A view is worked out for each reader, since it may need a copy that lasts no longer."""
        if node.primitive in strides.VIEWS:
            return self._view(node)
        if node.primitive == "columns":
            some = self.matrix(node.inputs[0], may_transpose=not node.per_sample).cut(None, node.detail)
            how = strides.transposing(*some.shape) if some.transposed else strides.in_order(node.size)
            return Place(some.T if some.transposed else some, how, node.per_sample)
        if node.primitive == "patches":
            return Place(self._patches(node.inputs[0], node.detail), strides.in_order(node.size), node.per_sample)
        if node not in self.places and node.primitive == "constant":
            self.store(node, self.memory.constant(node.detail.reshape(node.matrix_shape)))
        elif node not in self.places:
            self.places[node] = self.context.argument(node)
        return self.places[node]

    def matrix(self, node: Node, shape: tuple[int, int] | None = None, may_transpose: bool = False) -> View:
        """The node as a matrix, in place if it can be. It may have several strips."""
        return self.as_matrix(self.place(node), shape or node.matrix_shape, may_transpose)

    def as_matrix(self, place: Place, shape: tuple[int, int], may_transpose: bool = False) -> View:
        stored = self.stored_shape(place)
        if stored == shape and place.strides == strides.in_order(math.prod(shape)):
            return place.stored
        if may_transpose and stored == shape[::-1] and place.strides == strides.transposing(*shape):
            return place.stored.T
        entries = strides.entries(place.strides)
        return self._rearranged(place, (_within_frame(entries, place) if place.frame else entries).reshape(shape))

    def single(self, node: Node, shape: tuple[int, int] | None = None) -> View:
        """The node as a matrix of one strip."""
        return self.joined(self.matrix(node, shape), node.per_sample)

    def joined(self, view: View, per_sample: bool) -> View:
        if len(list(view.strips())) == 1:
            return view
        if view.transposed:
            return self.joined(view.T, per_sample).T
        out = self.scratch(*view.shape)
        self.elementwise(out, "copy", [view], per_sample)
        return out

    def stored_shape(self, place: Place) -> tuple[int, int]:
        """For one sample."""
        rows, columns = place.stored.shape
        return rows // self.batch if place.per_sample else rows, columns

    # Memory

    def out(self, node: Node, shape: tuple[int, int] | None = None, panels: Sequence[Panel] | None = None) -> View:
        """Where a node is to be stored. With `panels`, nothing else ever writes there, so gaps stay zero."""
        rows, columns = shape or node.matrix_shape
        rows *= self.batch if node.per_sample else 1
        wanted = self._destinations.get(node)
        if wanted and wanted.shape == (rows, columns) and _can_hold(wanted, node, panels or padded(columns)):
            return wanted
        if panels or node in self.lifetimes.lasting:
            slots = self.context.slots if node in self.lifetimes.crossing else 1
            return self.memory.lasting(rows, panels or padded(columns), slots)
        self._temporaries[node] = self.memory.temporary(rows, columns)
        return self._temporaries[node]

    def extra(self, node: Node, what: str, panels: Sequence[Panel]) -> View | None:
        """Where a further result of the node is to be stored, if anything reads it."""
        extra = self.lifetimes.extras[node].get(what)
        return self.store(extra, self.out(extra, panels=panels)) if extra else None

    def scratch(self, rows: int, columns: int) -> View:
        """It lasts only while the node in hand is worked out."""
        self._scratch.append(self.memory.temporary(rows, columns))
        return self._scratch[-1]

    def store(self, node: Node, view: View) -> View:
        self.places[node] = Place(view, strides.in_order(node.size), node.per_sample)
        return view

    def release(self, unneeded: Iterable[Node]) -> None:
        """These nodes' memory, and all scratch."""
        self._scratch += [self._temporaries.pop(node) for node in unneeded if node in self._temporaries]
        while self._scratch:
            self.memory.release(self._scratch.pop())

    # Operations

    def add(self, op: ops.Op, per_sample: bool) -> None:
        """If it is `per_sample`, it is written for the whole batch, and is cut down for a micro-batch."""
        batch = self.batch

        def operations(samples: range) -> list[ops.Op]:
            if not per_sample or len(samples) == batch:
                return [op]
            if isinstance(op, ops.Matmul):
                return [op.cut(stretched(samples, op.out.shape[0] // batch), None)]
            assert isinstance(op, ops.RowOp)
            return [op.part(stretched(samples, len(op.samples) // batch))]

        self.add_all(operations)

    def add_all(self, operations: Operations) -> None:
        self.instructions.append(Instruction(self.turn, operations))

    def samples(self, per_sample: bool, parts: int) -> range:
        """Of a `RowOp`. If it is not for the batch, its own independent parts stand in, for threads to share."""
        return range(self.batch if per_sample else parts)

    def elementwise(self, out: View, function: str, inputs: Sequence[View], per_sample: bool) -> None:
        """An operation for each run of columns that is within one strip of every operand."""
        wide = [view for view in (out, *inputs) if len(view.columns) == len(out.columns)]
        edges = sorted({0, *(strip.columns.stop for view in wide for strip in view.strips())})
        for start, stop in pairwise(edges):
            some, *parts = (view.cut(None, range(start, stop)) if view in wide else view for view in (out, *inputs))
            samples = self.samples(per_sample, len(out.rows))
            self.add(ops.Elementwise(some, function, tuple(parts), samples=samples), per_sample)

    def of_samples(self, view: View, samples: range) -> View:
        return view.cut(stretched(samples, len(view.rows) // self.batch))

    def _view(self, node: Node) -> Place:
        place = self.place(node.inputs[0])
        if strides.after(node, place.strides) is None:
            copy = self.as_matrix(place, node.inputs[0].matrix_shape)
            place = Place(copy, strides.in_order(node.inputs[0].size), place.per_sample)
        return place._replace(strides=strides.after(node, place.strides) or ())

    def _patches(self, images: Node, window: Window) -> View:
        """They are never stored: a matmul reads them from the padded images."""
        place, per_sample = self.place(images), images.per_sample
        if place.frame == window.frame:
            return Arena.patches(place.stored, window)
        view = self.as_matrix(place, images.matrix_shape)
        if any(window.padding) or view != view.matrix.whole or not has_one_stride(view):
            count = images.shape[0] * (self.batch if per_sample else 1)
            framed = self.memory.lasting(count * math.prod(window.padded), padded(images.shape[3]))
            pooling = Pooling(window.image, (1, 1), window.frame)
            self.add(
                ops.Pool(self.joined(view, per_sample), framed, None, None, pooling, samples=range(count)), per_sample
            )
            view = framed
        return Arena.patches(view, window)

    def _rearranged(self, place: Place, entries: Array) -> View:
        """A copy that holds these entries of the stored matrix."""
        if place.stored in self.memory.constants:
            return self.memory.constant(self.memory.constants[place.stored].ravel()[entries])
        source, width = self.joined(place.stored, place.per_sample), len(place.stored.columns)
        rows, columns = map(_without_repeats, np.divmod(entries, width))
        whole_rows = entries.shape[1] == width and rows.shape[1] == 1 and np.array_equal(columns, [np.arange(width)])

        def indices(values: Array) -> View:
            return self.memory.constant(values)._replace(shared=place.per_sample or len(values) == 1)

        out = self.scratch(len(entries) * (self.batch if place.per_sample else 1), entries.shape[1])
        source, samples = source._replace(shared=not place.per_sample), self.samples(place.per_sample, len(entries))
        take = ops.Take(out, source, indices(rows), None if whole_rows else indices(columns), samples=samples)
        self.add(take, place.per_sample)
        return out


def stretched(samples: range, rows_each: int) -> range:
    return range(samples.start * rows_each, samples.stop * rows_each)


def has_one_stride(view: View) -> bool:
    """As a matmul's left-hand matrix must."""
    return len({strip.stride for strip in view.matrix.strips}) == 1


def _can_hold(view: View, node: Node, panels: Sequence[Panel]) -> bool:
    """Whether a node can be made straight into a view, where it would otherwise be laid out in these panels."""
    strips = list(view.strips())
    if node.primitive == "folded" or len(panels) > 1:
        return [(len(strip.columns), strip.stride) for strip in strips] == list(panels)
    return node.primitive == "elementwise" or (len(strips) == 1 and view.has_spare_lanes)


def _within_frame(entries: Array, place: Place) -> Array:
    """Where an image's entries are among those of its frame."""
    assert place.frame
    (_, width), (top, left), channels = place.frame.size, place.frame.corner, len(place.stored.columns)
    y, along = np.divmod(entries, (width - 2 * left) * channels)
    return np.asarray(((y + top) * width + left) * channels + along)


def _without_repeats(matrix: Array) -> Array:
    """One row if all are the same, and one column likewise, since `Take` repeats them."""
    if (matrix == matrix[:1]).all():
        matrix = matrix[:1]
    return matrix[:, :1] if (matrix == matrix[:, :1]).all() else matrix
