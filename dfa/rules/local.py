"""Local losses (Nøkland and Eidnes 2019): a block learns from a linear readout of its own, and waits for nothing."""

from dfa import graph
from dfa.graph import Node, Shape
from dfa.graph.autodiff import pull_back
from dfa.tracing import Tensor
from dfa.tracing.networks import avg_pool, normalise

READOUT = "_readout"
"""Its name among a layer's tensors, which no block's parameter can have."""
_GRID = 4
"""An image is averaged down to about this many cells each way."""


def cotangents(h: Node, readout: Node, is_language: bool) -> tuple[Node, Node]:
    """The local loss's gradients by the block's output, and by the readout."""
    outputs = (_features(Tensor(h), is_language) @ Tensor(readout)).node
    error = Node("error", outputs.shape, (outputs,))
    by_output, by_readout = pull_back(outputs, error, [h, readout])
    return by_output, by_readout


def feature_count(shape: Shape, is_language: bool) -> int:
    return _features(Tensor(graph.argument(shape)), is_language).shape[-1]


def _features(h: Tensor, is_language: bool) -> Tensor:
    if is_language:
        return normalise(h)
    if h.ndim == 3:
        return avg_pool(h, (max(1, h.shape[0] // _GRID), max(1, h.shape[1] // _GRID))).reshape(-1)
    return h if h.ndim == 1 else h.reshape(-1, h.shape[-1]).mean(axis=0)
