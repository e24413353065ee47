"""Predicts a configuration's step time on machines that may not be at hand."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dfa.bench.jobs import python_module
from dfa.config.settings import Settings
from dfa.engine.costs import measure_costs, time_tasks
from dfa.parallel.paper_model import paper_model
from dfa.parallel.placement import Placement
from dfa.parallel.schedule import Schedule, Task
from dfa.parallel.simulator import Cluster, Wire, simulate
from dfa.parallel.world import World
from dfa.training.console import Console
from dfa.training.loop import LEG_SECONDS, STEPS_A_DELAY
from dfa.training.run import Outline

NETWORKS = {"infiniband": Wire(1.5e-6, 12e9), "ethernet": Wire(50e-6, 117e6)}
"""Nominal figures for 100 Gb/s InfiniBand and gigabit Ethernet. Each hop also pays the measured cost of an MPI call."""


class Plan(NamedTuple):
    ranks: int
    rule: str = "dfa"
    micro_batches: int = 1
    delay: int = 0
    placement: str = "paper"

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "ranks"}


@dataclass(frozen=True)
class Wires:
    """Measured between two ranks: the link that one host's ranks use, and plain MPI messages."""

    auto: Wire
    messages: Wire

    @staticmethod
    def measure(device: str, launcher: str | None) -> Wires:
        printed = python_module("dfa.bench.link", [device], 2, launcher)
        return Wires(**{name: Wire(*wire) for name, wire in json.loads(printed.splitlines()[-1]).items()})

    def cluster(self, remote: Wire | None, ranks: int, ranks_a_host: int) -> Cluster:
        if remote is None or ranks <= ranks_a_host:
            return Cluster(self.auto)
        return Cluster(self.messages, remote._replace(latency=remote.latency + self.messages.latency), ranks_a_host)


class Forecaster:
    """Times each kind of rank's real tasks on one core of this machine, and hands them to the simulator."""

    def __init__(self, settings: Settings) -> None:
        outline = Outline.draw_up(World(), replace(settings, threads=1), Console(False))
        self.network, self.batch, self._device = outline.description.network, outline.batch, outline.device
        self._epoch_steps = -(-outline.data.training_rows // self.batch)
        self._filled = outline.zeros.filled
        self._outlines = {outline.settings.rule: outline}
        self._timed: dict[object, list[float]] = {}

    def forget_timings(self) -> None:
        self._timed.clear()

    def step_seconds(self, plan: Plan, cluster: Cluster) -> float:
        schedule = Schedule(self.network, self._placement(plan), self.batch, plan.rule, plan.micro_batches, plan.delay)
        times = [self._task_seconds(schedule, rank) for rank in range(plan.ranks)]
        timing = simulate(schedule, lambda rank, task: times[rank][task], cluster, self._device.dtype.itemsize)
        leg = min(self._epoch_steps, STEPS_A_DELAY * plan.delay or max(1, LEG_SECONDS / timing.steady))
        return timing.steady + timing.drain / leg

    def paper_speedup(self, ranks: int) -> float:
        return paper_model(self._outline("dfa").costs, self._placement(Plan(ranks))).speedup

    def _placement(self, plan: Plan) -> Placement:
        outline = self._outline(plan.rule)
        return outline._replace(settings=replace(outline.settings, placement=plan.placement)).placement(plan.ranks)

    def _outline(self, rule: str) -> Outline:
        if rule not in self._outlines:
            known = next(iter(self._outlines.values()))
            costs = measure_costs(self._device, self.network, self.batch, rule, self._filled)
            self._outlines[rule] = known._replace(settings=replace(known.settings, rule=rule, delay=0), costs=costs)
        return self._outlines[rule]

    def _task_seconds(self, schedule: Schedule, rank: int) -> dict[Task, float]:
        """Ranks whose tasks have the same shapes are timed once."""
        tasks, layers = schedule.tasks[rank], self.network.layers

        def shape(task: Task) -> object:
            piece = task.piece and (task.piece.width, layers[task.piece.layer], task.piece.layer == 0)
            return task.kind, len(schedule.rows(task.micros)), task.micros.start > 0, piece

        shapes = schedule.rule, *map(shape, tasks)
        if shapes not in self._timed:
            times = time_tasks(self._device, schedule, self._filled, rank, budget=0.05) if tasks else {}
            self._timed[shapes] = [*times.values()]
        return dict(zip(tasks, self._timed[shapes], strict=True))
