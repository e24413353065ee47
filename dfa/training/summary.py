"""What a finished run says about itself."""

import math
from typing import Any

from dfa import machine
from dfa.engine.profile import time_tasks
from dfa.parallel.actions import Compute, Start, Wait
from dfa.parallel.paper_model import is_forward, paper_model
from dfa.parallel.schedule import Task
from dfa.training.loop import Loop, Score
from dfa.training.run import Run


def summarise(run: Run, loop: Loop, test: Score) -> dict[str, Any]:
    world, device, settings = run.worker.world, run.worker.device, run.settings
    spent = dict(run.training.runner.seconds)
    times = _uncontended_times(run)
    # Forward and update work share launches, so the time spent computing is split as the tasks' own times are.
    forward = sum(seconds for task, seconds in times.items() if is_forward(task)) / (sum(times.values()) or 1)
    own = {
        "rank": world.rank,
        "owns": run.worker.placement.describe(world.rank),
        "forward": spent[Compute] * forward,
        "update": spent[Compute] * (1 - forward),
        "communication": spent[Start],
        "waiting": spent[Wait],
        "parameter_bytes": run.worker.parameter_bytes,
    }
    ranks, task_times = zip(*world.gather_all((own, times)), strict=True)
    model = paper_model(task_times)
    best = loop.best or {}
    summary = {
        "rule": settings.rule,
        "feedback": settings.feedback if settings.rule == "dfa" else None,
        "network": str(run.worker.network),
        "device": device.name,
        "processor": machine.processor_name(),
        "ranks": world.size,
        "threads": device.threads,
        "cores": world.node_cores,
        "hosts": len(set(world.nodes)),
        "epochs": len(loop.rows),
        "steps": loop.steps,
        "train_seconds": loop.seconds,
        "test_accuracy": test.accuracy,
        "test_loss": test.loss,
        "val_accuracy": loop.rows[-1]["val_accuracy"],
        "best_epoch": best.get("epoch"),
        "best_val_accuracy": best.get("val_accuracy"),
        "paper_model": {"single_step": model.single, "parallel_step": model.parallel, "speedup": model.speedup},
        "rank_seconds": ranks,
    }
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in summary.items()}


def _uncontended_times(run: Run) -> dict[Task, float]:
    """Ranks that share cores are timed in turns, while the others sleep."""
    world, sweep = run.worker.world, run.training
    steps = sweep.begin(run.data.train.inputs, run.data.train.targets, run.data.orders(run.settings, 1)[0])
    at_once = max(1, world.node_cores // run.worker.device.threads)
    own_turn = world.neighbours.index(world.rank) // at_once
    times = {}
    for turn in range(1 + max(world.gather_all(own_turn))):
        if turn == own_turn:
            times = time_tasks(sweep, run.worker.device, sweep.schedule.tasks[world.rank], len(steps))
        world.rest()
    return times
