"""Measures what each layer costs on a device, alone and with no messages."""

import math
from time import perf_counter

import numpy as np

from dfa.devices.base import Device, Program
from dfa.devices.memory import Arena
from dfa.engine.learning import Learning, rounded_layers
from dfa.engine.parameters import Parameters
from dfa.engine.sweep import Job, Sweep
from dfa.engine.worker import Worker
from dfa.network import Network
from dfa.network.block import Block
from dfa.network.initial import Draws
from dfa.parallel.paper_model import Cost, Costs
from dfa.parallel.placement import estimated_costs, place
from dfa.parallel.schedule import Schedule, Task
from dfa.parallel.world import World

_SHORTEST = 2e-4  # seconds: a quicker task is repeated within one launch
_MOST_REPEATS = 32
BUDGET = 0.02  # seconds of timing


def measure_costs(
    device: Device, network: Network, batch: int, rule: str, filled: float, budget: float = BUDGET
) -> Costs:
    """Times a stand-in of bounded size, and scales each layer's cost from its nearest likeness there.

    `filled` is the share of the first layer's inputs that are not zero.
    """
    if not network.is_dense:  # other blocks have no likeness, so a small batch of the real network must do
        stand_in, rows = network, min(batch, 4)
    else:
        hidden, rule = network.layers[:-1][:4], rule.partition(",")[0]
        widths, activations = [min(layer.width, 512) for layer in hidden], [str(layer.activation) for layer in hidden]
        stand_in, rows = (
            Network.dense(min(network.inputs, 1024), widths, min(network.outputs, 512), activations),
            min(batch, 128),
        )
    times = time_layers(device, stand_in, rows, rule, filled, budget)

    def scaled(index: int, layer: Block, work: float) -> Cost:
        likeness = min(
            range(len(stand_in.layers)), key=lambda i: (_distance(stand_in.layers[i], layer), abs(i - index))
        )
        factor = work / sample_work[likeness] * batch / rows
        return Cost(*(seconds * factor for seconds in times.layers[likeness]))

    sample_work = estimated_costs(stand_in)
    layers = list(map(scaled, range(len(network.layers)), network.layers, estimated_costs(network)))
    return Costs(network, layers, times.score * batch / rows * network.outputs / stand_in.outputs)


def _distance(one: Block, other: Block) -> float:
    return abs(math.log(one.inputs / other.inputs)) + abs(math.log(one.width / other.width))


def time_layers(
    device: Device, network: Network, batch: int, rule: str, filled: float, budget: float = BUDGET
) -> Costs:
    schedule = Schedule(network, place(network, 1), batch, rule)
    times: dict[tuple[str, int | None], float] = {
        (task.kind, task.piece and task.piece.layer): seconds
        for task, seconds in time_tasks(device, schedule, filled, budget=budget).items()
    }
    kinds = "forward", "backward", "update"
    layers = [Cost(*(times.get((kind, index), 0.0) for kind in kinds)) for index in range(len(network.layers))]
    return Costs(network, layers, times["score", None])


def time_tasks(
    device: Device, schedule: Schedule, filled: float, rank: int = 0, budget: float = BUDGET
) -> dict[Task, float]:
    """The best seconds for each task of one rank, with no messages.

    Tasks take turns, so each finds the caches as it does in training.
    """
    network, samples = schedule.network, schedule.whole_batch * _MOST_REPEATS
    rounded = rounded_layers(device, network, schedule.whole_batch, filled)
    job = Job(schedule, samples, Learning([0.0] * len(network.layers), rounded=rounded))
    if device.compiles_programs:
        arena = Arena()
        parameters = {piece: Parameters(device, arena, schedule, piece) for piece in schedule.placement.pieces(rank)}
        lowered = Sweep(job, rank, device, arena, parameters).ops
        return {task: max(1e-7, device.estimated_seconds(ops)) for task, ops in lowered.items()}
    worker, random = Worker(World(rank), device, [job], np.array([[1.0], [0.0]])), np.random.default_rng(0)
    (sweep,) = worker.sweeps
    # Zeros save time, so about half the units are silent, here and in the layers that other ranks would send.
    for name in network.parameter_names():
        worker.draw(name, Draws(network))
    for piece in worker.parameters:
        if piece.layer and not network.layers[piece.layer].input_frame:
            below = sweep.buffers.output(piece.layer - 1)
            for slot in range(below.matrix.slots):
                device.write(below, random.random(below.shape) < 0.5, slot)
    order = np.arange(samples, dtype=np.int32) % schedule.batch
    sweep.begin(
        (random.random((schedule.batch, network.inputs)) < filled).astype(np.uint8),
        np.zeros((schedule.batch, network.positions if network.is_language else network.outputs), device.dtype),
        order,
    )
    sweep.set_rates(0, np.ones(_MOST_REPEATS))

    def clock(program: Program, lag: int, repeats: int) -> float:
        began = perf_counter()
        program(lag, lag + repeats, 0, repeats)
        device.finish()
        return perf_counter() - began

    programs = {task: sweep.runner.program([task]) for task in schedule.tasks[rank]}
    once = {task: clock(program, task.lag, 1) for task, program in programs.items()}
    launch = min(clock(program, 0, 0) for program in [*programs.values()][:1] * 4)
    repeats = {task: max(1, min(_MOST_REPEATS, int(_SHORTEST / max(1e-7, once[task] - launch)))) for task in once}
    best, deadline = dict.fromkeys(programs, math.inf), perf_counter() + budget
    for turn in range(max(4, int(budget * 200))):
        for task, program in programs.items():
            launch = min(launch, clock(program, 0, 0))  # it can outlast a small task, and the first few are slow
            best[task] = min(best[task], clock(program, task.lag, repeats[task]))
        if turn and perf_counter() > deadline:
            break
    return {task: max(1e-7, (seconds - launch) / repeats[task]) for task, seconds in best.items()}
