"""A slice's whole step as one graph: its block, the rule's cotangent, and the gradients that autodiff makes of them.

It is written for one sample. Arguments are found by name, in `slice_memory.py`.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from dfa import graph, passes
from dfa.errors import DfaError
from dfa.formulas.stored import Formula
from dfa.graph import Name, Node, Shape, images, modes
from dfa.graph.autodiff import pull_back
from dfa.graph.images import Frame
from dfa.graph.rewriting import substituted
from dfa.graph.samples import summed
from dfa.lowering import lowerable
from dfa.network import mirror_name
from dfa.network.block import Block, stored_shape, traced, weights_in
from dfa.passes.options import Options
from dfa.rules import local
from dfa.rules.arrivals import Arrivals, Feedback
from dfa.rules.local import READOUT
from dfa.rules.rule import Rule
from dfa.tracing import Tensor, tracing
from dfa.tracing.operations import maximum, sqrt

MOMENTUM = 0.1
"""Of batch normalisation's running means."""


class Target(NamedTuple):
    """A slice of the block below, which backprop passes a cotangent to."""

    neurons: range
    scaled_here: bool
    """Whether this slice is to multiply it into that one's slope."""


@dataclass(frozen=True)
class Situation:
    """All that a slice's graph depends on."""

    block: Block
    width: int
    input_shape: Shape
    """As it is stored. The samples are flat, unless a convolution reads them."""
    output_frame: Frame | None
    """That the next block wants."""
    error_shape: Shape
    """Of what direct rules get."""
    rule: Rule | None
    """None if the slice only runs forward."""
    options: Options = Options()
    slices_above: int = 0
    targets: tuple[Target, ...] = ()
    steps: bool = False
    """Whether it is trained, with dropout. Otherwise its gradients are only stored."""
    dropout: graph.Dropping | None = None
    """Of its output."""
    layer: int = 0
    """It makes the dropout within equal blocks differ. Others leave it 0, and so share their graphs."""
    is_delayed: bool = False
    mirrored: bool = False
    """Whether fixed matrices stand in for its weights, for the targets."""
    spreads_error: bool = False
    """Whether it is a head that gives direct rules the error by its input."""
    readout: Shape | None = None
    """Under a local rule: as it is stored."""
    clip: float | None = None
    replicas: int = 1
    """That add up their gradients before the step."""


class SliceGraph(NamedTuple):
    forward: list[Node]
    """The output, and then anything else that the update needs from this moment."""
    backward: list[Node]
    """A cotangent for each target, and then any hidden error."""
    update: dict[str, Node]
    """By the tensor's name: its step, or else its gradient."""
    step: dict[str, Node]
    """With replicas, the steps. They read the totals of what `update` has."""

    @property
    def outputs(self) -> list[Node]:
        return [*self.forward, *self.backward, *self.update.values(), *self.step.values()]

    def with_outputs(self, outputs: Sequence[Node]) -> "SliceGraph":
        nodes = iter(outputs)
        forward, backward = list(islice(nodes, len(self.forward))), list(islice(nodes, len(self.backward)))
        update = dict(zip(self.update, islice(nodes, len(self.update)), strict=True))
        return SliceGraph(forward, backward, update, dict(zip(self.step, nodes, strict=True)))


@lru_cache(512)
def optimised(situation: Situation) -> SliceGraph:
    first = derived(situation)
    outputs = passes.optimised(first.outputs, situation.options)
    return first.with_outputs(lowerable(outputs, situation.options.largest_head))


def derived(situation: Situation) -> SliceGraph:
    """Before the passes."""
    x = graph.argument(situation.input_shape, Name("input"), per_sample=True)
    stored, h, statistics = _forward(situation, x)
    frame = situation.output_frame
    output = images.framed(graph.reshape(h, (1, *h.shape)), frame) if frame and any(frame.corner) else h
    rule = situation.rule
    if rule is None:
        return SliceGraph([output], [], {}, {})

    given, extras = _arrivals(situation, h), dict[str, Node]()
    if situation.readout:
        readout = _parameter(READOUT, situation.readout)
        cotangent, extras[READOUT] = local.cotangents(h, readout, is_language=len(situation.error_shape) > 1)
    else:
        cotangent = _cotangent(rule, given, is_last=not situation.slices_above)
    trained = {name: node for name, node in stored.items() if name not in statistics}
    *gradients, down = pull_back(h, cotangent, [*trained.values(), x])
    if not down.per_sample:  # no gradient reaches the input, yet each sample must pass its zeros down
        down = graph.elementwise("where", down, x, down)
    sums = {name: summed(node) for name, node in [*zip(trained, gradients, strict=True), *extras.items()]}
    forward = [output]
    if situation.is_delayed:  # the weights will have been stepped since, so copies are kept from the forward pass
        copies = {node: graph.elementwise("copy", node) for node in stored.values()}
        sums = dict(zip(sums, _with_weights(list(sums.values()), h, copies), strict=True))
        forward += [node for node in graph.ordered(sums.values()) if node in copies.values()]
    if situation.readout:
        stored[READOUT] = readout
    if rule.learns_feedback:
        stored["feedback"], sums["feedback"] = given.feedback.stored, given.feedback.gradient(given.signal.node)

    # The first weights are stepped last, and are then still in the cache for the next forward pass.
    sums = {name: sums[name] for name in reversed(sums)}
    sums |= {name: _share_of_mean(value, situation.replicas) for name, value in statistics.items()}
    backward = _backward(situation, down, h, stored)
    if situation.replicas == 1:
        return SliceGraph(forward, backward, _steps(situation, sums, stored, statistics), {})
    totals = {name: graph.argument(node.shape, Name("total", name)) for name, node in sums.items()}
    return SliceGraph(forward, backward, sums, _steps(situation, totals, stored, statistics))


def _steps(
    situation: Situation, sums: Mapping[str, Node], stored: Mapping[str, Node], statistics: Container[str]
) -> dict[str, Node]:
    """`sums` has the whole batch's gradients, and the means of its statistics."""
    update = {name: node for name, node in sums.items() if name not in statistics}
    if situation.clip:
        update |= _clipped({name: update[name] for name in reversed(update) if name != "feedback"}, situation.clip)
    if situation.steps:
        update = {name: Node("step", node.shape, (node, stored[name])) for name, node in update.items()}
    return update | {name: _following(mean, stored[name]) for name, mean in sums.items() if name in statistics}


def _backward(situation: Situation, down: Node, h: Node, stored: Mapping[str, Node]) -> list[Node]:
    """From the gradient by the input."""
    passed = down
    if situation.mirrored:
        names = situation.block.matrices()
        mirrors = {stored[name]: _parameter(mirror_name(name), stored[name].shape) for name in names}
        (passed,) = _with_weights([down], h, mirrors)
    backward = [_passed_back(passed, target, index) for index, target in enumerate(situation.targets)]
    if situation.spreads_error:
        backward.append(graph.elementwise("copy", down) if backward else down)  # each has a buffer of its own
    return backward


def _clipped(gradients: Mapping[str, Node], limit: float) -> dict[str, Node]:
    squares = reduce(Tensor.__add__, ((Tensor(node) * Tensor(node)).sum() for node in gradients.values()))
    factor = limit / maximum(sqrt(squares), limit)
    return {name: (Tensor(node) * factor).node for name, node in gradients.items()}


def _share_of_mean(statistic: Node, replicas: int) -> Node:
    each_sample = graph.elementwise("at_least", statistic, statistic)
    mean = Tensor(summed(statistic)) / Tensor(summed(each_sample))
    return (mean / replicas if replicas > 1 else mean).node


def _following(mean: Node, running: Node) -> Node:
    """A running mean's step towards a statistic's mean over the batch."""
    new = Tensor(running) + MOMENTUM * (Tensor(mean) - Tensor(running))
    return Node("assigned", running.shape, (new.node, running))


def _forward(situation: Situation, x: Node) -> tuple[dict[str, Node], Node, dict[str, Node]]:
    """The parameters as they are stored, the block's output, and the batch's statistics."""
    block, stored, parameters = situation.block, {}, {}
    for name, shape in block.parameters(situation.width).items():
        weights = weights_in(block, situation.width).get(name)
        node = stored[name] = _parameter(name, stored_shape(block, situation.width, name))
        parameters[name] = Tensor(
            graph.reshape(graph.permute(node, (1, 0)) if weights and weights.transposed else node, shape)
        )
    h = block.apply(Tensor(graph.reshape(x, block.input_shape) if len(x.shape) == 1 else x), parameters).node
    for rewrite in passes.BEFORE_AUTODIFF:
        (h,) = rewrite([h], situation.options)
    h = _with_dropout(h, situation) if situation.steps else modes.at_rest(h)
    if not situation.rule:
        return stored, modes.with_running_statistics(h), {}
    return stored, *modes.with_batch_statistics(h)


@lru_cache(256)
def activations_in(block: Block) -> list[Formula]:
    """Those that a device may have to compile."""
    outputs = [traced(block)]
    for rewrite in passes.BEFORE_AUTODIFF:
        outputs = rewrite(outputs, Options())
    return [node.detail for node in graph.ordered(outputs) if node.primitive == "activation"]


def _parameter(name: str, shape: Shape) -> Node:
    return graph.argument(shape, Name("parameter", name))


def _with_dropout(h: Node, situation: Situation) -> Node:
    """A block's own dropout gets each step's key."""
    key, replacements = graph.argument((), Name("key"), per_sample=True), {}
    masks = [node for node in graph.ordered([h]) if node.primitive == "dropout_mask"]
    for number, mask in enumerate(masks):
        dropping = mask.detail._replace(first_unit=crc32(f"{situation.layer} {number}".encode()) >> 2)
        replacements[mask] = graph.dropout_mask(key, mask.shape, dropping)
    (h,) = substituted([h], replacements)
    if situation.dropout:
        return graph.elementwise("multiply", h, graph.dropout_mask(key, h.shape, situation.dropout))
    return h


def _arrivals(situation: Situation, h: Node) -> Arrivals:
    def arriving(shape: Shape, kind: str, which: str | int = "") -> Tensor:
        return Tensor(graph.argument(shape, Name(kind, which), per_sample=True))

    errors = situation.error_shape if situation.slices_above else h.shape
    from_above = [arriving(h.shape, "from above", index) for index in range(situation.slices_above)]
    feedback = Feedback(h, situation.error_shape)
    return Arrivals(Tensor(h), arriving(errors, "error"), arriving(errors, "signal"), feedback, from_above)


def _cotangent(rule: Rule, given: Arrivals, is_last: bool) -> Node:
    if is_last:
        return given.error.node
    with tracing():
        cotangent = rule.cotangent_from(given)
    if not isinstance(cotangent, Tensor) or cotangent.shape != given.output.shape:
        raise DfaError(f"a rule's cotangent must have the block's shape, {given.output.shape}, and is {cotangent}")
    own = set(graph.ordered([cotangent.node])).difference(graph.ordered([given.output.node]))
    if any(node.primitive == "dropout_mask" for node in own):
        raise DfaError("a rule cannot use dropout, since its draws would depend on how layers are sliced")
    used = {node.detail.kind for node in graph.ordered([cotangent.node]) if node.primitive == "argument"}
    sent, unsent = {"error", "signal", "feedback"}, {"from above"}
    if rule.route == "layerwise":
        sent, unsent = unsent, sent
    if used & unsent or not used & sent:
        raise DfaError(f"a rule with route={rule.route!r} must use {' or '.join(sorted(sent))}, and no other route's")
    return cotangent.node


def _with_weights(outputs: Sequence[Node], h: Node, others: Mapping[Node, Node]) -> list[Node]:
    """The backward pass with other weights. What the forward pass made of each sample stays as it is."""
    new = {node: node for node in graph.ordered([h]) if node.per_sample} | dict(others)
    for node in graph.ordered(outputs):
        if node not in new:
            new[node] = node.with_inputs(*(new[source] for source in node.inputs))
    return [new[node] for node in outputs]


def _passed_back(cotangent: Node, target: Target, index: int) -> Node:
    own = graph.columns(cotangent, target.neurons)
    if not target.scaled_here:
        return own
    return Node("scaled", own.shape, (own, graph.argument(own.shape, Name("slope below", index), per_sample=True)))
