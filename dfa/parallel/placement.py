"""Which rank owns which slice. Pure: this knows nothing of MPI."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up
from dfa.network import Network, Slice
from dfa.network.block import Block

SNAP = 0.02
"""A cut this close to a layer's edge, as a part of a rank's share, moves to the edge and saves a message."""


@dataclass(frozen=True)
class Placement:
    """Slices go to ranks in the network's order, so neighbouring layers share a node wherever they can."""

    owned: tuple[tuple[Slice, ...], ...]
    """Each rank's slices: at most one of any layer."""
    helper: int

    @property
    def ranks(self) -> int:
        return len(self.owned)

    @cached_property
    def owner(self) -> dict[Slice, int]:
        return {piece: rank for rank, pieces in enumerate(self.owned) for piece in pieces}

    @cached_property
    def layers(self) -> list[list[Slice]]:
        """The slices of each layer."""
        layers: dict[int, list[Slice]] = {}
        for piece in self.owner:
            layers.setdefault(piece.layer, []).append(piece)
        return list(layers.values())

    def describe(self, rank: int) -> str:
        pieces = self.owned[rank]
        whole = [piece.layer for piece in pieces if len(self.layers[piece.layer]) == 1]
        parts = []
        for piece in pieces:
            if piece.layer not in whole:
                parts.append(f"layer {piece.layer}[{piece.start}:{piece.stop}]")
            elif piece.layer == whole[0]:
                parts.append(f"layers {whole[0]}-{whole[-1]}" if len(whole) > 1 else f"layer {piece.layer}")
        if rank == self.helper:
            parts.append("helper")
        return ", ".join(parts) or "idle"


def estimated_costs(network: Network) -> list[float]:
    """Each layer's multiply-adds for one sample: forward, feedback and gradient, in whole vectors."""
    costs = []
    for layer in network.layers:
        feedback = layer.pixels * network.outputs if layer.activation else 0
        costs.append(round_up(layer.width, LINE) * (2 * layer.work / layer.width + LINE * layer.positions + feedback))
    return costs


def place(network: Network, ranks: int, costs: Sequence[float] | None = None, balanced: bool = False) -> Placement:
    """The paper's layout once every layer and the helper can have a rank, unless `balanced`; else equal shares."""
    costs = costs or estimated_costs(network)
    if ranks > len(network.layers) and not balanced:
        return _rank_a_slice(network, ranks, costs)
    return _equal_shares(network, ranks, costs)


def _rank_a_slice(network: Network, ranks: int, costs: Sequence[float]) -> Placement:
    """Each spare rank goes to the layer whose slices cost most. Ranks beyond one a neuron stay idle."""
    widths = [layer.width if layer.sliceable else 1 for layer in network.layers]
    counts = [1] * len(widths)

    def urgency(layer: int) -> tuple[bool, float, int]:
        # Slices narrower than a vector are no faster, so they come last.
        return counts[layer] >= ceil_div(widths[layer], LINE), -costs[layer] / counts[layer], layer

    queue = sorted(urgency(layer) for layer, width in enumerate(widths) if width > 1)
    for _ in range(min(ranks - 1, sum(widths)) - len(widths)):
        layer = heapq.heappop(queue)[-1]
        counts[layer] += 1
        if counts[layer] < widths[layer]:
            heapq.heappush(queue, urgency(layer))
    owned = [
        (Slice(layer, part.start, part.stop),)
        for layer, (block, count) in enumerate(zip(network.layers, counts, strict=True))
        for part in even_parts(range(block.width), count, LINE if count <= ceil_div(block.width, LINE) else 1)
    ]
    return Placement((*owned, *[()] * (ranks - len(owned))), helper=len(owned))


def _equal_shares(network: Network, ranks: int, costs: Sequence[float]) -> Placement:
    """Lays the neurons out in a line, and cuts it into pieces of equal cost."""
    edges = [0.0, *accumulate(costs)]
    share = edges[-1] / ranks
    owned: list[list[Slice]] = [[] for _ in range(ranks)]
    for index, layer in enumerate(network.layers):
        low, high = edges[index : index + 2]
        cuts = [0, *(_cut(layer, low, high, rank * share, SNAP * share) for rank in range(1, ranks)), layer.width]
        for rank, (start, stop) in enumerate(zip(cuts, cuts[1:], strict=False)):
            if start < stop:
                owned[rank].append(Slice(index, start, stop))
    busy = [tuple(pieces) for pieces in owned if pieces]
    # A network too small to fill the ranks leaves one free to be the helper.
    return Placement((*busy, *[()] * (ranks - len(busy))), helper=min(len(busy), ranks - 1))


def _cut(layer: Block, low: float, high: float, position: float, snap: float) -> int:
    """The layer's first neuron that lies past a position on the line, where the layer reaches from `low` to `high`."""
    if min(position - low, high - position) < snap or not layer.sliceable:
        return 0 if position - low < high - position else layer.width
    return min(layer.width, LINE * round((position - low) / (high - low) * ceil_div(layer.width, LINE)))
