"""What a finished run says about itself."""

import math
from typing import Any

from dfa import machine
from dfa.parallel.actions import Compute, Start, Wait
from dfa.parallel.paper_model import paper_model
from dfa.training.loop import Loop, Score
from dfa.training.run import Run


def summarise(run: Run, loop: Loop, test: Score) -> dict[str, Any]:
    world, device, settings = run.worker.world, run.worker.device, run.settings
    spent, placement = run.training.runner.seconds, run.worker.placement
    # Forward and update work share launches, so the time spent computing is split as their costs are.
    costs = [run.costs.of(piece) for piece in placement.owned[world.rank]]
    backward = sum(cost.backward + cost.update for cost in costs)
    update = backward and backward / (sum(map(sum, costs)) + run.costs.score * run.worker.is_helper)
    own = {
        "rank": world.rank,
        "owns": placement.describe(world.rank),
        "forward": spent[Compute] * (1 - update),
        "update": spent[Compute] * update,
        "communication": spent[Start],
        "waiting": spent[Wait],
        "parameter_bytes": run.worker.parameter_bytes,
    }
    ranks = world.gather_all(own)
    model = paper_model(run.costs, placement)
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
