"""Times a rank's real tasks on this machine, alone and with no messages."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median
from time import perf_counter

import numpy as np

from dfa.basics import machine
from dfa.basics.parts import power_of_two
from dfa.devices.base import Device, Program
from dfa.devices.memory import Arena
from dfa.engine.learning import Learning, rounded_layers
from dfa.engine.parameters import Parameters
from dfa.engine.sweep import Job, Sweep
from dfa.engine.worker import Worker
from dfa.network.initial import Draws
from dfa.parallel.schedule import Schedule, Task
from dfa.parallel.world import World
from dfa.training.run import Outline

_SHORTEST = 3e-4  # seconds: a quicker task is repeated within one launch
_MOST_REPEATS = 64
_BUDGET, _FEWEST_ROUNDS = 0.08, 3  # for each kind of rank
_LONG = 0.3  # seconds of work that is timed only once
_FIRING, _FIRING_AT_DEPTH = 0.5, 0.75
"""The share of ReLUs that are not zero. More fire in a deep network, which starts near the identity."""
_CACHED_BYTES, _MOST_BYTES = 1 << 20, 1 << 26
"""A rank's weights that stay in its core's own cache, and so many that more would be no slower."""


def time_tasks(device: Device, schedule: Schedule, outline: Outline, rank: int) -> dict[Task, float]:
    """The typical seconds of each. Alone they give the proportions, and all in one launch the total."""
    network, tasks, zeros = schedule.network, schedule.tasks[rank], outline.zeros
    if not tasks:
        return {}
    rounded = rounded_layers(device, network, schedule.whole_batch, zeros.filled)
    learning = Learning([0.0] * len(network.layers), rounded=rounded, stream=network.stream)
    job = Job(
        schedule, schedule.whole_batch * (_MOST_REPEATS + schedule.delay), learning, late_offsets=zeros.late_offsets
    )
    if device.compiles_programs:
        arena = Arena()
        parameters = {piece: Parameters(device, arena, schedule, piece) for piece in schedule.placement.pieces(rank)}
        lowered = Sweep(job, rank, device, arena, parameters).ops
        return {task: max(1e-7, device.estimated_seconds(ops)) for task, ops in lowered.items()}
    sweep = _rehearsal(device, job, outline, rank)
    unlike = {likeness(schedule, task): task for task in tasks}
    groups = [[task] for task in unlike.values()]
    each = dict(zip(unlike, typical_seconds(list(map(sweep.runner.program, groups)), groups), strict=True))
    times = {task: each[likeness(schedule, task)] for task in tasks}
    apart = sum(times.values())
    (together,) = typical_seconds([sweep.runner.program(tasks)], [tasks]) if apart < _LONG else [apart]
    return {task: seconds * together / apart for task, seconds in times.items()}


def likeness(schedule: Schedule, task: Task) -> Hashable:
    """Tasks with the same one take the same time."""
    piece = task.piece and (task.piece.width, schedule.network.layers[task.piece.layer], task.piece.layer == 0)
    return task.kind, len(schedule.rows(task.micros)), task.micros.start > 0, piece


def typical_seconds(programs: Sequence[Program], groups: Sequence[Sequence[Task]]) -> list[float]:
    """Of a tick of each, less its launch. They take turns, so each finds the caches as it does in training."""
    firsts = [max(task.lag for task in group) for group in groups]

    def clock(index: int, repeats: int) -> float:
        began = perf_counter()
        programs[index](firsts[index], firsts[index] + repeats, 0, firsts[index] + repeats)
        return perf_counter() - began

    every = range(len(programs))
    for index in every:  # to touch its memory
        clock(index, 1)
    once = [clock(index, 1) - clock(index, 0) for index in every]
    if sum(once) > _LONG:
        return [max(1e-8, seconds) for seconds in once]
    repeats = [max(1, min(_MOST_REPEATS // 2, int(_SHORTEST / max(1e-7, seconds)))) for seconds in once]
    rounds: list[list[float]] = []
    deadline = perf_counter() + _BUDGET
    while len(rounds) < _FEWEST_ROUNDS or perf_counter() < deadline:
        rounds.append([(clock(index, repeats[index]) - clock(index, 0)) / repeats[index] for index in every])
    return [max(1e-8, median(times)) for times in zip(*rounds, strict=True)]


def crowding_seconds_a_byte(size: int, ranks: int) -> float:
    """How much longer it takes to rewrite so many bytes, when so many ranks each do that at once."""
    ranks = min(ranks, len(machine.usable_cores()))
    if ranks < 2 or size < _CACHED_BYTES:
        return 0.0
    size = min(power_of_two(size), _MOST_BYTES)
    return max(0.0, _rewriting(size, ranks) - _rewriting(size, 1))


@cache
def _rewriting(size: int, threads: int) -> float:
    def rewrite(_: int) -> float:
        values, times = np.ones(size // 4, np.float32), []
        for _ in range(2 * _MOST_BYTES // size + 3):
            began = perf_counter()
            values += 1
            times.append(perf_counter() - began)
        return median(times) / size

    with ThreadPoolExecutor(threads) as pool:
        return median(pool.map(rewrite, range(threads)))


def _rehearsal(device: Device, job: Job, outline: Outline, rank: int) -> Sweep:
    schedule, network, data = job.schedule, job.schedule.network, outline.data
    worker, random = Worker(World(rank), device, [job], data.encoding.device_scaling), np.random.default_rng(0)
    (sweep,) = worker.sweeps
    # Zeros save time, so the layers that other ranks would send have about as many silent units as those here.
    initialiser = str(outline.settings.initialiser)
    firing = _FIRING if initialiser == "lecun" else _FIRING_AT_DEPTH
    for name in worker.tensor_names:
        worker.draw(name, Draws(network, initialiser=initialiser))
    for piece in worker.parameters:
        if piece.layer and not network.layers[piece.layer].input_frame:
            below = sweep.buffers.output(piece.layer - 1)
            for slot in range(below.matrix.slots):
                device.write(below, random.random(below.shape) < firing, slot)
    inputs, targets = data.train.inputs, data.train.targets
    assert inputs is not None and targets is not None
    rows = min(len(inputs), job.samples, max(1, _MOST_BYTES // inputs[0].nbytes))
    some = np.array(inputs[:rows].reshape(rows, -1), np.uint8 if inputs.dtype == np.uint8 else device.dtype)
    sweep.begin(some, targets[:rows], random.integers(0, rows, job.samples, np.int32))
    sweep.set_rates(0, np.ones(_MOST_REPEATS + schedule.delay))
    return sweep
