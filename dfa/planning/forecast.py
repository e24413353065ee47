"""The one model of a step's time. `--plan`, `--advise` and the benchmarks' simulations all ask it.

Each kind of rank's real tasks are timed here, and the simulator walks them with their messages. Ranks that share a
host then pay for sharing its memory bandwidth, and its cores if they outnumber those.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from dfa.basics.parts import ceil_div
from dfa.config.settings import Settings
from dfa.devices.base import Device
from dfa.devices.choose import open_device
from dfa.parallel.actions import Compute, Wait, actions
from dfa.parallel.paper_model import paper_model
from dfa.parallel.schedule import Schedule, Task, Value
from dfa.parallel.simulator import Cluster, Wire, simulate
from dfa.parallel.world import World
from dfa.planning import timing
from dfa.training.console import Console
from dfa.training.loop import LEG_SECONDS, STEPS_A_DELAY
from dfa.training.run import Outline

NETWORKS = {"infiniband": Wire(1.5e-6, 12e9), "ethernet": Wire(50e-6, 117e6)}
"""Nominal figures for 100 Gb/s InfiniBand and gigabit Ethernet."""
MAIL, MESSAGES = Wire(0.3e-6, 6e9), Wire(4e-6, 6e9)
"""Within a host: from round trips of 64 bytes and 256 KiB between two ranks, on AMD EPYCs."""
_LAUNCH = 60e-6
"""Of a kernel between two messages, where another thread must run it. From a tiny network on two hosts."""
_SWITCH = 7e-6
"""For a rank to give its core to another, and to get it back. Fitted to the default job on 5 and 15 ranks."""
_LEG, _SAMPLE = 150e-6, 25e-9
"""The host's own work: for a launch of many steps, and to shuffle and score a sample. Estimates."""


class Plan(NamedTuple):
    """The choices that concern the ranks."""

    ranks: int
    rule: str = "dfa"
    micro_batches: int = 1
    delay: int = 0
    placement: str = "paper"
    replicas: int = 1
    transport: str = "auto"

    @staticmethod
    def of(settings: Settings, ranks: int) -> Plan:
        return Plan(ranks, *(getattr(settings, name) for name in Plan._fields[1:]))

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "ranks"}


class Hosts(NamedTuple):
    """Where the ranks would run. Each core is taken to be as fast as one of this machine's."""

    ranks_each: int
    cores_each: int
    link: Wire = NETWORKS["ethernet"]

    def __str__(self) -> str:
        return f"{self.ranks_each} ranks and {self.cores_each} cores a host"


class Forecast(NamedTuple):
    step: float
    busy: list[float]
    """Each rank's seconds of work in a step."""


class Forecaster:
    def __init__(self, settings: Settings, world: World | None = None) -> None:
        """`world` is a lone process."""
        self._world, self._devices = world or World(), dict[int, Device]()
        self.outline = Outline.draw_up(self._world, replace(settings, replicas=1), Console(False))
        self.network, self.batch = self.outline.description.network, self.outline.batch
        self._timed: dict[object, list[float]] = {}

    def forget_timings(self) -> None:
        self._timed.clear()

    def schedule(self, plan: Plan) -> Schedule:
        outline = self._outline_of(plan)
        return outline.schedule(outline.placement(plan.ranks))

    def ideal_bound(self, plan: Plan) -> float:
        """The paper's speed-up, as a run with this plan reports it."""
        outline = self._outline_of(plan)
        return paper_model(outline.costs, outline.placement(plan.ranks))

    def _outline_of(self, plan: Plan) -> Outline:
        return self.outline._replace(settings=replace(self.outline.settings, **plan.settings()))

    def forecast(self, plan: Plan, hosts: Hosts) -> Forecast:
        schedule, neighbours = self.schedule(plan), min(plan.ranks, hosts.ranks_each)
        device = self._device(schedule, max(1, hosts.cores_each // neighbours))
        times = [self._task_seconds(device, schedule, rank) for rank in range(plan.ranks)]
        has_mail = plan.transport == "auto" and device.does_mail
        link = hosts.link._replace(latency=hosts.link.latency + MESSAGES.latency)
        cluster = Cluster(MAIL if has_mail else MESSAGES, link, hosts.ranks_each, rounds=plan.transport == "bf16")
        if plan.ranks > neighbours or (plan.ranks > 1 and not has_mail and device.threads > 1):
            _add_launches(times, schedule, hosts.ranks_each if has_mail else 1)

        def step_seconds() -> float:
            steady, drain = simulate(schedule, lambda rank, task: times[rank][task], cluster, device.dtype.itemsize)
            steps = ceil_div(self.outline.data.training_rows, self.batch)
            leg = min(self.outline.settings.steps or steps, steps, STEPS_A_DELAY * plan.delay or LEG_SECONDS / steady)
            return steady + (drain + _LEG) / max(1, leg) + _SAMPLE * self.batch

        step = step_seconds()
        if neighbours > 1 and device.shares_memory:
            at_work = sum(sum(own.values()) for own in times) / step * neighbours / plan.ranks
            _add_contention(times, schedule, device, min(at_work, hosts.cores_each))
            step = step_seconds()
        busy = [sum(own.values()) for own in times]
        if neighbours > hosts.cores_each:
            waits = sum(isinstance(each, Wait) for rank in range(neighbours) for each in actions(schedule, rank))
            step = max(step, (sum(busy[:neighbours]) + waits * _SWITCH) / hosts.cores_each)
        return Forecast(step, busy)

    def _device(self, schedule: Schedule, cores: int) -> Device:
        """With the threads that a rank of the run would choose."""
        outline, demand = self.outline, self.outline.demand._replace(stage=self.network.step_work(schedule.batch, True))
        threads = min(outline.settings.threads or demand.threads(cores), cores, self._world.own_cores)
        if threads not in self._devices:
            settings = replace(outline.settings, threads=threads)
            self._devices[threads] = open_device(self._world, settings, outline.device.formulas, demand, print)
        return self._devices[threads]

    def _task_seconds(self, device: Device, schedule: Schedule, rank: int) -> dict[Task, float]:
        """Ranks whose tasks have the same shapes are timed once."""
        tasks = schedule.tasks[rank]
        shapes = device.threads, schedule.rule, schedule.sharers, *(timing.likeness(schedule, task) for task in tasks)
        if shapes not in self._timed:
            self._timed[shapes] = [*timing.time_tasks(device, schedule, self.outline, rank).values()]
        return dict(zip(tasks, self._timed[shapes], strict=True))


def _add_launches(times: list[dict[Task, float]], schedule: Schedule, neighbours: int) -> None:
    """One follows each message. Values that stay among so many neighbouring ranks go by mail instead."""

    def is_message(value: Value) -> bool:
        return len({rank // neighbours for rank in (schedule.maker(value), *schedule.readers[value])}) > 1

    for rank, own in enumerate(times):
        follows_one = False
        for action in actions(schedule, rank):
            if not isinstance(action, Compute):
                follows_one |= any(map(is_message, action.values))
            elif follows_one:
                own[action.tasks[0]] += _LAUNCH
                follows_one = False


def _add_contention(times: list[dict[Task, float]], schedule: Schedule, device: Device, at_work: float) -> None:
    """A step moves each weight and its state both ways, which takes longer while other ranks move theirs."""
    bytes_a_weight = (1 + device.formulas.states) * device.dtype.itemsize
    for rank, own in enumerate(times):
        sizes = {}
        for piece in schedule.placement.pieces(rank):
            layer = schedule.network.layers[piece.layer]
            sizes[piece] = layer.parameter_count * piece.width // layer.width * bytes_a_weight
        delay = timing.crowding_seconds_a_byte(sum(sizes.values()), round(at_work))
        for piece, task in {task.piece: task for task in own if task.piece}.items():  # each slice's last
            own[task] += sizes[piece] * delay
