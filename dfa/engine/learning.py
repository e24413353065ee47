"""The settings of training that shape a step's operations."""

from collections.abc import Sequence
from dataclasses import dataclass

from dfa.devices.base import Device
from dfa.graph.images import Pair
from dfa.network import Network

ROUNDED_FROM = 128
"""Inputs and neurons that repay rounding a layer's operands, given a batch of a quarter as many."""


@dataclass(frozen=True)
class Learning:
    rates: Sequence[float] = ()
    """Each layer's learning rate. With none, gradients are left in their buffers and nothing is stepped."""
    decay: float = 0.0
    dropout: float = 0.0
    moved_image: Pair | None = None
    """The size of the samples as images, if they are shifted or mirrored."""
    feedback_rate: float = 1.0
    rounded: Sequence[int] = ()
    """The layers whose matmuls with their weights are in bf16."""
    clip: float | None = None
    """The largest norm of a block's gradient."""
    stream: Sequence[int] = ()
    """The layers whose B is the identity."""


def rounded_layers(device: Device, network: Network, batch: int, filled: float) -> list[int]:
    """Whole layers decide, so that slicing changes no result. `filled` is below 1 if the inputs are mostly zero.

    A first layer then gains more by skipping its zeros.
    """
    return [
        index
        for index, layer in enumerate(network.layers)
        if device.rounds and min(layer.inputs, layer.width, 4 * batch) >= ROUNDED_FROM and (index or filled == 1)
    ]
