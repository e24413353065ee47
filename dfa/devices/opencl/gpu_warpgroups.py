"""Large matmuls in bf16 on NVIDIA's Hopper, whose warp-groups multiply whole blocks straight from local memory."""

from __future__ import annotations

from typing import NamedTuple

from dfa.basics.parts import ceil_div
from dfa.devices.opencl.gpu_costs import NANOSECONDS_A_BYTE, WARPGROUP_JOB, WARPGROUP_TURNS
from dfa.devices.opencl.gpu_layout import BLOCK, Blocks, Product
from dfa.devices.opencl.gpu_tiles import Gpu
from dfa.devices.opencl.source import kernel_text

_DOWN = 2
"""Blocks down a tile: one for each warp-group."""
_BLOCKS_HELD = 24
"""In local memory, of which Hopper has 227 KiB."""
_BLOCK_RUNS = BLOCK * BLOCK // 8
_SPARE_RUNS = 128
"""To align the blocks, and for the barriers that say when they have arrived."""


class WarpgroupRoutine(NamedTuple):
    product: Product
    across: int
    """Blocks across a tile."""

    @property
    def tiles(self) -> tuple[int, int]:
        return ceil_div(self.product.rows, _DOWN * BLOCK), ceil_div(self.product.columns, self.across * BLOCK)

    @property
    def jobs(self) -> int:
        return self.tiles[0] * self.tiles[1]

    @property
    def time(self) -> float:
        """Of a job."""
        product = self.product
        finished_bytes = _DOWN * self.across * BLOCK * BLOCK * 4 * (product.held + product.written)
        multiplying = ceil_div(product.depth, BLOCK) * WARPGROUP_TURNS[self.across]
        return WARPGROUP_JOB + multiplying + finished_bytes * NANOSECONDS_A_BYTE

    def time_alone(self, gpu: Gpu) -> float:
        return ceil_div(self.jobs, gpu.units) * self.time

    def template(self) -> str:
        return kernel_text("gpu_warpgroups.cl")

    def room(self, gpu: Gpu) -> int:
        return _BLOCKS_HELD * _BLOCK_RUNS + _SPARE_RUNS

    def constants(self, gpu: Gpu) -> dict[str, object]:
        product, (down, across), sums = self.product, self.tiles, self.across * BLOCK // 2
        return {
            "DOWN": _DOWN,
            "ACROSS": self.across,
            "TILES_DOWN": down,
            "TILES_ACROSS": across,
            "TURNS": ceil_div(product.depth, BLOCK),
            "BUFFERS": _BLOCKS_HELD // (_DOWN + self.across),
            "A_BLOCKS": Blocks.of(product.a),
            "A_ALONG": product.a_along,
            "B_BLOCKS": Blocks.of(product.b),
            "B_ALONG": product.b_along,
            "FINISH": product.finish,
            "ENDING": product.epilogue(down * _DOWN * BLOCK, across * self.across * BLOCK),
            "INSTRUCTION": self._instruction(sums),
            "SUM_REGISTERS": ", ".join(f'"+f"(sums[{index}])' for index in range(sums)),
        }

    def _instruction(self, sums: int) -> str:
        """It names each register that holds a sum, which C's preprocessor cannot count out."""
        registers = ", ".join(f"%{index}" for index in range(sums))
        flags = f"1, 1, 1, {not self.product.a_along:d}, {not self.product.b_along:d}"
        name = f"wgmma.mma_async.sync.aligned.m64n{self.across * BLOCK}k16.f32.bf16.bf16"
        return f'"{name} {{{registers}}}, %{sums}, %{sums + 1}, {flags};"'


def best_routine(product: Product, gpu: Gpu) -> WarpgroupRoutine:
    return min((WarpgroupRoutine(product, across) for across in WARPGROUP_TURNS), key=lambda r: r.time_alone(gpu))
