"""Elementwise work on one tensor becomes one activation, with one slope, which a matmul can then do."""

from collections.abc import Sequence
from functools import partial

from dfa import graph
from dfa.formulas.expr import Expr, lift
from dfa.formulas.stored import MOST_NODES, restore, store
from dfa.graph import Node, strides
from dfa.graph.rewriting import Readers, beneath, is_matmul, operands, substituted
from dfa.passes.options import Options


def gather_activations(outputs: Sequence[Node], options: Options) -> list[Node]:
    """Only what follows a matmul is gathered, since each new formula costs a compilation."""
    readers = Readers(outputs)
    sources: dict[Node, Node] = {}
    for node in readers.nodes:
        if node.primitive in ("elementwise", "activation"):
            found = {sources.get(each, each) for each in node.inputs if _number(each) is None}
            if len(found) == 1 and _is_sums(source := found.pop()):
                sources[node] = source
    replacements = {}
    for node, source in sources.items():
        is_last = any(reader not in sources for reader in readers.of(node))
        if is_last and len(formula := store(partial(_as_formula, node, source))) <= MOST_NODES:
            replacements[node] = graph.activation(formula, source)
    return substituted(outputs, replacements)


def _is_sums(node: Node) -> bool:
    """Whether it is a matmul, perhaps with a bias."""
    terms = [term for term, bias in operands(node, "add") if not bias.per_sample]
    return node.per_sample and any(is_matmul(beneath(term)) for term in [node, *terms])


def _number(node: Node) -> float | None:
    base = strides.viewed(node)[0]
    return float(base.detail.item()) if base.primitive == "constant" and base.size == 1 else None


def _as_formula(root: Node, source: Node, a: Expr) -> Expr:
    known = {source: a}

    def formula(node: Node) -> Expr:
        if (number := _number(node)) is not None:
            return lift(number)
        if node not in known:
            arguments = map(formula, node.inputs)
            is_whole = node.primitive == "activation"
            known[node] = restore(node.detail)(*arguments) if is_whole else Expr(node.detail, *arguments)
        return known[node]

    return formula(root)
