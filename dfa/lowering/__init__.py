"""A graph as device operations. The trainer and `dfa.tensor` both come through here."""

from collections.abc import Callable, Mapping, Sequence

from dfa.devices.memory import View
from dfa.devices.ops import Op
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, depth_first, expanded, is_matmul
from dfa.lowering import gradients, images, matmuls, rows, sequences
from dfa.lowering.builder import Builder, Instruction
from dfa.lowering.context import Context, Place
from dfa.lowering.lifetimes import Lifetimes, Turn, sources, stored_under
from dfa.lowering.memory import Memory

LOWERINGS: dict[str, Callable[[Builder, Node], View]] = {
    "elementwise": rows.elementwise,
    "reduce": rows.reduce,
    "take": rows.take,
    "scatter_add": rows.scatter_add,
    "dropout_mask": rows.dropout_mask,
    "batch_mean": rows.batch_mean,
    "error": rows.error,
    "attention": sequences.attention,
    "attention_back": sequences.attention,
    "scaled": rows.scaled,
    "scaled_above": rows.scaled_above,
    "contract": matmuls.contract,
    "activated": matmuls.activated,
    "folded": matmuls.folded,
    "unfolded": matmuls.unfolded,
    "scaled_product": matmuls.scaled_product,
    "pool": images.pool,
    "framed": images.pool,
    "pooled": images.pooled,
    "unpool": images.unpool,
    "pick": images.pick,
    "spread_winners": images.spread_winners,
    "turned": images.turned,
    "sum_rows": gradients.total,
    "sum_products": gradients.total,
    "sum_winners": gradients.total,
    "step": gradients.step,
    "assigned": gradients.assigned,
    "fused_step": gradients.fused_step,
}
"""Each adds a node's operations, and says where the node is stored."""


def lowerable(outputs: Sequence[Node], largest_head: float) -> list[Node]:
    """The graph with expansions in place of what the device does not do."""
    readers = Readers(outputs)

    def stays(node: Node) -> bool:
        if node.primitive == "patches":
            return _only_multiplied(node, readers)
        if node.primitive in ("attention", "attention_back"):
            head_size = node.inputs[0].shape[-1] // (3 * node.detail.heads)
            return head_size <= largest_head and all(source.per_sample == node.per_sample for source in node.inputs)
        return node.primitive in LOWERINGS

    in_parts = any(node.primitive.startswith("attention") and not stays(node) for node in readers.nodes)
    return depth_first(expanded(outputs, stays)) if in_parts else expanded(outputs, stays)


def _only_multiplied(patches: Node, readers: Readers) -> bool:
    """Whether they are just the left-hand matrix of matmuls, which can read them from the images."""

    def multiplies(reader: Node) -> bool:
        if (
            reader.primitive == "permute"
            and not patches.per_sample
            and reader.matrix_shape == patches.matrix_shape[::-1]
        ):
            return _only_multiplied(reader, readers)
        is_product = is_matmul(reader) or reader.primitive in ("sum_products", "sum_winners")
        return is_product and patches not in map(beneath, reader.inputs[1:])

    return all(map(multiplies, readers.of(patches)))


class Lowering:
    def __init__(
        self, phases: Mapping[str, Sequence[Node]], context: Context, memory: Memory, destinations: Mapping[Node, View]
    ) -> None:
        """`phases` has the outputs of each task, in order. Those in `destinations` end up there."""
        self._batch, lifetimes = context.batch, Lifetimes(phases)
        builder = self._builder = Builder(context, memory, lifetimes, {beneath(n): v for n, v in destinations.items()})
        self._instructions: dict[str, list[Instruction]] = {}
        for phase, outputs in phases.items():
            builder.instructions = self._instructions[phase] = []
            for node in lifetimes.order[phase]:
                assert node.primitive in LOWERINGS, f"{node.primitive} needs an `expand` in PRIMITIVES, or a lowering"
                builder.turn = lifetimes.turn[node]
                builder.store(node, LOWERINGS[node.primitive](builder, node))
                lifetimes.readers.subtract(sources(node))
                builder.release(source for source in sources(node) if not lifetimes.readers[source])
            for node in filter(destinations.__contains__, outputs):
                builder.turn = lifetimes.turn[stored_under(node)]
                if (made := builder.matrix(node)) != destinations[node]:
                    builder.elementwise(destinations[node], "copy", [made], node.per_sample)
                builder.release([])

    def place(self, node: Node) -> Place:
        """Of a stored node that lasts."""
        return self._builder.place(node)

    def ops(self, phase: str, samples: range) -> list[Op]:
        due = {Turn.FIRST: samples.start == 0, Turn.EACH: True, Turn.LAST: samples.stop == self._batch}
        return [op for turn, operations in self._instructions[phase] if due[turn] for op in operations(samples)]
