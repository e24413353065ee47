"""A graph as device operations: the same ones, and the same planners, that the trainer uses."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from dfa.basics.arrays import Array
from dfa.devices import ops
from dfa.devices.memory import View
from dfa.tensor import graph
from dfa.tensor.graph import Node
from dfa.tensor.layout import Memory, Place, matrix_shape, without_repeats

_VIEWS: dict[str, Callable[[Array, Node], Array]] = {
    "reshape": lambda entries, node: entries.reshape(node.shape),
    "held_constant": lambda entries, node: entries,
    "permute": lambda entries, node: entries.transpose(node.detail),
    "broadcast": lambda entries, node: np.broadcast_to(entries, node.shape),
}


class Lowering:
    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.memory, self.ops = Memory(), list[ops.Op]()
        self._places = {node: Place.of(self.memory.lasting(matrix_shape(node.shape)), node.shape) for node in arguments}
        self.arguments = [self._places[node].stored for node in arguments]
        self._copies: list[View] = []
        """Operands that were rearranged for the node in hand."""
        nodes = [node for node in graph.ordered(outputs) if node not in self._places]
        self._readers = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
        self._holders = Counter(self.arguments)
        for node in nodes:
            self._places[node] = self._place(node)
            self._holders[self._places[node].stored] += 1
            self._release_inputs(node)
        self.outputs = [self._places[node] for node in outputs]

    def _place(self, node: Node) -> Place:
        if node.primitive == "constant":
            return Place.of(self.memory.constant(node.detail.reshape(matrix_shape(node.shape))), node.shape)
        inputs = [self._places[source] for source in node.inputs]
        if node.primitive in _VIEWS:
            return Place(inputs[0].stored, _VIEWS[node.primitive](inputs[0].entries, node))
        methods: dict[str, Callable[..., View]] = {
            "elementwise": self._elementwise,
            "reduce": self._reduce,
            "contract": self._contract,
            "take": self._take,
            "scatter_add": self._scatter_add,
            "dropout_mask": self._dropout_mask,
        }
        return Place.of(methods[node.primitive](node, *inputs), node.shape)

    def _release_inputs(self, node: Node) -> None:
        while self._copies:
            self.memory.release(self._copies.pop())
        for source in node.inputs:
            self._readers[source] -= 1
            if not self._readers[source]:
                stored = self._places.pop(source).stored
                self._holders[stored] -= 1
                if not self._holders[stored]:
                    self.memory.release(stored)

    def _elementwise(self, node: Node, *inputs: Place) -> View:
        shape = matrix_shape(node.shape)
        operands = tuple(self._matrix(each, without_repeats(each.entries.reshape(shape))) for each in inputs)
        out = self.memory.temporary(shape)
        self.ops.append(ops.Elementwise(out, node.detail, operands, samples=range(shape[0])))
        return out

    def _reduce(self, node: Node, x: Place) -> View:
        how, axis = node.detail
        behind = math.prod(node.shape[axis + 1 :])
        along_rows = behind == 1
        source = self._matrix(x, x.entries.reshape(-1, x.entries.shape[axis] if along_rows else behind))
        out = self.memory.temporary((node.size // behind, behind))
        self.ops.append(ops.Reduce(out, source, how, along_rows, samples=range(len(out.rows))))
        return out

    def _contract(self, node: Node, a: Place, b: Place, start: Place | None = None) -> View:
        batch, rows, columns = node.shape
        lefts = self._stack(a, may_transpose=True)
        rights = self._stack(b, may_transpose=not (lefts[0].transposed or start))  # as the CPU's planner needs
        bias = start and self._matrix(start, start.entries[0, :1])
        out = self.memory.temporary((batch * rows, columns))
        for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            own = range(index * rows, (index + 1) * rows)
            self.ops.append(ops.Matmul(out.cut(own), left, right, bias))
        return out

    def _take(self, node: Node, table: Place, indices: Place) -> View:
        source, rows = self._matrix(table, table.entries), self._matrix(indices, indices.entries[:, None])
        out = self.memory.temporary(matrix_shape(node.shape))
        self.ops.append(ops.Take(out, source, rows, None, samples=range(node.shape[0])))
        return out

    def _scatter_add(self, node: Node, rows: Place, indices: Place) -> View:
        source, places = self._matrix(rows, rows.entries), self._matrix(indices, indices.entries[:, None])
        out = self.memory.temporary(matrix_shape(node.shape))
        self.ops.append(ops.ScatterAdd(out, source, places))
        return out

    def _dropout_mask(self, node: Node, seed: Place) -> View:
        shape, key = matrix_shape(node.shape), self._matrix(seed, seed.entries.reshape(1, 1))
        out, slopes, rows = self.memory.temporary(shape), self._scratch(shape), range(shape[0])
        self.ops.append(ops.Elementwise(out, "copy", (self.memory.constant(np.ones((1, 1))),), samples=rows))
        self.ops.append(ops.Dropout(out, slopes, key, node.detail, 0, samples=rows))
        return out

    def _stack(self, place: Place, may_transpose: bool) -> list[View]:
        """Each of a contraction's matrices."""
        batch, rows, columns = place.entries.shape
        if may_transpose and place.is_stored_as(place.entries.swapaxes(1, 2).reshape(-1, rows)):
            return [place.stored.cut(range(index * columns, (index + 1) * columns)).T for index in range(batch)]
        whole = self._matrix(place, place.entries.reshape(-1, columns))
        return [whole.cut(range(index * rows, (index + 1) * rows)) for index in range(batch)]

    def _matrix(self, place: Place, entries: Array) -> View:
        """A matrix that holds these entries: the stored one, or else a rearranged copy."""
        if place.is_stored_as(entries):
            return place.stored
        shape, width = (entries.shape[0], entries.shape[1]), place.stored.shape[1]
        if place.stored in self.memory.constants:
            return self.memory.constant(self.memory.constants[place.stored].ravel()[entries])
        rows, columns = map(without_repeats, np.divmod(entries, width))
        # The indices need not repeat what is the same down a column or along a row, since `Take` broadcasts them.
        whole_rows = shape[1] == width and rows.shape[1] == 1 and np.array_equal(columns, [np.arange(width)])
        out, constant = self._scratch(shape), self.memory.constant
        self.ops.append(
            ops.Take(
                out, place.stored, constant(rows), None if whole_rows else constant(columns), samples=range(shape[0])
            )
        )
        return out

    def _scratch(self, shape: tuple[int, int]) -> View:
        self._copies.append(self.memory.temporary(shape))
        return self._copies[-1]
