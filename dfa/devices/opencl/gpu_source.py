"""Writes a plan as OpenCL C: the constants of each routine, and a kernel that calls them in order."""

from collections import Counter
from collections.abc import Iterator, Mapping

from dfa.devices.opencl.gpu_layout import BLOCK, RUN
from dfa.devices.opencl.gpu_records import CELLS_AT_ONCE, GATHERED_AT_ONCE
from dfa.devices.opencl.gpu_tiles import WARP, Gpu, Method
from dfa.devices.opencl.gpu_warpgroups import WarpgroupRoutine
from dfa.devices.opencl.gpu_work import Call, Plan, Routine, Work
from dfa.devices.opencl.source import defines_of, instance, kernel_text

_SHARED = (
    "gpu.cl",
    "gpu_team.cl",
    "gpu_matrix.cl",
    "gpu_blocks.cl",
    "gpu_products.cl",
    "gpu_entries.cl",
    "gpu_score.cl",
)


def room_of(plan: Plan, gpu: Gpu) -> int:
    """The runs of local memory that its kernel has."""
    return max([gpu.group // RUN, *(routine.room(gpu) for routine in {call.routine for call in plan.calls})])


def plan_source(plan: Plan, gpu: Gpu) -> str:
    uses = Counter(call.routine for call in plan.calls)
    names = {routine: f"routine_{number}" for number, routine in enumerate(uses)}
    constants: dict[str, object] = {method.name: method.value for method in Method}
    constants |= {
        "GROUP": gpu.group,
        "WARP": WARP,
        "BLOCK": BLOCK,
        "GATHERED_AT_ONCE": GATHERED_AT_ONCE,
        "CELLS_AT_ONCE": CELLS_AT_ONCE,
        "TENSOR_CORES": gpu.tensor_cores,
        "WARPGROUPS": gpu.warpgroups,
        "ROOM": room_of(plan, gpu),
        "LEAD_TICKS": plan.lead_ticks,
    }
    parts = [*defines_of(constants), kernel_text(*_SHARED)]
    for routine, name in names.items():
        # NVIDIA's assembler lets no warp-group instructions overlap in a function that is called.
        is_shared = uses[routine] > 1 and not isinstance(routine, WarpgroupRoutine)
        own = {**routine.constants(gpu), "NAME": name, "LINKAGE": "SHARED" if is_shared else "INLINE"}
        parts.append(instance(routine.template(), own))
    opening = _stage(0, plan.opening, names) if plan.opening else []
    stages = [line for number, stage in enumerate(plan.stages) for line in _stage(number, stage, names)]
    run = kernel_text("gpu_run.cl").replace("OPENING;", "\n".join(opening)).replace("STAGES;", "\n".join(stages))
    return "\n".join([*parts, run])


def _stage(number: int, works: list[Work], names: Mapping[Routine, str]) -> Iterator[str]:
    yield f"if (IN_LAUNCH({number})) {{ FOR_JOBS({sum(work.jobs for work in works)}) {{"
    first = 0
    for work in works:
        yield f"if (job - {first} < {work.jobs}) {{"  # `job` is unsigned, so this is false below `first` too
        for call in work.calls:
            if call.waits:
                yield "sync_group();"
            yield _call(call, names[call.routine], first)
        yield "}"
        first += work.jobs
    yield "} meet(&team); }"


def _call(call: Call, name: str, jobs_before: int) -> str:
    arguments = ", ".join(map(str, (f"job - {jobs_before} + {call.job_offset}", *call.offsets)))
    if not call.nodes:
        return f"{name}(ROUTINE_ARGUMENTS(0), {arguments});"
    when = f"({call.nodes[0].op.lag}, {call.nodes[0].ahead})"
    return f"if (IS_DUE{when}) {name}(ROUTINE_ARGUMENTS(STEP_OF{when}), {arguments});"
