"""Lowers the primitives that work on entries and rows."""

import math
from collections.abc import Iterator

import numpy as np

from dfa.devices import ops
from dfa.devices.memory import View
from dfa.graph import Node, strides
from dfa.lowering.builder import Builder


def elementwise(builder: Builder, node: Node) -> View:
    inputs = [_repeating(builder, source, node) for source in node.inputs]
    out = builder.out(node)
    builder.elementwise(out, node.detail, inputs, node.per_sample)
    return out


def scaled(builder: Builder, node: Node) -> View:
    cotangent, slope = _repeating(builder, node.inputs[0], node), builder.matrix(node.inputs[1])
    builder.elementwise(slope, "multiply", [slope, cotangent], node.per_sample)
    return slope


def scaled_above(builder: Builder, node: Node) -> View:
    return builder.matrix(node.inputs[0])


def _repeating(builder: Builder, source: Node, reader: Node) -> View:
    """An operand without the rows, or the columns, that only repeat its first."""
    place, shape = builder.place(source), reader.matrix_shape
    if axes := strides.by_axis(place.strides, shape):
        down, across = (loops if any(loop.stride for loop in loops) else [] for loops in axes)
        shape = shape[0] if down else 1, shape[1] if across else 1
        place = place._replace(strides=strides.merged([*down, *across]))
    view = builder.as_matrix(place, shape)
    if shape[0] < reader.matrix_shape[0]:  # in panels, a gain would cut its reader into narrow columns
        view = builder.joined(view, place.per_sample)
    return view._replace(shared=not place.per_sample if reader.per_sample else shape[0] == 1)


def reduce(builder: Builder, node: Node) -> View:
    (x,), (how, axis) = node.inputs, node.detail
    behind = math.prod(node.shape[axis + 1 :])
    columns = x.shape[axis] if behind == 1 else behind
    source, out = builder.single(x, (x.size // columns, columns)), builder.out(node, (node.size // behind, behind))
    builder.add(ops.Reduce(out, source, how, behind == 1, samples=range(len(out.rows))), node.per_sample)
    return out


def take(builder: Builder, node: Node) -> View:
    table, indices = node.inputs
    source = builder.single(table)._replace(shared=not table.per_sample)
    rows = builder.single(indices, (indices.size, 1))._replace(shared=node.per_sample and not indices.per_sample)
    out, samples = builder.out(node), builder.samples(node.per_sample, node.shape[0])
    builder.add(ops.Take(out, source, rows, None, samples=samples), node.per_sample)
    return out


def scatter_add(builder: Builder, node: Node) -> View:
    terms, indices = node.inputs
    source = builder.single(terms)
    if node.per_sample and not terms.per_sample:
        shared, source = source._replace(shared=True), builder.scratch(builder.batch * terms.shape[0], terms.shape[1])
        builder.elementwise(source, "copy", [shared], per_sample=True)
    rows = builder.single(indices, (indices.size, 1))._replace(shared=not indices.per_sample)
    out = builder.out(node)
    builder.add(ops.ScatterAdd(out, source, rows, samples=builder.samples(node.per_sample, 1)), node.per_sample)
    return out


def dropout_mask(builder: Builder, node: Node) -> View:
    key, out = builder.matrix(node.inputs[0]), builder.out(node)
    one, unused = builder.memory.constant(np.ones((1, 1)))._replace(shared=True), builder.scratch(*out.shape)
    builder.elementwise(out, "copy", [one], node.per_sample)
    samples = builder.samples(node.per_sample, len(out.rows))
    builder.add(ops.Dropout(out, unused, key, *node.detail, samples=samples), node.per_sample)
    return out


def batch_mean(builder: Builder, node: Node) -> View:
    source, out, total = builder.single(node.inputs[0]), builder.out(node), builder.scratch(1, node.size)
    micros = builder.context.micro_batches
    shares = builder.memory.constant(np.array([[1 / len(micro)] for micro in micros]))

    def operations(samples: range) -> Iterator[ops.Op]:
        for number, micro in enumerate(micros):
            if micro.start in samples:
                yield ops.Reduce(total, source.cut(micro), "sum", False, samples=range(1))
                factors = total._replace(shared=True), shares.cut(range(number, number + 1))._replace(shared=True)
                yield ops.Elementwise(out.cut(micro), "multiply", factors, samples=micro)

    builder.add_all(operations)
    return out


def error(builder: Builder, node: Node) -> View:
    """The loss's gradient by some outputs."""
    outputs, out = builder.single(node.inputs[0]), builder.out(node)
    rows, positions = outputs.shape[0], node.matrix_shape[0]
    builder.add(ops.Score(outputs, out, builder.scratch(rows, 2), positions, samples=range(rows)), per_sample=True)
    return out
