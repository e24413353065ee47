"""What a finished run says about itself."""

import math
from typing import Any

from dfa.basics import machine
from dfa.parallel.actions import Compute, Start, Wait
from dfa.parallel.paper_model import paper_model
from dfa.runs.folder import Row
from dfa.training.loop import Loop
from dfa.training.run import Run


def summarise(run: Run, loop: Loop, validation: Row, test: Row, warnings: list[str]) -> dict[str, Any]:
    """The scores are the saved model's."""
    world, device, settings = run.worker.world, run.worker.device, run.settings
    spent, placement = run.training.runner.seconds, run.worker.placement
    # Forward and update work share launches, so the time spent computing is split as their costs are.
    costs = [run.costs.of(piece) for piece in placement.pieces(world.rank)]
    backward = sum(cost.backward + cost.update for cost in costs)
    scoring = run.costs.score if run.worker.is_helper else 0
    update = backward / (sum(map(sum, costs)) + scoring) if backward else 0
    own = {
        "rank": world.rank,
        "owns": placement.describe(world.rank),
        "forward": spent[Compute] * (1 - update),
        "update": spent[Compute] * update,
        "communication": spent[Start],
        "waiting": spent[Wait],
        "parameter_bytes": run.worker.parameter_bytes,
        "peak_bytes": machine.peak_memory(),
    }
    ranks = world.gather_all(own)
    progress, bound = loop.progress, paper_model(run.costs, placement)
    work = sum(world.gather_all(spent[Compute])) / max(1, loop.steps_taken)
    best = progress.rows[progress.best_epoch - 1] if progress.best_epoch else {}
    summary = {
        "rule": settings.rule,
        "feedback": settings.feedback if run.has_feedback else None,
        "status": "stopped" if loop.stopped else "finished",
        "warnings": warnings,
        "notes": run.data.notes,
        "network": str(run.worker.network),
        "device": device.name,
        "processor": machine.processor_name(),
        "ranks": world.size,
        "replicas": settings.replicas,
        "threads": device.threads,
        "cores": world.node_cores,
        "hosts": len(set(world.nodes)),
        "epochs": len(progress.rows),
        "batch_size": run.training.schedule.whole_batch,
        "steps": progress.steps,
        "train_seconds": sum(row["train_seconds"] for row in progress.rows) + progress.epoch_seconds,
        "test_accuracy": None,
        **{f"test_{name}": value for name, value in test.items()},
        "val_accuracy": None,
        **{f"val_{name}": value for name, value in validation.items()},
        "kept_epoch": loop.kept_epoch,
        "best_epoch": best.get("epoch"),
        **{f"best_{name}": value for name, value in best.items() if name.startswith("val_")},
        "paper_model": {"single_step": work, "parallel_step": work / bound, "speedup": bound},
        "rank_seconds": ranks,
    }
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in summary.items()}
