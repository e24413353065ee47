"""δa = δh ⊙ f'(a) takes the place of f'(a), and the matmul that makes δh does the multiplying."""

from collections.abc import Sequence

from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, is_matmul, operands, substituted
from dfa.passes.options import Options


def scale_in_place(outputs: Sequence[Node], options: Options) -> list[Node]:
    """A "scaled" node overwrites its slope. With "scaled_above", the block above has done that."""
    readers, replacements = Readers(outputs), {}
    for node in readers.nodes:
        for cotangent, factor in operands(node, "multiply"):
            slope, source = beneath(factor), beneath(cotangent)
            if slope.primitive != "extra" or slope.detail != "slope" or not readers.sole(slope):
                continue
            comes_from_above = source.primitive == "argument" and source.detail.kind == "from above"
            if options.above_is_near and comes_from_above and readers.sole(source):
                replacements[node] = Node("scaled_above", slope.shape, (slope,))
            else:
                replacements[node] = Node("scaled", slope.shape, (cotangent, slope))
    return substituted(outputs, replacements)


def fuse_slope(outputs: Sequence[Node], options: Options) -> list[Node]:
    readers, replacements = Readers(outputs), {}
    for node in readers.each("scaled"):
        cotangent, slope = beneath(node.inputs[0]), node.inputs[1]
        product = cotangent.inputs[0] if cotangent.primitive == "folded" else cotangent
        if is_matmul(product) and product.per_sample and len(product.inputs) == 2 and readers.sole(cotangent):
            replacements[node] = Node("scaled_product", node.shape, (product, slope))
    return substituted(outputs, replacements)
