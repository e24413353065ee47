"""What the trainer asks of a layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar

from dfa import graph
from dfa.graph import Name, Node, Shape
from dfa.graph.images import Frame
from dfa.graph.rewriting import beneath, is_function
from dfa.graph.weights import Weights, weights_of
from dfa.tracing import Tensor


class Block(ABC):
    """A function of one sample, with named parameters. It has no backward pass: autodiff derives that.

    Blocks are immutable and hashable, so that equal ones share their graphs.
    """

    sliceable: ClassVar[bool] = True
    """Whether ranks may share its output's last axis, which is then the first axis of every parameter."""
    width: int
    """The length of that axis: neurons, or channels."""
    inputs: int
    """How many each neuron has."""
    activation: str | None
    """The name that --activation gave it. None for the output layer."""

    bias = True
    """False for a built-in block that was made without."""

    @property
    @abstractmethod
    def input_shape(self) -> Shape:
        """How it reads a sample, if it is the first block."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """Of its output."""

    @abstractmethod
    def parameters(self, width: int) -> dict[str, Shape]:
        """Of a slice this wide, as a model file has them."""

    @abstractmethod
    def apply(self, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def as_json(self) -> dict[str, Any]:
        """For a model file."""

    @abstractmethod
    def words(self) -> list[int | str]:
        """What --layers calls it."""

    @property
    def input_frame(self) -> Frame | None:
        """If it reads an image: the frame of zeros that the image is best stored in."""
        return None

    @property
    def is_residual(self) -> bool:
        """Whether its output is its input, with something added."""
        terms = [traced(self)]
        while terms:
            term = beneath(terms.pop())
            if term.primitive == "argument" and term.per_sample:
                return term.shape == self.shape
            terms += term.inputs if is_function(term, "add") else ()
        return False

    @property
    def mixes_samples(self) -> bool:
        """Whether it has batch normalisation."""
        return self.uses("batch_mean")

    def uses(self, primitive: str) -> bool:
        return any(node.primitive == primitive for node in graph.ordered([traced(self)]))

    @property
    def pixels(self) -> int:
        """Rows of its output."""
        return math.prod(self.shape[:-1])

    @property
    def positions(self) -> int:
        """Where its weights are applied, in one sample."""
        return self.pixels

    @property
    def work(self) -> int:
        """Multiply-adds in one sample's forward pass."""
        return self.inputs * self.width * self.positions

    @property
    def numbers(self) -> int:
        """That a sample takes within it, roughly."""
        return self.positions * self.width

    def matrices(self) -> list[str]:
        """The parameters with two axes or more."""
        return [name for name, shape in self.parameters(self.width).items() if len(shape) > 1]

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameters(self.width).values()))


@lru_cache(256)
def traced(block: Block) -> Node:
    """The output, from arguments named "input" and "parameter"."""
    return _traced(block, block.width)


@lru_cache(256)
def weights_in(block: Block, width: int) -> dict[str, Weights]:
    """The parameters that a slice multiplies by, which are stored as their matmuls read them."""
    return weights_of(_traced(block, width))


def stored_shape(block: Block, width: int, name: str) -> tuple[int, int]:
    """Weights are stored as their matmul reads them, with a column for each neuron."""
    weights = weights_in(block, width).get(name)
    return (weights.terms, weights.columns) if weights else graph.argument(block.parameters(width)[name]).matrix_shape


def _traced(block: Block, width: int) -> Node:
    x = graph.argument(block.input_shape, Name("input"), per_sample=True)
    shapes = block.parameters(width)
    parameters = {name: Tensor(graph.argument(shape, Name("parameter", name))) for name, shape in shapes.items()}
    return block.apply(Tensor(x), parameters).node
