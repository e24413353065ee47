"""What a rule may use, for one sample and one slice of a block."""

from collections.abc import Sequence
from dataclasses import dataclass

from dfa import graph
from dfa.basics.parts import LINE, round_up
from dfa.errors import DfaError
from dfa.graph import Name, Node, Shape
from dfa.graph.samples import sum_products
from dfa.tracing import ShapeError, Tensor


class Feedback:
    """The fixed matrix B. `B @ v` takes a tensor shaped like the error, and has the block's shape.

    In a language model each position has an error of its own, and all share one B.
    """

    def __init__(self, output: Node, error_shape: Shape) -> None:
        self._output, self._error_shape = output, error_shape
        pixels, width = output.matrix_shape
        columns = feedback_columns(pixels if len(error_shape) == 1 else 1, width)
        self.stored = graph.argument((error_shape[-1], columns), Name("feedback"))

    def __matmul__(self, vector: Tensor) -> Tensor:
        if vector.shape != self._error_shape:
            raise ShapeError(f"B multiplies shape {self._error_shape}, and not {vector.shape}")
        if vector.ndim > 1:
            return vector @ Tensor(self.stored)
        product = (vector.reshape(1, -1) @ Tensor(self.stored)).node
        if self._output.matrix_shape[0] > 1:
            product = Node("folded", self._output.matrix_shape, product.inputs)
        return Tensor(graph.reshape(product, self._output.shape))

    def __array__(self, *_: object, **__: object) -> None:
        raise DfaError("B can only multiply from the left, as in given.feedback @ given.error")

    def gradient(self, signal: Node) -> Node:
        """That of the output weights, if they read this block."""
        row = self._output
        if row.matrix_shape[0] > 1:
            row = Node("unfolded", self.stored.shape[1:], (row,))
        return sum_products(signal, row)


def feedback_columns(pixels: int, width: int) -> int:
    """Bᵀ has each pixel's columns in whole cache lines, so that a row of the product is an image as it is stored."""
    return width if pixels == 1 else pixels * round_up(width, LINE)


@dataclass(frozen=True)
class Arrivals:
    output: Tensor
    """The block's own, h."""
    error: Tensor
    """Direct rules: e, the gradient of the batch's mean loss by the network's outputs, or by the input of its head."""
    signal: Tensor
    """Direct rules: e, unless the rule has a `signal` formula."""
    feedback: Feedback
    """Direct rules: B."""
    from_above: Sequence[Tensor]
    """Layerwise rules: each slice of the block above gives a term of the gradient by h."""
