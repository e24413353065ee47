"""Each of a rank's tasks as device operations: its slices' graphs, lowered, between the gathering and the scoring."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dfa import graph
from dfa.devices.memory import View
from dfa.devices.ops import Dropout, Elementwise, Gather, GatherImages, Matmul, Op, Score
from dfa.engine import slice_graph
from dfa.engine.buffers import Buffers
from dfa.engine.learning import Learning
from dfa.engine.parameters import Parameters
from dfa.engine.slice_graph import Situation, SliceGraph, Target
from dfa.engine.slice_memory import SliceMemory
from dfa.graph import Node
from dfa.graph.images import Frame
from dfa.graph.rewriting import Readers
from dfa.lowering import Lowering
from dfa.lowering.builder import stretched
from dfa.lowering.memory import Memory
from dfa.network import Slice
from dfa.parallel.schedule import Task, Value
from dfa.passes.keep_zeros import input_matmuls
from dfa.passes.options import Options
from dfa.rules import cotangents
from dfa.rules.local import READOUT


class Tasks:
    def __init__(
        self,
        buffers: Buffers,
        memory: Memory,
        parameters: Mapping[Slice, Parameters],
        learning: Learning,
        keeps_outputs: bool,
        keeps_zeros: bool,
        keeps_cotangents: bool,
    ) -> None:
        """With `keeps_zeros`, the first layer may take the samples without their late offsets."""
        self._buffers, self._schedule, self._network = buffers, buffers.schedule, buffers.schedule.network
        self._memory, self._parameters, self._learning = memory, parameters, learning
        self._keeps_outputs, self._keeps_zeros, self._keeps_cotangents = keeps_outputs, keeps_zeros, keeps_cotangents
        self.graphs: dict[Slice, SliceGraph] = {}
        self.lowerings: dict[Slice, Lowering] = {}
        self._slopes: dict[Slice, View] = {}
        """Of the slices that leave it to the block above to multiply them."""
        for piece in parameters:
            self._lower(piece)

    def ops(self, task: Task) -> list[Op]:
        rows = self._schedule.rows(task.micros)
        if task.piece is None:
            ops = list(self._score(rows))
        elif task.kind == "sum":
            ops = list(self._sum(task.piece))
        else:
            ops = self.lowerings[task.piece].ops(task.kind, rows)
        if task.kind == "forward" and task.piece and task.piece.layer == 0:
            ops = [*self._gather(task.piece, rows), *ops]
        if self._buffers.first_row:
            ops = [_further_down(op, self._buffers.first_row) for op in ops]
        return [replace(op, lag=task.lag) for op in ops] if task.lag else ops

    def situation(self, piece: Slice) -> Situation:
        schedule, network, learning, index = self._schedule, self._network, self._learning, piece.layer
        block, is_last = network.layers[index], index == network.last
        above = [] if is_last else schedule.placement.layers[index + 1]
        rule = schedule.rule_of(index)
        if rule and rule.route == "direct" and not rule.cotangent and index in learning.stream:
            rule = replace(rule, cotangent=cotangents.identity)
        is_near = len(above) == 1 and above[0] in self._parameters and not self._keeps_cotangents
        options = Options(
            keeps_zeros=self._keeps_zeros and index == 0,
            skips_losers=self._buffers.device.skips_losers,
            packed_input=index == 0 and block.input_frame is not None,
            rounds=index in learning.rounded,
            scatters=self._buffers.device.scatters,
            largest_head=self._buffers.device.largest_head,
            above_is_near=is_near and block.pixels == 1,
        )
        first_unit = sum(layer.width for layer in network.layers[:index]) + piece.start
        drops = learning.dropout and not is_last and len(block.shape) == 1
        return Situation(
            block,
            piece.width,
            network.input_shape(index) if index or block.input_frame else (network.inputs,),
            None if is_last else network.layers[index + 1].input_frame,
            network.error_shape,
            rule,
            options,
            len(above),
            tuple(Target(target.neurons, target in self._slopes) for target in self._targets(piece)),
            steps=bool(learning.rates),
            dropout=graph.Dropping(learning.dropout, first_unit) if drops else None,
            layer=0 if block.sliceable else index,
            is_delayed=schedule.lag(index) > 0,
            mirrored=schedule.passes_back(index) and schedule.rules[index - 1].mirrored,
            spreads_error=schedule.spreads_error(index),
            readout=self._parameters[piece].tensors[READOUT].values.shape if rule and rule.route == "local" else None,
            clip=learning.clip,
            replicas=schedule.sharers,
        )

    def _targets(self, piece: Slice) -> list[Slice]:
        return self._schedule.placement.layers[piece.layer - 1] if self._schedule.passes_back(piece.layer) else []

    def _lower(self, piece: Slice) -> None:
        buffers, own, targets = self._buffers, self._parameters[piece], self._targets(piece)
        step = self.graphs[piece] = slice_graph.optimised(self.situation(piece))
        destinations: dict[Node, View] = {step.forward[0]: buffers.output(piece.layer).cut(None, piece.neurons)}
        for target, cotangent in zip(targets, step.backward, strict=False):
            if target not in self._slopes:
                destinations[cotangent] = buffers.passed_back(piece, target)
        if self._schedule.spreads_error(piece.layer):
            destinations[step.backward[-1]] = buffers.hidden_error()
        if not self._learning.rates:
            destinations |= {node: buffers.gradient(own.tensors[name].values) for name, node in step.update.items()}
        if step.step:
            destinations |= {node: buffers.shared("gradient", piece, name) for name, node in step.update.items()}
        inputs = buffers.output(piece.layer - 1) if piece.layer else self._samples(piece)
        context = SliceMemory(piece, buffers, own, self._learning, inputs, list(map(self._slopes.get, targets)))
        phases = {"forward": step.forward, "backward": step.backward, "update": list(step.update.values())}
        phases["step"] = list(step.step.values())
        lowering = self.lowerings[piece] = Lowering(phases, context, self._memory, destinations)
        for node in graph.ordered(step.outputs):
            if node.primitive == "scaled_above":
                self._slopes[piece] = lowering.place(node).stored

    def _samples(self, piece: Slice) -> View:
        """A device may gather them for each thread, or within the matmuls, if only matmuls read them."""
        matmuls = [] if self._learning.moved_image else input_matmuls(Readers(self.graphs[piece].outputs))
        return self._buffers.samples(sum(node.shape[-1] for node in matmuls if node.primitive == "contract"))

    def _gather(self, piece: Slice, rows: range) -> Iterator[Op]:
        buffers, block, moved = self._buffers, self._network.layers[0], self._learning.moved_image
        out = buffers.of_samples(buffers.samples(), rows)
        if image := (block.input_shape[0], block.input_shape[1]) if block.input_frame else moved:
            moves = buffers.moves().cut(rows) if moved else None
            yield GatherImages(out, buffers.scaling(), image, block.input_frame or Frame(image), moves, samples=rows)
        elif out.matrix.copies:
            yield Gather(out, buffers.scaling(), samples=rows)

    def _sum(self, piece: Slice) -> Iterator[Op]:
        """This replica's part of the gradients, added in the replicas' order."""
        buffers, own = self._buffers, self._buffers.replica
        total = buffers.place_of(Value("total", own, piece, replica=own))
        replicas = range(self._schedule.sharers)
        so_far, *terms = (buffers.place_of(Value("gradient", own, piece, replica=other)) for other in replicas)
        for term in terms:
            yield Elementwise(total, "add", (so_far, term), samples=range(len(total.rows)))
            so_far = total

    def _score(self, samples: range) -> Iterator[Op]:
        """e = (softmax(a_N) - y) / n, or the like for another loss."""
        buffers, scored = self._buffers, self._schedule.scored
        rows = stretched(samples, self._network.positions)
        outputs = buffers.output(self._network.last).cut(rows)
        if self._keeps_outputs or not scored:
            yield from _joined(buffers.predictions().cut(rows), outputs, rows)
        if scored:
            if len(outputs.matrix.strips) > 1:
                yield from _joined(buffers.joined_outputs().cut(rows), outputs, rows)
                outputs = buffers.joined_outputs().cut(rows)
            yield Score(
                outputs, buffers.error().cut(rows), buffers.scores().cut(rows), self._network.positions, samples=rows
            )


def _further_down(op: Op, samples: int) -> Op:
    """For a replica whose share starts at this sample of the batch. Only these operations care which they have."""
    if isinstance(op, Matmul):
        return replace(op, first_sample=samples)
    if isinstance(op, Gather | GatherImages | Dropout | Score):
        shift = samples * (op.positions if isinstance(op, Score) else 1)
        return replace(op, samples=range(op.samples.start + shift, op.samples.stop + shift))
    return op


def _joined(out: View, source: View, rows: range) -> Iterator[Op]:
    for strip in source.strips():
        yield Elementwise(out.cut(None, strip.columns), "copy", (source.cut(None, strip.columns),), samples=rows)
