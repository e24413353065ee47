"""A CPU as the planner sees it: its register tiles, and its threads."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise

from dfa.basics.parts import ceil_div, even_parts
from dfa.devices.profile import Profile

LINE_BYTES = 64


@dataclass(frozen=True)
class CpuShape:
    width: int
    """Lanes in a vector."""
    panel: int
    """Vectors across a register tile."""
    line: int
    """Numbers in a cache line."""
    threads: int
    profile: Profile
    serves: bool
    """Whether the weights never change, so that each core may keep a copy."""

    @staticmethod
    def of(vector_bytes: int, itemsize: int, threads: int, profile: Profile, serves: bool) -> CpuShape:
        # AVX2 has 16 registers. AVX-512 and NEON have 32.
        panel = 2 if vector_bytes == 32 else 4
        return CpuShape(vector_bytes // itemsize, panel, LINE_BYTES // itemsize, threads, profile, serves)

    @property
    def skips_zeros(self) -> bool:
        """AVX2 and AVX-512 find the zeros of a vector in one instruction. NEON does not."""
        return self.line <= 2 * self.width

    @property
    def sparse_panels(self) -> int:
        """Panels that the sparse matmul takes at once: their sums fit the registers, and 64 rows the L1 cache."""
        return 7 if self.panel == 2 else 2

    def tile_rows(self, vectors: int) -> int:
        """Of the tallest tile this wide that the registers hold."""
        return 8 if 8 * vectors <= 6 * self.panel else 6

    def sharers(self, work: float) -> int:
        return max(1, min(self.threads, int(work // self.profile.work_a_thread)))

    def tiles(self, columns: range) -> list[range]:
        """Nearly equal. Where it can, a narrow one follows a full one, since the sparse matmul takes those together."""
        full = self.panel * self.width
        widths = [len(part) for part in even_parts(columns, ceil_div(len(columns), full), self.width)]
        fulls = widths.count(full)
        paired = min(fulls, len(widths) - fulls)
        ordered = [full] * (fulls - paired)
        for narrow in widths[fulls : fulls + paired]:
            ordered += [full, narrow]
        edges = accumulate([*ordered, *widths[fulls + paired :]], initial=0)
        return [columns[start:stop] for start, stop in pairwise(edges)]
