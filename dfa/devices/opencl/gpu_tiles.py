"""Chooses the GPU matmul's tile for each shape by trying them on the user's device. Choices are cached."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dfa import machine
from dfa.devices.base import Device
from dfa.devices.memory import Arena
from dfa.devices.opencl.runtime import cl, describe
from dfa.devices.opencl.source import KERNELS
from dfa.devices.ops import Matmul
from dfa.errors import DfaError


class Tile(NamedTuple):
    tile_rows: int
    tile_columns: int
    tile_depth: int
    item_rows: int
    item_columns: int

    @property
    def group(self) -> tuple[int, int]:
        return self.tile_columns // self.item_columns, self.tile_rows // self.item_rows

    def local_numbers(self) -> int:
        return self.tile_depth * (self.tile_rows + self.tile_columns + 8) + self.group[1] * self.tile_columns


TILES = (
    Tile(16, 32, 32, 4, 4),
    Tile(32, 32, 32, 4, 4),
    Tile(32, 64, 16, 4, 4),
    Tile(64, 64, 16, 4, 4),
    Tile(64, 128, 16, 8, 4),
    Tile(128, 128, 8, 8, 8),
)
_LARGEST_TRIAL = 4096


class Tuner:
    def __init__(self, device: cl.Device, precision: str, open_with: Callable[[Tile], Device]) -> None:
        self._open_with = cache(open_with)
        room = device.local_mem_size // np.dtype(precision).itemsize
        self._fitting = [
            t for t in TILES if math.prod(t.group) <= device.max_work_group_size and t.local_numbers() <= room
        ]
        key = describe(device) + precision + (KERNELS / "gpu_matmul.cl").read_text(encoding="utf-8")
        self._folder = machine.cache_folder() / "tiles" / hashlib.sha256(key.encode()).hexdigest()[:16]

    def best(self, rows: int, columns: int, depth: int, transposed: bool) -> Tile:
        """Shapes within the same powers of two share a choice."""
        shape = [min(_LARGEST_TRIAL, max(16, 1 << (size - 1).bit_length())) for size in (rows, columns, depth)]
        path = self._folder / "-".join(map(str, [*shape, int(transposed)]))
        remembered = path.read_text() if path.is_file() else ""
        if tile := next((tile for tile in self._fitting if str(tile) == remembered), None):
            return tile
        useful = [tile for tile in self._fitting if tile.tile_rows <= shape[0] and tile.tile_columns <= shape[1]]
        seconds = {tile: self._try(tile, *shape, transposed=transposed) for tile in useful or self._fitting[:1]}
        if min(seconds.values(), default=math.inf) == math.inf:
            raise DfaError("no matmul tile gives right answers on this OpenCL device. Use --device opencl:cpu or numpy")
        tile = min(seconds, key=seconds.__getitem__)
        self._folder.mkdir(parents=True, exist_ok=True)
        path.write_text(str(tile))
        return tile

    def _try(self, tile: Tile, rows: int, columns: int, depth: int, *, transposed: bool) -> float:
        """Seconds for a matmul with ragged edges, or infinity if the tile fails or gets it wrong."""
        rows, columns, depth = rows - 1, columns - 3, depth - 1
        arena, random = Arena(), np.random.default_rng(0)
        a = arena.tensor(depth, [rows]) if transposed else arena.tensor(rows, [depth])
        b, out = arena.tensor(depth, [columns]), arena.tensor(rows, [columns])
        a_values, b_values = (random.integers(-2, 3, view.shape).astype(float) for view in (a, b))
        try:
            device = self._open_with(tile)
            device.allocate(arena)
            device.write(a, a_values)
            device.write(b, b_values)
            program = device.bind([Matmul(out, a.T if transposed else a, b)], rows)
            program(0, 1, 0, 1)
            probe = random.integers(1, 1000, columns)  # small integers keep every sum exact
            if not np.array_equal(
                device.read(out) @ probe, (a_values.T if transposed else a_values) @ (b_values @ probe)
            ):
                return math.inf
            times = []
            for _ in range(3):
                began = perf_counter()
                program(0, 3, 0, 3)
                device.finish()
                times.append(perf_counter() - began)
        except (cl.Error, DfaError):
            return math.inf
        return min(times)
