"""A gradient goes from the registers into the optimizer's step, and is never stored."""

from collections.abc import Sequence

from dfa import graph
from dfa.graph import Node
from dfa.graph.rewriting import Readers, beneath, substituted
from dfa.passes.options import Options


def fuse_optimizer(outputs: Sequence[Node], options: Options) -> list[Node]:
    """Weights that are used twice have a sum of gradients, which must be stored first."""
    readers, replacements = Readers(outputs), {}
    for step in readers.each("step"):
        gradient, parameter = beneath(step.inputs[0]), step.inputs[1]
        if gradient.primitive in graph.SUMS_OVER_SAMPLES and readers.sole(gradient):
            replacements[step] = Node("fused_step", step.shape, (gradient, parameter))
    return substituted(outputs, replacements)
