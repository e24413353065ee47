"""Estimates how long a work-group takes over a job. Plans follow from these, not from timings, so they repeat.

Times are in nanoseconds on an NVIDIA H200. Only their ratios matter to a plan.
"""

from operator import mul
from typing import NamedTuple

from dfa.basics.parts import ceil_div, round_up
from dfa.devices.opencl.gpu_layout import RUN, Addressing, Product
from dfa.devices.opencl.gpu_tiles import WARP, Gpu, Method, Tile

MEETING = 1080
"""Of all work-groups, timed as a stage with no work."""
ENTRIES = 350
"""A turn of a loop that reads entries and writes them. An estimate, within 15% of pooling's measured times."""
NANOSECONDS_A_BYTE = 0.02
"""That a work-group moves through the L2 cache, while all the others do too. It and the next three are estimates."""
ATTENTION_PRODUCT = 10
"""For each run that an item of attention reads from local memory."""
WARPGROUP_JOB, WARPGROUP_TURNS = 2500, {2: 500, 4: 850}
"""The start of a warp-groups' tile, and a turn of it, by its blocks across."""
_SCHEDULERS = 4
"""Warps that a multiprocessor can start an instruction for at once."""
_SECTOR_BYTES, _LINE_RUNS = 32, 8
"""The least that comes from the L2 cache, and the most that the L1 cache looks up at once."""


class Efforts(NamedTuple):
    """What a job has to do, or the time that one of each takes."""

    job: float
    turns: float
    products: float
    """Multiply-adds that the busiest scheduler starts."""
    reads: float
    """Of operands into a warp's registers."""
    lookups: float
    """Of operands' cache lines."""
    operand_bytes: float
    meetings: float
    slice_sums: float
    finishes: float
    """Runs that the busiest scheduler reads or writes in the epilogue."""
    finished_bytes: float


PRICES = {
    Method.DIRECT: Efforts(0, 283, 1.91, 0, 0.498, 0, 0, 4.38, 6.56, 0.0129),
    Method.STAGED: Efforts(460, 0, 0.633, 0.249, 0.141, 0.0226, 18.3, 6.23, 14.9, 0.0116),
    Method.TENSOR: Efforts(783, 41.6, 0.329, 0, 1.03, 0.0147, 0, 19.5, 13.1, 0.00959),
    Method.ADD_PARTS: Efforts(190, 0, 1.09, 0, 0.004, 0, 95.3, 0, 9.19, 0.0119),
}
"""A least-squares fit of the relative error, to tiles drawn at random for the benchmarks' matmuls.

Each tile was timed as a stage of its own, with its real epilogue.
"""


def job_time(tile: Tile, product: Product, gpu: Gpu) -> float:
    return float(sum(map(mul, efforts(tile, product, gpu), PRICES[tile.method])))


def efforts(tile: Tile, product: Product, gpu: Gpu) -> Efforts:
    warps, squares = ceil_div(tile.items, WARP), tile.turns * tile.steps
    busiest, depth = ceil_div(warps, _SCHEDULERS), tile.turns * tile.depth
    rows, columns = min(tile.rows, product.rows), min(tile.columns, product.columns)
    pass_runs = tile.pass_runs(product, gpu)
    passes = tile.item_runs // pass_runs
    own_runs, matrices = passes * ceil_div(pass_runs, tile.slices), product.held + product.written
    sector = _SECTOR_BYTES // gpu.number_bytes
    lines = sum(
        count if along else round_up(count, sector)
        for count, along in [(rows, product.a_along), (columns, product.b_along)]
    )
    return Efforts(
        job=1,
        turns=tile.turns,
        products=busiest * squares * RUN * RUN * tile.item_runs,
        reads=warps * squares * (tile.item_rows + tile.item_columns),
        lookups=_lookups(tile, product),
        operand_bytes=depth * lines * gpu.number_bytes,
        meetings=passes if tile.slices > 1 else 0,
        slice_sums=own_runs * tile.slices if tile.slices > 1 else 0,
        finishes=busiest * own_runs * matrices,
        finished_bytes=rows * round_up(columns, sector) * matrices * gpu.number_bytes,
    )


def _lookups(tile: Tile, product: Product) -> float:
    """A warp's instruction takes one for each cache line that it touches."""
    total, depth = 0.0, tile.turns * tile.depth
    if tile.is_staged:
        for matrix, along, lines in (product.a, product.a_along, tile.rows), (product.b, product.b_along, tile.columns):
            row_runs = (tile.depth if along else lines) // RUN
            total += _pieces(matrix) * depth * lines / RUN / min(row_runs, _LINE_RUNS)
        return total
    # A warp spans some items across, some down, and some slices.
    down = min(tile.down, max(2, ceil_div(WARP, tile.across)))
    across = min(tile.across, WARP // down)
    slices = min(tile.slices, ceil_div(WARP, down * across))
    factors = (
        (product.a, product.a_along, down, tile.item_rows),
        (product.b, product.b_along, across, tile.item_columns),
    )
    for matrix, along, items, reads in factors:
        touched = items * ceil_div(slices, _LINE_RUNS) if along else slices * ceil_div(items, _LINE_RUNS)
        total += _pieces(matrix) * reads * touched
    return total * ceil_div(tile.items, WARP) * tile.turns * tile.steps


def _pieces(matrix: Addressing) -> int:
    """In which a run is read."""
    return 1 if matrix.aligned else RUN
