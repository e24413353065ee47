"""Estimates how long a work-group takes over a job. Plans follow from these, not from timings, so they repeat."""

from dfa.devices.memory import ceil_div
from dfa.devices.opencl.gpu_layout import RUN, Product
from dfa.devices.opencl.gpu_tiles import WARP, Gpu, Method, Tile

MEETING = 1200
ENTRIES = 350

WEIGHTS = {
    Method.DIRECT: dict(
        job=400, turns=250, products=0.6, reads=1.0, traffic=0.008, meets=120, slices=5, finishing=0.5, stored=0.012
    ),
    Method.STAGED: dict(
        job=600,
        turns=40,
        products=0.6,
        reads=0.4,
        copies=0.5,
        traffic=0.005,
        meets=120,
        slices=5,
        finishing=0.5,
        stored=0.012,
    ),
    Method.TENSOR: dict(
        job=600,
        turns=40,
        products=0.1,
        reads=1.0,
        copies=0.5,
        traffic=0.008,
        meets=120,
        slices=5,
        finishing=0.5,
        stored=0.012,
    ),
    Method.ADD_PARTS: dict(job=700, slices=5, stored=0.012),
}


def efforts(tile: Tile, product: Product, gpu: Gpu) -> dict[str, float]:
    warps, squares = ceil_div(tile.items, WARP), tile.turns * tile.steps
    busiest = ceil_div(warps, 4)
    depth = tile.turns * tile.depth
    a_cost, b_cost = (1 if matrix.aligned else RUN for matrix in (product.a, product.b))
    arrays = product.held + product.written
    rows, columns = min(tile.rows, product.rows), min(tile.columns, product.columns)
    own_runs = ceil_div(tile.pass_runs(product, gpu), tile.slices) * tile.item_runs // tile.pass_runs(product, gpu)
    reads = tile.item_rows + tile.item_columns
    if not tile.is_staged:
        reads = tile.item_rows * a_cost + tile.item_columns * b_cost
    return {
        "job": 1,
        "turns": tile.turns,
        "products": busiest * squares * RUN * RUN * tile.item_runs,
        "reads": warps * squares * reads,
        "copies": depth * (tile.rows * a_cost + tile.columns * b_cost) / RUN / WARP,
        "traffic": depth * (rows + columns) * gpu.number_bytes,
        "meets": tile.item_runs // tile.pass_runs(product, gpu) if tile.slices > 1 else 0,
        "slices": own_runs * tile.slices if tile.slices > 1 else 0,
        "finishing": busiest * own_runs * arrays * 16,
        "stored": rows * columns * arrays * gpu.number_bytes,
    }


def job_time(tile: Tile, product: Product, gpu: Gpu) -> float:
    """Nanoseconds."""
    amounts = efforts(tile, product, gpu)
    return sum(weight * amounts[name] for name, weight in WEIGHTS[tile.method].items())
