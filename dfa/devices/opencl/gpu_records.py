"""Shares a record's entries out among a GPU's work-groups, for operations that have no routine of their own."""

from dfa.basics.parts import ceil_div, power_of_two, round_up
from dfa.devices.opencl import records
from dfa.devices.opencl.gpu_costs import ENTRIES
from dfa.devices.opencl.gpu_routines import RecordRoutine
from dfa.devices.opencl.gpu_stages import Node
from dfa.devices.opencl.gpu_tiles import WARP, Gpu
from dfa.devices.opencl.gpu_work import Call, Work
from dfa.devices.opencl.records import ImageRecord, MatrixRecord

GATHERED_AT_ONCE, CELLS_AT_ONCE = 16, 4
"""Inputs, and pooling cells, that a work-item reads before it writes any."""
MOST_CHAINED_ROWS = 8
"""That a work-group takes through a chain of matmuls, or scores at once."""
_TERMS_AT_ONCE = 8


def record_work(node: Node, record: MatrixRecord | ImageRecord, gpu: Gpu, rows_a_job: int = 0) -> Work:
    """A job is as many rows as given, or a fair share."""
    (rows, columns), lanes = _entries(record), 0
    entries = rows * columns
    if isinstance(record, records.Score):
        lanes = min(power_of_two(columns), gpu.group // MOST_CHAINED_ROWS)
        size = rows_a_job or min(gpu.rows_a_job(rows), gpu.group // lanes)
        jobs, turns = ceil_div(rows, size), 1 + ceil_div(columns, lanes) / 4
    elif isinstance(record, records.Reduce):
        lanes = _summing_lanes(record, gpu)
        size = gpu.group // lanes
        jobs, turns = ceil_div(entries, size), ceil_div(record.depth, lanes * _TERMS_AT_ONCE)
    else:
        reads = {records.Gather: GATHERED_AT_ONCE, records.Pool: CELLS_AT_ONCE, records.Unpool: CELLS_AT_ONCE}
        at_once = gpu.group * reads.get(type(record), 1)
        size = rows_a_job * columns or round_up(ceil_div(entries, gpu.units), gpu.group)
        jobs, turns = ceil_div(entries, size), ceil_div(size, at_once)
    routine = RecordRoutine(type(record), records.without_offsets(record), size, lanes)
    offsets = tuple(operand.offset for _, operand in records.operands_of(record))
    return Work([Call(routine, (node,), offsets)], jobs, ENTRIES * (1 + turns))


def independent_rows(record: MatrixRecord | ImageRecord) -> int:
    """Its rows, if a job can take some of them through a chain. Otherwise 0."""
    is_by_rows = isinstance(record, records.Gather | records.Score | records.Dropout | records.Elementwise)
    return _entries(record)[0] if is_by_rows else 0


def _entries(record: MatrixRecord | ImageRecord) -> tuple[int, int]:
    """Rows and columns of what one work-item does at a time."""
    if not isinstance(record, ImageRecord):
        return record.rows, record.columns
    cells = record.images * record.picture.cells_down * record.picture.cells_across
    return cells, 1 if isinstance(record, records.GatherImages) else record.channels


def _summing_lanes(record: records.Reduce, gpu: Gpu) -> int:
    """As many as the GPU has to spare, while each has some terms to read at once."""
    spare = ceil_div(gpu.units * gpu.group, record.rows * record.columns)
    most = gpu.group if record.along_rows else WARP
    return min(most, power_of_two(min(spare, ceil_div(record.depth, _TERMS_AT_ONCE))))
