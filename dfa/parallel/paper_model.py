"""The paper's model of the speed-up, as an ideal bound: forward passes take turns, and updates run at once.

Work is counted, not timed. So the bound, and the placement that follows from the same counts, always repeat.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dfa.basics.parts import LINE, round_up
from dfa.network import Network, Slice
from dfa.parallel.placement import Placement, estimated_costs
from dfa.rules import Rules

_SCORE_WORK, _STEP_WORK = 40, 16
"""What scoring an output counts as, and stepping a weight or one of its states."""


class Cost(NamedTuple):
    """Multiply-adds that a sample takes on one layer, or on one slice."""

    forward: float
    backward: float
    update: float


class Costs(NamedTuple):
    network: Network
    layers: Sequence[Cost]
    score: float

    @staticmethod
    def counted(network: Network, rule: str, batch: int, states: int, filled: float) -> Costs:
        """`filled` is the share of the inputs that the first layer cannot skip. Later ones skip about half.

        The optimizer has `states` for each weight, and skips none.
        """
        rules, layers = Rules(rule), []
        for index, (layer, total) in enumerate(zip(network.layers, estimated_costs(network), strict=True)):
            forward = round_up(layer.width, LINE) * layer.work / layer.width
            backward = forward if index and rules[index - 1].route == "layerwise" else 0
            share = 1 if index else min(1, 0.1 + 2 * filled)
            stepping = layer.parameter_count * (1 + states) * _STEP_WORK / batch
            layers.append(Cost(forward * share, backward, (total - forward) * share + stepping))
        return Costs(network, layers, _SCORE_WORK * network.outputs * network.positions)

    def of(self, piece: Slice) -> Cost:
        share = piece.width / self.network.layers[piece.layer].width
        return Cost(*(work * share for work in self.layers[piece.layer]))

    def totals(self) -> list[float]:
        """Each layer's whole cost. The helper's work counts with the last."""
        return [sum(cost) + (self.score if index == self.network.last else 0) for index, cost in enumerate(self.layers)]


def paper_model(costs: Costs, placement: Placement) -> float:
    """The speed-up with a core for each rank and free messages, where T_parallel = Σ forward + the slowest rank's
    updates. Backprop's backward passes take turns too.
    """
    serial = sum(max(cost.forward + cost.backward for cost in map(costs.of, pieces)) for pieces in placement.layers)
    updates = max(sum(costs.of(piece).update for piece in pieces) for pieces in placement.owned)
    return sum(costs.totals()) * placement.replicas / (serial + costs.score + updates)
