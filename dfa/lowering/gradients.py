"""Lowers the sums over a batch, and the optimizer's steps. Micro-batches add to a sum, and the last finishes it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from dfa.basics.parts import LINE, ceil_div, round_up
from dfa.devices import profile
from dfa.devices.memory import View
from dfa.devices.ops import RUN_GROUP, AddWinners, FinishWinners, Matmul, Op, Optimize, Role
from dfa.graph import Node, strides
from dfa.lowering.builder import Builder
from dfa.lowering.matmuls import left_matrix, right_matrix
from dfa.lowering.memory import packed, padded


class _Ending(NamedTuple):
    out: View
    finish: Optimize | None
    so_far: Callable[[], View]
    """Room for the sum of the earlier micro-batches, reserved only if it is asked for."""


def total(builder: Builder, node: Node) -> View:
    """A whole matrix of each sample is summed as one long row, which would make very many panels."""
    columns = node.shape[1]
    is_long_row = node.primitive == "sum_rows" and strides.viewed(node.inputs[0])[0].shape[-1:] < (columns,)
    out = builder.out(node, panels=padded(columns) if is_long_row else builder.context.panels(columns))
    _add_up(builder, node, _Ending(out, None, lambda: out))
    return out


def fused_step(builder: Builder, node: Node) -> View:
    gradient, parameter = node.inputs
    values, panels = builder.matrix(parameter), builder.context.panels(gradient.shape[1])
    so_far = cache(lambda: builder.memory.lasting(len(values.rows), panels))
    _add_up(builder, gradient, _Ending(values, builder.context.optimizer(parameter), so_far))
    return values


def step(builder: Builder, node: Node) -> View:
    """Only a matmul has the optimizer as its epilogue. So this is one that adds zeros to the stored gradient."""
    gradient, parameter = node.inputs
    values, finish = builder.matrix(parameter), builder.context.optimizer(parameter)
    a, b = (builder.memory.lasting(1, padded(length)) for length in values.shape)
    start = right_matrix(builder, gradient)
    builder.add(Matmul(values, a.T, b, start, finish, role=Role.GRADIENT, weights=values.matrix), per_sample=False)
    return values


def assigned(builder: Builder, node: Node) -> View:
    """A parameter that takes a new value, with no optimizer."""
    new, values = map(builder.matrix, node.inputs)
    builder.elementwise(values, "copy", [new], per_sample=False)
    return values


def _add_up(builder: Builder, node: Node, ending: _Ending) -> None:
    if node.primitive == "sum_winners":
        _add_winners(builder, node, ending)
        return
    if node.primitive == "sum_rows":
        delta = right_matrix(builder, node.inputs[0])
        whole = Matmul(ending.out, builder.memory.ones(len(delta.rows)), delta)
    else:
        left, right, *late = node.inputs
        (inputs, scaling), delta = left_matrix(builder, left), right_matrix(builder, right)
        last_term = (builder.matrix(late[0]), builder.matrix(late[1])) if late else None
        whole = Matmul(ending.out, inputs, delta, scaling=scaling, last_term=last_term, rounded=node.detail.rounded)
    weights = ending.out.matrix if ending.finish else builder.weights_of.get(delta.matrix)

    def operations(samples: range) -> Iterator[Op]:
        a, b, finish = builder.of_samples(whole.a, samples).T, builder.of_samples(delta, samples), ending.finish
        start = ending.so_far() if samples.start else None
        op = replace(whole, a=a, b=b, start=start, role=Role.GRADIENT, weights=weights)
        if finish and len(b.rows) > profile.this_machine().batch_block:
            finish = replace(finish, room=ending.so_far())
        is_last = samples.stop == builder.batch
        yield replace(op, finish=finish) if is_last else replace(op, out=ending.so_far(), last_term=None)

    builder.add_all(operations)


def _add_winners(builder: Builder, node: Node, ending: _Ending) -> None:
    patches, (delta, winners) = builder.matrix(node.inputs[0]), map(builder.single, node.inputs[1:])
    if delta.matrix.strips[0].stride != winners.matrix.strips[0].stride:  # the kernel steps through them as one
        source, delta = delta, builder.memory.lasting(len(delta.rows), packed(node.shape[1]))
        builder.elementwise(delta, "copy", [source], per_sample=True)
    images, window = patches.matrix.base, patches.matrix.window
    assert images and window
    runs = window.taps * sum(ceil_div(len(strip.columns), LINE) for strip in images.strips)
    sums = builder.memory.lasting(node.shape[1], padded(round_up(runs, RUN_GROUP) * LINE))

    def operations(samples: range) -> Iterator[Op]:
        some, changes, places = (builder.of_samples(view, samples) for view in (patches, delta, winners))
        yield AddWinners(sums, some, changes, places, node.detail, fresh=samples.start == 0)
        if samples.stop == builder.batch:
            yield FinishWinners(ending.out, sums, patches.matrix, ending.finish)

    builder.add_all(operations)
