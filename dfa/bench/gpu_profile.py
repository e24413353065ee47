"""Times each stage of a training step on a GPU, alone but with its barrier."""

from time import perf_counter

from dfa.devices import ops
from dfa.devices.opencl.gpu import GpuDevice
from dfa.devices.opencl.gpu_routines import MatmulRoutine
from dfa.devices.opencl.gpu_rows import RowsRoutine
from dfa.devices.opencl.gpu_tiles import Method
from dfa.devices.opencl.gpu_work import Call
from dfa.training.run import Run

_SECONDS = 0.005


def stage_times(run: Run) -> list[dict[str, object]]:
    """This spoils the run's weights."""
    device, sweep = run.worker.device, run.training
    assert isinstance(device, GpuDevice)
    plan = device.plan([op for task in sweep.schedule.tasks[0] for op in sweep.ops[task]])
    program = device.compiled(plan, sweep.schedule.whole_batch)

    def seconds(stage: int, ticks: int) -> float:
        began = perf_counter()
        program(1, 1 + ticks, 0, 1 + ticks, range(stage, stage + 1))
        return (perf_counter() - began) / ticks

    rows: list[dict[str, object]] = []
    for stage, works in enumerate(plan.stages):
        ticks = max(2, int(_SECONDS / seconds(stage, 4)))
        names = dict.fromkeys(_name(call) for work in works for call in work.calls)
        best = min(seconds(stage, ticks) for _ in range(3))
        rows.append({"work": ", ".join(names), "jobs": sum(work.jobs for work in works), "seconds": best})
    return rows


def _name(call: Call) -> str:
    op = call.nodes[0].op
    if isinstance(call.routine, RowsRoutine):
        return "rows"
    if not isinstance(op, ops.Matmul):
        return "gather" if isinstance(op, ops.GatherImages) else type(op).__name__.lower()
    if isinstance(call.routine, MatmulRoutine) and call.routine.tile.method == Method.ADD_PARTS:
        return "partial sums"
    if op.a.transposed:
        return "update"
    return "feedback" if op.role == ops.Role.BACKWARD else "forward"
