"""The paper's model of the speed-up: forward passes take turns, and updates run at once."""

from collections.abc import Sequence
from typing import NamedTuple

from dfa.network import Network, Slice
from dfa.parallel.placement import Placement


class Cost(NamedTuple):
    """Seconds that a step spends on one layer, or on one slice."""

    forward: float
    backward: float
    update: float


class Costs(NamedTuple):
    network: Network
    layers: Sequence[Cost]
    score: float

    def of(self, piece: Slice) -> Cost:
        share = piece.width / self.network.layers[piece.layer].width
        return Cost(*(seconds * share for seconds in self.layers[piece.layer]))

    def totals(self) -> list[float]:
        """Each layer's whole cost. The helper's work counts with the last."""
        return [sum(cost) + (self.score if index == self.network.last else 0) for index, cost in enumerate(self.layers)]


class Prediction(NamedTuple):
    """Seconds a step, with a core for each rank and free messages."""

    single: float
    parallel: float

    @property
    def speedup(self) -> float:
        return self.single / self.parallel


def paper_model(costs: Costs, placement: Placement) -> Prediction:
    """T_parallel = Σ forward + the slowest rank's updates. Backprop's backward passes take turns too.

    The costs are those of one replica's share of the batch.
    """
    serial = sum(max(cost.forward + cost.backward for cost in map(costs.of, pieces)) for pieces in placement.layers)
    updates = max(sum(costs.of(piece).update for piece in pieces) for pieces in placement.owned)
    return Prediction(sum(costs.totals()) * placement.replicas, serial + costs.score + updates)
