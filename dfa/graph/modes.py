"""What differs between training and predicting: dropout, and the statistics of batch normalisation."""

from dfa import graph
from dfa.graph import Node, strides
from dfa.graph.rewriting import substituted


def batch_mean(x: Node) -> Node:
    """Each sample gets the mean over its micro-batch. No other primitive lets samples affect each other."""
    return Node("batch_mean", x.shape, (x,))


def statistic(of_batch: Node, running: Node) -> Node:
    """The batch's own in training. Otherwise a parameter, which training keeps as a running mean of those."""
    return Node("statistic", of_batch.shape, (of_batch, running))


def at_rest(output: Node) -> Node:
    """As it predicts."""
    masks = [node for node in graph.ordered([output]) if node.primitive == "dropout_mask"]
    return with_running_statistics(substituted([output], {mask: graph.filled(1, mask.shape) for mask in masks})[0])


def with_running_statistics(output: Node) -> Node:
    return substituted([output], {node: node.inputs[1] for node in _statistics(output)})[0]


def with_batch_statistics(output: Node) -> tuple[Node, dict[str, Node]]:
    """Each statistic comes too, by the name of the parameter that follows it."""
    statistics = _statistics(output)
    output, *values = substituted([output, *statistics], {node: node.inputs[0] for node in statistics})
    names = (strides.viewed(node.inputs[1])[0].detail.which for node in statistics)
    return output, dict(zip(names, values, strict=True))


def _statistics(output: Node) -> list[Node]:
    return [node for node in graph.ordered([output]) if node.primitive == "statistic"]
