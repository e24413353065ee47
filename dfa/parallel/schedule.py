"""What each rank computes in a tick, in order, as plain data.

Schedules hold computation only. `needs` and `makes` say what depends on what, and the messages,
the deadlock check and the simulator all follow from those two.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from dfa.basics.parts import LINE, ceil_div, even_parts, round_up, row_stride
from dfa.network import Network, Slice
from dfa.parallel.placement import Placement
from dfa.parallel.replicas import WIDTH, Shared
from dfa.rules import Rules
from dfa.rules.rule import Rule


class Task(NamedTuple):
    """At tick t, a task works on step t - lag."""

    kind: Literal["forward", "score", "backward", "update", "sum", "step"]
    """With replicas, an update only finds its gradients. They are then summed, and the weights stepped."""
    piece: Slice | None
    """None for `score`, the helper's task."""
    micros: range
    lag: int = 0
    replica: int = 0


class Value(NamedTuple):
    """One micro-batch of a slice's output, of the error, or of what backprop passes from `source` down to `target`.

    The hidden error is the one by a head's input. A gradient or a total is one part of a slice's, which `micro`
    numbers: see replicas.py.
    """

    kind: Literal["output", "error", "hidden error", "back", "gradient", "total"]
    micro: int
    source: Slice | None = None
    target: Slice | None = None
    replica: int = 0
    """That makes it."""

    @property
    def is_between_replicas(self) -> bool:
        return self.kind in ("gradient", "total")

    @property
    def may_be_rounded(self) -> bool:
        """The error by the outputs is too small to be worth it."""
        return self.kind != "error"


def lag(delay: int, layer: int, last: int) -> int:
    """How many steps a layer's update trails its forward pass: the delay at the first layer, none at the last."""
    return ceil_div(delay * (last - layer), last) if last else 0


@dataclass(frozen=True)
class Schedule:
    network: Network
    placement: Placement
    whole_batch: int
    rule: str | None = None
    """None runs only the forward pass."""
    micro_batches: int = 1
    delay: int = 0
    scored: bool = True
    """Whether there are targets to compare the outputs with."""
    splits: bool = False
    """Whether replicas share each batch. Otherwise each goes through its samples on its own."""

    @property
    def sharers(self) -> int:
        return self.placement.replicas if self.splits else 1

    @property
    def batch(self) -> int:
        """A replica's rows. Any that lie past the whole batch count for nothing."""
        return ceil_div(self.whole_batch, self.sharers)

    def first_row(self, rank: int) -> int:
        """Of a rank's replica, in the whole batch."""
        return self.placement.replica(rank) * self.batch if self.splits else 0

    def shared(self, piece: Slice) -> Shared:
        if piece not in self._shared:
            self._shared[piece] = Shared.of(self.network, piece, self.rule_of(piece.layer) or Rule(), self.sharers)
        return self._shared[piece]

    @cached_property
    def _shared(self) -> dict[Slice, Shared]:
        return {}

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.rule or "frozen")

    def rule_of(self, layer: int) -> Rule | None:
        """None if it does not learn. The last layer always learns from the error itself."""
        rule = Rule() if layer == self.network.last else self.rules[layer]
        return rule if self.rule and rule.route != "none" else None

    def passes_back(self, layer: int) -> bool:
        return layer > 0 and self.rules[layer - 1].route == "layerwise"

    def spreads_error(self, layer: int) -> bool:
        return layer == self.network.last and self.network.has_head and "direct" in self.rules.routes

    def _goes_backward(self, layer: int) -> bool:
        is_layerwise = layer < self.network.last and self.rules[layer].route == "layerwise"
        return is_layerwise or self.passes_back(layer) or self.spreads_error(layer)

    @cached_property
    def micro_rows(self) -> list[range]:
        return even_parts(range(self.batch), self.micro_batches)

    def rows(self, micros: range) -> range:
        return range(self.micro_rows[micros[0]].start, self.micro_rows[micros[-1]].stop)

    def lag(self, layer: int) -> int:
        return lag(self.delay, layer, self.network.last) if self.rules[layer].route == "direct" else 0

    def needs(self, task: Task) -> list[Value]:
        others = (replica for replica in range(self.sharers) if replica != task.replica)
        if task.kind == "sum":
            return [Value("gradient", task.replica, task.piece, replica=other) for other in others]
        if task.kind == "step":
            return [Value("total", other, task.piece, replica=other) for other in others]
        return [value._replace(replica=task.replica) for value in self._needed_in_pipeline(task)]

    def makes(self, task: Task) -> list[Value]:
        return [value._replace(replica=task.replica) for value in self._made(task)]

    def _needed_in_pipeline(self, task: Task) -> list[Value]:
        layers, piece = self.placement.layers, task.piece
        if piece is None:
            return [Value("output", micro, source) for micro in task.micros for source in layers[-1]]
        if task.kind == "forward":
            below = layers[piece.layer - 1] if piece.layer else []
            return [Value("output", micro, source) for micro in task.micros for source in below]
        rule = self.rule_of(piece.layer)
        if not rule or rule.route == "local" or (task.kind == "update" and self._goes_backward(piece.layer)):
            return []
        if rule.route == "layerwise":
            return [Value("back", micro, source, piece) for micro in task.micros for source in layers[piece.layer + 1]]
        if self.network.has_head and piece.layer < self.network.last:
            return [Value("hidden error", micro) for micro in task.micros]
        return [Value("error", micro) for micro in task.micros]

    def _made(self, task: Task) -> list[Value]:
        piece = task.piece
        if piece is None:
            return [Value("error", micro) for micro in task.micros]
        if task.kind == "forward":
            return [Value("output", micro, piece) for micro in task.micros]
        if task.kind == "update":
            is_last = task.micros.stop == len(self.micro_rows)
            return [Value("gradient", part, piece) for part in range(self.sharers) if is_last and part != task.replica]
        if task.kind in ("sum", "step"):
            return [Value("total", task.replica, piece)] if task.kind == "sum" else []
        below = self.placement.layers[piece.layer - 1] if self.passes_back(piece.layer) else []
        values = [Value("back", micro, piece, target) for micro in task.micros for target in below]
        return values + [Value("hidden error", micro) for micro in task.micros if self.spreads_error(piece.layer)]

    def layout(self, value: Value) -> tuple[int, int, int]:
        """A value's rows for each sample, its columns, and its row stride. Every rank lays it out alike."""
        if value.target:
            layer, width = self.network.layers[value.target.layer], value.target.width
            return layer.pixels, width, round_up(width, LINE) if layer.pixels > 1 else row_stride(width)
        if value.source:
            widest = max(piece.width for piece in self.placement.layers[value.source.layer])
            return self.network.stored_rows(value.source.layer + 1), value.source.width, row_stride(widest)
        width = self.network.outputs * (2 if self.rules.signal else 1)
        if value.kind == "hidden error":
            width = self.network.error_shape[-1]
        return self.network.positions, width, row_stride(width)

    def numbers(self, value: Value) -> int:
        """The length of a value's message."""
        if value.source and value.is_between_replicas:
            return self.shared(value.source).part_rows * WIDTH
        tall, width, stride = self.layout(value)
        return (len(self.micro_rows[value.micro]) * tall - 1) * stride + round_up(width, LINE)

    def maker(self, value: Value) -> int:
        first = self.placement.owner[value.source] if value.source else self.placement.helper
        return self.placement.twins(first)[value.replica]

    def lag_of(self, value: Value) -> int:
        """Of the task that makes it."""
        return self.lag(value.source.layer) if value.source and value.is_between_replicas else 0

    @cached_property
    def readers(self) -> dict[Value, list[int]]:
        """The other ranks that need each value."""
        readers: dict[Value, list[int]] = {}
        for rank, tasks in enumerate(self.tasks):
            for value in dict.fromkeys(value for task in tasks for value in self.needs(task)):
                if self.maker(value) != rank:
                    readers.setdefault(value, []).append(rank)
        return readers

    @cached_property
    def tasks(self) -> list[list[Task]]:
        pipeline = [self._tasks(rank) for rank in range(len(self.placement.owned))]
        replicas = range(self.placement.replicas)
        return [[task._replace(replica=replica) for task in tasks] for replica in replicas for tasks in pipeline]

    def _tasks(self, rank: int) -> list[Task]:
        pieces = self.placement.owned[rank]
        count = len(self.micro_rows)
        micros = even_parts(range(count), count)
        scoring = [None] if rank == self.placement.helper else []
        forward = [
            [Task("forward" if piece else "score", piece, micro) for piece in (*pieces, *scoring)] for micro in micros
        ]
        ahead = min(self._stages_after[rank], count - 1)
        backward = [
            [Task("backward", piece, micro) for piece in reversed(pieces) if self._goes_backward(piece.layer)]
            for micro in micros
        ]
        if "layerwise" in self.rules.routes:
            # One forward, one backward, once enough micro-batches are under way to fill the later stages.
            pairs = zip(forward[ahead:], backward, strict=False)
            turns = [*forward[:ahead], *(first + second for first, second in pairs), *backward[count - ahead :]]
            groups = [range(count)]
        else:
            # When this rank's forward passes end, all errors are back but those still in the later stages.
            turns = [first + second for first, second in zip(forward, backward, strict=True)]
            groups = even_parts(range(count), ceil_div(count, count - ahead))
        tasks = [task for turn in turns for task in turn]
        if self.rule is None:
            return tasks
        updates = [
            Task("update", piece, group, self.lag(piece.layer))
            for piece in pieces
            if self.rule_of(piece.layer)
            for group in (groups if self.lag(piece.layer) == 0 else [range(count)])
        ]
        if self.placement.ranks > 1:
            updates.sort(key=lambda task: (-task.lag, task.micros.start))
            # Each slice's gradient travels while the later ones are worked out.
            shared = [task._replace(micros=range(count)) for task in updates if task.micros.stop == count]
            sums, steps = (
                [task._replace(kind="sum") for task in shared],
                [task._replace(kind="step") for task in shared],
            )
            return tasks + updates + (sums + steps if self.sharers > 1 else [])
        # With nobody waiting, each update is put off until just before the layer's next forward pass.
        # The arithmetic is the same, and the weights cross the memory bus once instead of twice.
        for update in updates:
            tasks.insert(tasks.index(Task("forward", update.piece, range(1))), update._replace(lag=update.lag + 1))
        return tasks

    @cached_property
    def _stages_after(self) -> list[int]:
        """For each rank, the most ranks that its output still passes through before the error is known."""
        placement = self.placement
        stages = [0] * len(placement.owned)
        for rank in reversed(range(placement.helper)):
            top = placement.owned[rank][-1].layer
            above = placement.layers[top + 1] if top < self.network.last else []
            later = [stages[placement.owner[piece]] for piece in above] or [0]
            stages[rank] = max(1 + max(later), stages[rank + 1])
        return stages
