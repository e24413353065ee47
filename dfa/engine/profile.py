"""Times a rank's tasks one by one, with no messages and no rival for the core."""

from statistics import median
from time import perf_counter

from dfa.devices.base import Device, Program
from dfa.engine.worker import Sweep
from dfa.parallel.schedule import Task

_ROUNDS = 3
_SHORTEST = 1e-4  # seconds: a quicker task is repeated within one launch


def time_tasks(sweep: Sweep, device: Device, tasks: list[Task], steps: int) -> dict[Task, float]:
    """Seconds for each task. This changes the weights, so it belongs after they are saved.

    Tasks take their turns in order, so that each finds the caches as it does in training.
    """

    def clock(program: Program, lag: int, repeats: int) -> float:
        began = perf_counter()
        program(lag, lag + repeats, 0, repeats)
        device.finish()
        return perf_counter() - began

    programs = {task: sweep.runner.program([task]) for task in tasks}
    launch = min((clock(program, 0, 0) for program in [*programs.values()][:1] * 5), default=0)
    first = {task: clock(program, task.lag, 1) - launch for task, program in programs.items()}
    repeats = {task: max(1, min(steps, int(_SHORTEST / max(seconds, 1e-6)))) for task, seconds in first.items()}
    rounds = [
        {task: max(1e-9, clock(program, task.lag, repeats[task]) - launch) / repeats[task] for task, program in programs.items()}
        for _ in range(_ROUNDS if sum(first.values()) < 0.1 else 0)
    ] or [first]
    return {task: median(times[task] for times in rounds) for task in tasks}
