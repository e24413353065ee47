"""Which rank owns which slice. Pure: this knows nothing of MPI."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up
from dfa.network import Network, Slice
from dfa.network.block import Block

SNAP = 0.02
"""A cut this close to a layer's edge, as a part of a rank's share, moves to the edge and saves a message."""


@dataclass(frozen=True)
class Placement:
    """Slices go to ranks in the network's order, so neighbouring layers share a node wherever they can."""

    owned: tuple[tuple[Slice, ...], ...]
    """The slices of each rank of the first replica: at most one of any layer."""
    helper: int
    replicas: int = 1
    """Copies of that pipeline, on the ranks that follow."""

    @property
    def ranks(self) -> int:
        return len(self.owned) * self.replicas

    def replica(self, rank: int) -> int:
        return rank // len(self.owned)

    def twins(self, rank: int) -> range:
        """The rank that has this one's place in each replica."""
        return range(rank % len(self.owned), self.ranks, len(self.owned))

    def pieces(self, rank: int) -> tuple[Slice, ...]:
        return self.owned[rank % len(self.owned)]

    def helps(self, rank: int) -> bool:
        return rank in self.twins(self.helper)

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
        pieces = self.pieces(rank)
        whole = [piece.layer for piece in pieces if len(self.layers[piece.layer]) == 1]
        parts = []
        for piece in pieces:
            if piece.layer not in whole:
                parts.append(f"layer {piece.layer}[{piece.start}:{piece.stop}]")
            elif piece.layer == whole[0]:
                parts.append(f"layers {whole[0]}-{whole[-1]}" if len(whole) > 1 else f"layer {piece.layer}")
        if self.helps(rank):
            parts.append("helper")
        text = ", ".join(parts) or "idle"
        return f"replica {self.replica(rank)}, {text}" if self.replicas > 1 else text


def estimated_costs(network: Network) -> list[float]:
    """Each layer's multiply-adds for one sample: forward, feedback and gradient, in whole vectors."""
    costs = []
    for layer in network.layers:
        feedback = layer.pixels * network.outputs if layer.activation else 0
        costs.append(round_up(layer.width, LINE) * (2 * layer.work / layer.width + LINE * layer.positions + feedback))
    return costs


def place(
    network: Network,
    ranks: int,
    costs: Sequence[float] | None = None,
    balanced: bool = False,
    whole: Collection[int] = (),
) -> Placement:
    """The paper's layout once every layer and the helper can have a rank, unless `balanced`; else equal shares.

    The layers in `whole` are not cut. A head's rank is the helper.
    """
    costs = costs or estimated_costs(network)
    cuts = [layer.sliceable and index not in whole for index, layer in enumerate(network.layers)]
    has_enough = ranks >= len(network.layers) + (0 if network.has_head else 1)
    if has_enough and not balanced:
        owned = _rank_a_slice(network, ranks if network.has_head else ranks - 1, costs, cuts)
    elif any(cuts):
        owned = _equal_shares(network, ranks, costs, cuts)
    else:
        owned = _whole_layers(network, ranks, costs)
    # A network too small to fill the ranks leaves one free to be the helper.
    helper = len(owned) - 1 if network.has_head else min(len(owned), ranks - 1)
    return Placement((*owned, *[()] * (ranks - len(owned))), helper)


def _rank_a_slice(
    network: Network, ranks: int, costs: Sequence[float], cuts: Sequence[bool]
) -> list[tuple[Slice, ...]]:
    """Each spare rank goes to the layer whose slices cost most. Ranks beyond one a neuron stay idle."""
    widths = [layer.width if may_cut else 1 for layer, may_cut in zip(network.layers, cuts, strict=True)]
    counts = [1] * len(widths)

    def urgency(layer: int) -> tuple[bool, float, int]:
        # Slices narrower than a vector are no faster, so they come last.
        return counts[layer] >= ceil_div(widths[layer], LINE), -costs[layer] / counts[layer], layer

    queue = sorted(urgency(layer) for layer, width in enumerate(widths) if width > 1)
    for _ in range(min(ranks, sum(widths)) - len(widths)):
        layer = heapq.heappop(queue)[-1]
        counts[layer] += 1
        if counts[layer] < widths[layer]:
            heapq.heappush(queue, urgency(layer))
    return [
        (Slice(layer, part.start, part.stop),)
        for layer, (block, count) in enumerate(zip(network.layers, counts, strict=True))
        for part in even_parts(range(block.width), count, LINE if count <= ceil_div(block.width, LINE) else 1)
    ]


def _equal_shares(
    network: Network, ranks: int, costs: Sequence[float], cuts: Sequence[bool]
) -> list[tuple[Slice, ...]]:
    """Lays the neurons out in a line, and cuts it into pieces of equal cost."""
    edges = [0.0, *accumulate(costs)]
    share = edges[-1] / ranks
    owned: list[list[Slice]] = [[] for _ in range(ranks)]
    for index, layer in enumerate(network.layers):
        low, high = edges[index : index + 2]
        snap = SNAP * share if cuts[index] else math.inf
        firsts = [0, *(_cut(layer, low, high, rank * share, snap) for rank in range(1, ranks)), layer.width]
        for rank, (start, stop) in enumerate(pairwise(firsts)):
            if start < stop:
                owned[rank].append(Slice(index, start, stop))
    return [tuple(pieces) for pieces in owned if pieces]


def _whole_layers(network: Network, ranks: int, costs: Sequence[float]) -> list[tuple[Slice, ...]]:
    """Runs of layers, the costliest of which costs as little as it can."""

    def runs_within(limit: float) -> list[tuple[Slice, ...]]:
        runs: list[list[Slice]] = []
        load = math.inf
        for index, (layer, cost) in enumerate(zip(network.layers, costs, strict=True)):
            if load + cost > limit:
                runs.append([])
                load = 0
            runs[-1].append(Slice(index, 0, layer.width))
            load += cost
        return list(map(tuple, runs))

    limits = sorted(total for first in range(len(costs)) for total in accumulate(costs[first:]) if total >= max(costs))
    return runs_within(limits[bisect_left(limits, True, key=lambda limit: len(runs_within(limit)) <= ranks)])


def _cut(layer: Block, low: float, high: float, position: float, snap: float) -> int:
    """The layer's first neuron that lies past a position on the line, where the layer reaches from `low` to `high`."""
    if min(position - low, high - position) < snap:
        return 0 if position - low < high - position else layer.width
    return min(layer.width, LINE * round((position - low) / (high - low) * ceil_div(layer.width, LINE)))
