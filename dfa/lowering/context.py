"""What a graph's owner tells the lowering: where the arguments lie, and how to lay out the rest."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from dfa.devices.memory import Panel, View
from dfa.devices.ops import Optimize
from dfa.graph import Node
from dfa.graph.images import Frame
from dfa.graph.strides import Strides
from dfa.lowering.memory import padded


class Place(NamedTuple):
    """A tensor, as a way of looking at a stored matrix."""

    stored: View
    strides: Strides
    """Through the matrix's entries, counted row by row."""
    per_sample: bool = False
    """Whether `stored` has such a matrix for each sample of the batch, one below another."""
    frame: Frame | None = None
    """If it is an image that is stored in one."""
    scaling: View | None = None
    """If it is the samples, and they are stored nowhere. See `Matmul`."""


class Context(ABC):
    batch = 1
    slots = 1
    """How many steps' values to keep for a later phase."""

    @property
    def micro_batches(self) -> list[range]:
        return [range(self.batch)]

    @abstractmethod
    def argument(self, node: Node) -> Place: ...

    def panels(self, width: int) -> list[Panel]:
        """Of weights this wide, which their gradients share."""
        return padded(width)

    def optimizer(self, parameter: Node) -> Optimize:
        raise AssertionError("this graph steps nothing")

    def images_at_once(self, numbers: int) -> int:
        """How many images to convolve before pooling them, where each gives this many sums."""
        return sys.maxsize
