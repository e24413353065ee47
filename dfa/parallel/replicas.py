"""What the replicas of a slice add up in each step, and where it lies in their one buffer.

The buffer is cut into a part for each replica. Each adds up its own part, in the order of the replicas, and sends the
sums to all the others. So a replica sends less than twice the buffer however many there are, and the order of a sum
does not depend on how layers are sliced, as it would in MPI's own reduction.
"""

import math
from typing import NamedTuple

from dfa.basics.parts import LINE, ceil_div, round_up
from dfa.network import Network, Slice
from dfa.network.block import stored_shape
from dfa.rules.arrivals import feedback_columns
from dfa.rules.local import READOUT
from dfa.rules.rule import Rule

WIDTH = 256
"""Of the buffer, as a matrix. Threads share its rows."""


class Spot(NamedTuple):
    """A gradient's place in the buffer."""

    offset: int
    rows: int
    columns: int
    stride: int


class Shared(NamedTuple):
    spots: dict[str, Spot]
    part_rows: int

    @staticmethod
    def of(network: Network, piece: Slice, rule: Rule, replicas: int) -> "Shared":
        block = network.layers[piece.layer]
        shapes = {name: stored_shape(block, piece.width, name) for name in block.parameters(piece.width)}
        if rule.learns_feedback:
            pixels = math.prod(network.feedback_image(piece.layer))
            shapes["feedback"] = network.error_shape[-1], feedback_columns(pixels, piece.width)
        if rule.route == "local" and (readout := network.tensor_shape(READOUT, piece.layer)):
            shapes[READOUT] = readout[1], readout[0]
        spots, size = {}, 0
        for name, (rows, columns) in shapes.items():
            spots[name] = Spot(size, rows, columns, round_up(columns, LINE))
            size += rows * spots[name].stride
        return Shared(spots, max(1, ceil_div(size, replicas * WIDTH)))

    def part(self, replica: int) -> range:
        return range(replica * self.part_rows, (replica + 1) * self.part_rows)
