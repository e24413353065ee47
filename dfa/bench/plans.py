"""Computes the speed-up that the CPU's plans allow on many threads. It needs no more cores than one."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from dfa.bench import jobs
from dfa.bench.markdown import microseconds, table
from dfa.bench.workloads import CONVOLUTIONAL, STANDARD, Workload
from dfa.devices.opencl import cpu_costs, runtime
from dfa.devices.opencl.cpu import CpuDevice
from dfa.devices.opencl.cpu_plan import Plan
from dfa.devices.opencl.limits import CoreLimits
from dfa.engine.learning import Learning
from dfa.engine.sweep import Job, Sweep
from dfa.engine.worker import Worker
from dfa.formulas.traced import Formulas
from dfa.network.initial import Draws
from dfa.parallel.placement import place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World

THREADS = 2, 4, 8, 16, 32, 64
_STEPS = 20


def planned(workload: Workload, threads: int) -> tuple[Worker, Plan]:
    """A DFA step on dense inputs."""
    found = next(device for device in runtime.find_devices() if not runtime.is_gpu(device))
    device, network = (
        CpuDevice(found, Formulas(optimizer=workload.optimizer), "float32", threads, only_plans=True),
        workload.network,
    )
    schedule = Schedule(network, place(network, 1), workload.batch, "dfa")
    job = Job(schedule, _STEPS * workload.batch, Learning([0.0] * len(network.layers)), keeps_outputs=False)
    worker = Worker(World(), device, [job], np.ones((2, 1)))
    return worker, device.planner.plan([op for task in schedule.tasks[0] for op in worker.sweeps[0].ops[task]], threads)


def measure() -> dict[str, Any]:
    rows, rate = [], CoreLimits().flop_a_second()
    for workload in *STANDARD, CONVOLUTIONAL:
        worker, alone = planned(workload, 1)
        assert isinstance(worker.device, CpuDevice)
        cycles, flop_a_cycle = alone.cycles_a_tick(), 4 * worker.device.shape.width
        gains = [cycles / planned(workload, threads)[1].cycles_a_tick() for threads in THREADS]
        seconds = {"estimated": cycles * flop_a_cycle / rate, "measured": _seconds_a_step(worker, worker.sweeps[0])}
        rows.append({"workload": str(workload), "gains": gains, **seconds})
    return {"rows": rows}


def _seconds_a_step(worker: Worker, sweep: Sweep) -> float:
    network, samples = worker.network, _STEPS * sweep.schedule.batch
    for name in worker.tensor_names:
        worker.draw(name, Draws(network))
    inputs = np.random.default_rng(0).integers(0, 256, (samples, network.inputs), np.uint8)
    steps = sweep.begin(inputs, np.zeros((samples, 1), np.float32), np.arange(samples, dtype=np.int32))
    sweep.set_rates(0, np.ones(_STEPS))
    times = []
    for _ in range(3):
        began = perf_counter()
        sweep.run(steps)
        times.append((perf_counter() - began) / _STEPS)
    return min(times)


def as_table(result: Mapping[str, Any]) -> str:
    rows = [
        [
            row["workload"],
            *(microseconds(row[name]) for name in ("measured", "estimated")),
            *(f"{gain:.1f}x" for gain in row["gains"]),
        ]
        for row in result["rows"]
    ]
    return "\n\n".join(
        [
            "# What the plans allow on many threads: computed, not measured",
            f"For the vectors of {jobs.hardware()}. Each speed-up divides the estimated cycles of a DFA step on one "
            "thread by those of the plan for more. It counts all work, gathering, packing, scoring and the optimizer "
            f"included, and every wait, with {cpu_costs.SIGNAL_CYCLES} cycles for a signal to cross. It counts no "
            "cache misses and no skipped zeros, so real cores will gain less. The first two columns check the "
            "estimates on one thread. Written by `python -m dfa.bench plans`.",
            table(
                ["Network, batch, optimizer", "Measured µs", "Estimated µs", *(f"{n} threads" for n in THREADS)], rows
            ),
        ]
    )
