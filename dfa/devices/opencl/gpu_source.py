"""Writes a plan as OpenCL C: the constants of each routine, and a kernel that calls them in order."""

from collections import Counter
from collections.abc import Iterator, Mapping

from dfa.basics.parts import ceil_div
from dfa.devices.opencl.gpu_plan import GATHERED_AT_ONCE, Call, MatmulRoutine, Plan, RecordRoutine, Work, part_size
from dfa.devices.opencl.gpu_tiles import WARP, Gpu, Method
from dfa.devices.opencl.records import c_name, operands_of
from dfa.devices.opencl.source import defines_of, instance, kernel_text

Routine = MatmulRoutine | RecordRoutine
_SHARED = "gpu.cl", "gpu_team.cl", "gpu_matrix.cl", "gpu_products.cl", "gpu_entries.cl", "gpu_score.cl"
_SUMS = {
    Method.DIRECT: "gpu_sum_direct.cl",
    Method.STAGED: "gpu_sum_staged.cl",
    Method.TENSOR: "gpu_sum_staged.cl",
    Method.ADD_PARTS: "gpu_sum_parts.cl",
}
_OFFSET_PARAMETERS = "out_at", "a_at", "b_at", "start_at", "side_at"
_SCORING_ROOM = 6
"""Numbers of local memory for each work-item."""


def plan_source(plan: Plan, gpu: Gpu) -> str:
    uses = Counter(call.routine for call in plan.calls)
    names = {routine: f"routine_{number}" for number, routine in enumerate(uses)}
    rooms = [each.tile.room(each.product, gpu) for each in uses if isinstance(each, MatmulRoutine)]
    constants: dict[str, object] = {method.name: method.value for method in Method}
    constants |= {
        "GROUP": gpu.group,
        "WARP": WARP,
        "GATHERED_AT_ONCE": GATHERED_AT_ONCE,
        "TENSOR_CORES": gpu.tensor_cores,
    }
    constants |= {"ROOM": max([_SCORING_ROOM * gpu.group // 4, *rooms]), "LEAD_TICKS": plan.lead_ticks}
    parts = [*defines_of(constants), kernel_text(*_SHARED)]
    for routine, name in names.items():
        if isinstance(routine, MatmulRoutine):
            own = _matmul_constants(routine, gpu)
            template = kernel_text("gpu_matmul.cl").replace("THE_SUM;", kernel_text(_SUMS[routine.tile.method]))
        else:
            own = _record_constants(routine)
            template = kernel_text("gpu_record.cl")
        own |= {"NAME": name, "LINKAGE": "INLINE" if uses[routine] == 1 else "SHARED"}
        parts.append(instance(template, own))
    stages = [line for number, stage in enumerate(plan.stages) for line in _stage(number, stage, names)]
    return "\n".join([*parts, kernel_text("gpu_run.cl").replace("STAGES;", "\n".join(stages))])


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
    arguments = name, call.node.op.lag, call.node.ahead, f"job - {jobs_before} + {call.job_offset}", *call.offsets
    return f"CALL({', '.join(map(str, arguments))});"


def _record_constants(routine: RecordRoutine) -> dict[str, object]:
    places = zip(operands_of(routine.record), _OFFSET_PARAMETERS, strict=False)
    return {
        "KIND": routine.kind.__name__,
        "FIELDS": routine.record,
        "PLACE_OPERANDS": ", ".join(f"op.{path}.offset = {parameter}" for (path, _), parameter in places),
        "DO_JOB": f"{c_name(routine.kind)}_job",
        "JOB_SIZE": routine.job_size,
        "LANES": routine.lanes,
    }


def _matmul_constants(routine: MatmulRoutine, gpu: Gpu) -> dict[str, object]:
    product, tile = routine.product, routine.tile
    down, across = ceil_div(product.rows, tile.rows), ceil_div(product.columns, tile.columns)
    rows, columns, depth = down * tile.rows, across * tile.columns, tile.parts * tile.turns * tile.depth
    a_reach = (rows, depth) if product.a_along else (depth, rows)
    b_reach = (columns, depth) if product.b_along else (depth, columns)
    adds = tile.method == Method.ADD_PARTS
    a_staging, b_staging = tile.staging(product)
    return {name.upper(): value for name, value in tile._asdict().items()} | {
        "DEPTH": product.depth if adds else tile.depth,
        "TILES_DOWN": down,
        "TILES_ACROSS": across,
        "PART_SIZE": part_size(product),
        "PASS_RUNS": tile.pass_runs(product, gpu),
        "FIRST_ITEM": routine.first_item,
        "A_MATRIX": product.a.covered(rows, columns) if adds else product.a.covered(*a_reach),
        "A_ALONG": product.a_along,
        "A_PITCH": a_staging.pitch,
        "A_ROOM": a_staging.room,
        "B_MATRIX": product.b.covered(*b_reach),
        "B_ALONG": product.b_along,
        "B_PITCH": b_staging.pitch,
        "B_ROOM": b_staging.room,
        "OUT": product.out.covered(rows, columns),
        "START": product.start.covered(rows, columns),
        "SIDE": product.side.covered(rows, columns),
        "FINISH": product.finish,
        "ACTIVATION": product.activation,
        "STATE_SPACING": product.state_spacing,
        "ROUNDED": product.rounded,
    }
