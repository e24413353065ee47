"""The GPU's general routines: a tile of any matmul, and a share of any other record."""

from typing import NamedTuple

from dfa.basics.parts import ceil_div, round_up
from dfa.devices.opencl.gpu_layout import RUN, Product
from dfa.devices.opencl.gpu_tiles import Gpu, Method, Tile
from dfa.devices.opencl.records import ImageRecord, MatrixRecord, c_name, operands_of
from dfa.devices.opencl.source import kernel_text

_SUMS = {
    Method.DIRECT: "gpu_sum_direct.cl",
    Method.STAGED: "gpu_sum_staged.cl",
    Method.TENSOR: "gpu_sum_staged.cl",
    Method.ADD_PARTS: "gpu_sum_parts.cl",
}


class MatmulRoutine(NamedTuple):
    product: Product
    tile: Tile
    first_item: int = 0
    """Links of a chain that do not wait for each other start at different items, so they run side by side."""

    def template(self) -> str:
        return kernel_text("gpu_matmul.cl").replace("THE_SUM;", kernel_text(_SUMS[self.tile.method]))

    def room(self, gpu: Gpu) -> int:
        return self.tile.room(self.product, gpu)

    def constants(self, gpu: Gpu) -> dict[str, object]:
        product, tile = self.product, self.tile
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
            "FIRST_ITEM": self.first_item,
            "A_MATRIX": product.a.covered(rows, columns) if adds else product.a.covered(*a_reach),
            "A_ALONG": product.a_along,
            "A_PITCH": a_staging.pitch,
            "A_ROOM": a_staging.room,
            "B_MATRIX": product.b.covered(*b_reach),
            "B_ALONG": product.b_along,
            "B_PITCH": b_staging.pitch,
            "B_ROOM": b_staging.room,
            "FINISH": product.finish,
            "ENDING": product.epilogue(rows, columns),
            "ROUNDED": product.rounded,
        }


def part_size(product: Product) -> int:
    return product.rows * round_up(product.columns, RUN)


class RecordRoutine(NamedTuple):
    kind: type
    record: MatrixRecord | ImageRecord
    """With no offsets."""
    job_size: int
    """Entries, or samples to score."""
    lanes: int = 0
    """Items that work together on a sample's score, or on an entry's sum."""

    def template(self) -> str:
        return kernel_text("gpu_record.cl")

    def room(self, gpu: Gpu) -> int:
        return gpu.group // RUN

    def constants(self, gpu: Gpu) -> dict[str, object]:
        paths = [path for path, _ in operands_of(self.record)]
        return {
            "KIND": self.kind.__name__,
            "FIELDS": self.record,
            "OFFSETS": offset_parameters(len(paths)),
            "PLACE_OPERANDS": ", ".join(f"op.{path}.offset = at_{number}" for number, path in enumerate(paths)),
            "DO_JOB": f"{c_name(self.kind)}_job",
            "JOB_SIZE": self.job_size,
            "LANES": self.lanes,
        }


def offset_parameters(count: int) -> str:
    return ", ".join(f"offset at_{number}" for number in range(count))
