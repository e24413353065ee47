"""Measures latency and bandwidth between two ranks, over the very links that training uses. Prints JSON."""

from __future__ import annotations

import json
import sys
from time import perf_counter
from typing import TYPE_CHECKING

from dfa.cli.command import run_command

if TYPE_CHECKING:
    from dfa.parallel.world import World


def main(world: World) -> None:
    import numpy as np

    from dfa.config.settings import Settings
    from dfa.devices.choose import Demand, open_device
    from dfa.engine.sweep import Job
    from dfa.engine.worker import Worker
    from dfa.formulas.traced import Formulas
    from dfa.network import Network, Slice
    from dfa.parallel.placement import Placement
    from dfa.parallel.schedule import Schedule

    settings = Settings(device=sys.argv[1], threads=1)
    device = open_device(world, settings, Formulas(), Demand(), print)

    def round_trip(transport: str, batch: int, width: int) -> float:
        """A layer's output goes one way and a tiny error comes back, with no arithmetic."""
        placement = Placement(((Slice(0, 0, width),), (Slice(1, 0, 2),)), helper=1)
        job = Job(
            Schedule(Network.dense(1, [width], 2, ["relu"]), placement, batch, "dfa"),
            batch,
            skipped=("forward", "score", "update"),
        )
        (sweep,) = Worker(world, device, [job], np.ones((2, 1)), transport).sweeps
        times = []
        for _ in range(9):
            began = perf_counter()
            sweep.runner.run(range(200))
            times.append((perf_counter() - began) / 200)
        return float(np.median(times))

    wires = {}
    for transport in "auto", "messages":
        small, large = round_trip(transport, 1, 16), round_trip(transport, 128, 512)
        wires[transport] = small / 2, 128 * 512 * 4 / max(large - small, 1e-7)
    if world.rank == 0:
        print(json.dumps(wires))


if __name__ == "__main__":
    run_command(main)
