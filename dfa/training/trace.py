"""A few steps' timeline, in the Trace Event format that Perfetto and chrome://tracing open."""

import json
from time import perf_counter
from typing import Any

from dfa.engine.runner import Event
from dfa.engine.sweep import Sweep
from dfa.engine.worker import Worker
from dfa.parallel.actions import Compute, Start


def traced_leg(worker: Worker, sweep: Sweep, leg: range, steps: int) -> str:
    """Runs a leg with a launch for each task, and returns the trace of its first steps."""
    world, events = worker.world, list[Event]()
    sweep.run(range(0), events)  # binding is not part of the timeline
    world.gather_all(None)
    # Ranks on one host share a clock. Hosts are lined up by the moment that they left the barrier.
    origin = world.gather_all(perf_counter())[world.neighbours[0]]
    sweep.run(leg, events := [])
    own: list[dict[str, Any]] = [
        {
            "ph": "M",
            "name": "thread_name",
            "args": {"name": f"rank {world.rank}: {worker.placement.describe(world.rank)}"},
        }
    ]
    for action, tick, began, ended in events:
        task = action.tasks[0] if isinstance(action, Compute) else None
        step = tick - (task or action).lag
        if step in leg and tick < leg.start + steps:
            kind = task.kind if task else "communication" if isinstance(action, Start) else "waiting"
            name = f"{kind} {task.piece.layer}" if task and task.piece else kind
            times = {"ts": round((began - origin) * 1e6, 2), "dur": round((ended - began) * 1e6, 2)}
            own.append(
                {
                    "ph": "X",
                    "name": name,
                    "cat": "update" if kind in ("sum", "step") else kind,
                    **times,
                    "args": {"step": step},
                }
            )
    everyone = world.gather_all([event | {"pid": 0, "tid": world.rank} for event in own])
    return json.dumps({"traceEvents": [event for rank in everyone for event in rank]})
