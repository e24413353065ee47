"""Lowers contractions, with the epilogues that passes have given them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from dfa.devices.memory import Arena, Panel, View
from dfa.devices.ops import Activate, Dropout, Matmul, Op, Role, Scale
from dfa.graph import Node, strides
from dfa.graph.rewriting import beneath, is_matmul
from dfa.lowering.builder import Builder, has_one_stride
from dfa.lowering.lifetimes import sources
from dfa.lowering.memory import packed, padded


def contract(builder: Builder, node: Node) -> View:
    if not is_matmul(node):
        return _matrix_by_matrix(builder, node)
    op = matmul(builder, node)
    out = builder.out(node, panels=panels_like(op.b) if op.role == Role.SHIFT else None)
    builder.add(replace(op, out=out), node.per_sample)
    return out


def activated(builder: Builder, node: Node) -> View:
    (product, *key), (formula, dropping) = node.inputs, node.detail
    op, out = matmul(builder, product), builder.out(node)
    slope = builder.extra(node, "slope", _slope_panels(builder, node, op))
    builder.add(replace(op, out=out, finish=Activate(formula, slope)), per_sample=True)
    if slope and op.weights:
        builder.weights_of[slope.matrix] = op.weights
    if slope and dropping:
        seed, (share, first_unit) = builder.matrix(key[0]), dropping
        for columns in (strip.columns for strip in slope.strips()):
            parts = out.cut(None, columns), slope.cut(None, columns)
            dropout = Dropout(*parts, seed, share, first_unit + columns.start, samples=range(builder.batch))
            builder.add(dropout, per_sample=True)
    return out


def _slope_panels(builder: Builder, node: Node, op: Matmul) -> list[Panel]:
    """Those of the weights, so that each thread keeps its own part of δ. An image's must fit a "folded" product."""
    rows, columns = node.matrix_shape
    if rows > 1:
        return packed(columns)
    panels = panels_like(op.b)
    if _is_multiplied(builder, builder.lifetimes.extras[node].get("slope")):
        return [panel._replace(stride=max(each.stride for each in panels)) for panel in panels]
    return panels


def _is_multiplied(builder: Builder, slope: Node | None) -> bool:
    """Whether the δ that takes its place is the left-hand matrix of a matmul."""
    for nodes in builder.lifetimes.order.values():
        for node in nodes:
            if node.primitive in ("contract", "folded", "scaled_product"):
                left = sources(node)[0]
                if left.primitive.startswith("scaled") and beneath(left.inputs[-1]) is slope:
                    return True
    return False


def folded(builder: Builder, node: Node) -> View:
    """Each row of the product is an image, with its pixels in whole cache lines."""
    op, out = matmul(builder, node.inputs[0]), builder.out(node, panels=packed(node.shape[-1]))
    builder.add(replace(op, out=Arena.flattened(out, op.a.shape[0]), role=Role.BACKWARD), node.per_sample)
    return out


def unfolded(builder: Builder, node: Node) -> View:
    (image,) = node.inputs
    out = builder.memory.lasting(builder.batch * image.matrix_shape[0], packed(image.shape[-1]))
    builder.elementwise(out, "copy", [builder.matrix(image)], per_sample=True)
    return Arena.flattened(out, builder.batch)


def scaled_product(builder: Builder, node: Node) -> View:
    op, slope = matmul(builder, node.inputs[0]), builder.matrix(node.inputs[1])
    out = slope if op.a.shape[0] == slope.shape[0] else Arena.flattened(slope, builder.batch)
    weights = builder.weights_of.get(slope.matrix)
    builder.add(replace(op, out=out, finish=Scale(), role=Role.BACKWARD, weights=weights), per_sample=True)
    return slope


def matmul(builder: Builder, product: Node) -> Matmul:
    """The operation for a contraction with one right-hand matrix. Its caller replaces `out`."""
    left, right, *bias = product.inputs
    a, scaling = left_matrix(builder, left, may_transpose=not left.per_sample)
    b = right_matrix(builder, right, may_transpose=not a.transposed)
    start = builder.matrix(bias[0]) if bias else None
    if start and (b.transposed or _edges(start) != _edges(b)):
        start = builder.joined(start, per_sample=False)
    if a.transposed:
        role, b = Role.GRADIENT, builder.joined(b, per_sample=False)
    elif b.transposed:
        role = Role.BACKWARD
    else:
        role = Role.SHIFT if product.detail.shifts_bias else Role.FORWARD
    weights = b.matrix if role >= Role.SHIFT and strides.viewed(right)[0].primitive == "argument" else None
    return Matmul(b, a, b, start, scaling=scaling, rounded=product.detail.rounded, role=role, weights=weights)


def left_matrix(builder: Builder, node: Node, may_transpose: bool = False) -> tuple[View, View | None]:
    """With the scaling, if it stands for samples that the device gathers."""
    place = builder.place(node)
    view = builder.as_matrix(place, node.matrix_shape, may_transpose)
    return view if has_one_stride(view) else builder.joined(view, node.per_sample), place.scaling


def right_matrix(builder: Builder, node: Node, may_transpose: bool = False) -> View:
    """In one strip, or in the panels of the weights."""
    view = builder.matrix(node, may_transpose=may_transpose)
    widths = [len(strip.columns) for strip in view.strips()]
    fits = len(widths) == 1 or widths == [panel.width for panel in builder.context.panels(len(view.columns))]
    return view if fits else builder.joined(view, node.per_sample)


def panels_like(b: View) -> list[Panel]:
    """For a matrix that has the columns of a product with `b`."""
    if b.transposed:
        return padded(b.shape[1])
    return [Panel(len(strip.columns), strip.stride) for strip in b.strips()]


def _edges(view: View) -> list[range]:
    return [strip.columns for strip in view.strips()]


class _Stack(NamedTuple):
    """Matrices that are stored one below another."""

    stored: View
    height: int
    transposed: bool
    sample_step: int

    def matrix(self, sample: int, index: int) -> View:
        first = (sample * self.sample_step + index) * self.height
        view = self.stored.cut(range(first, first + self.height))
        return view.T if self.transposed else view


def _stack(builder: Builder, node: Node, may_transpose: bool) -> _Stack:
    place, (count, rows, columns) = builder.place(node), node.shape
    is_turned = place.strides == strides.transposing(rows, columns, count)
    transposed = may_transpose and is_turned and builder.stored_shape(place) == (count * columns, rows)
    stored = place.stored if transposed else builder.as_matrix(place, node.matrix_shape)
    height, step = columns if transposed else rows, count if node.per_sample else 0
    return _Stack(builder.joined(stored, node.per_sample), height, transposed, step)


def _matrix_by_matrix(builder: Builder, node: Node) -> View:
    """A matmul for each matrix of each sample."""
    (left, right, *bias), (count, rows, _) = node.inputs, node.shape
    a = _stack(builder, left, may_transpose=True)
    b = _stack(builder, right, may_transpose=not a.transposed)
    start = builder.single(bias[0]) if bias else None
    out = _Stack(builder.out(node), rows, False, count)
    role = Role.GRADIENT if a.transposed else Role.BACKWARD

    def operations(samples: range) -> Iterator[Op]:
        for sample in samples if node.per_sample else [0]:
            for index in range(count):
                yield Matmul(
                    out.matrix(sample, index), a.matrix(sample, index), b.matrix(sample, index), start, role=role
                )

    builder.add_all(operations)
    return out.stored
