"""Deals a matrix of weights out to some threads.

Each run of panels has a crew. A crew of one keeps its panels in its own cache. A larger one shares the rows of the
batch in the forward pass, and the rows of the weights in the update. So tiles stay full on any number of threads.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from dfa.basics.parts import ceil_div, even_parts, round_up
from dfa.devices.opencl.cpu_shape import CpuShape

ROW_UNIT = 4
"""The shortest tile that keeps the multipliers busy."""
_FEWEST_VECTORS = 3
"""That a thread needs across, for full tiles and to skip zeros."""


class Crew(NamedTuple):
    columns: range
    members: range
    """Among the matrix's threads."""


class Left(NamedTuple):
    """The size of the matrix that the weights multiply."""

    rows: int
    depth: int


def members_of(crews: Sequence[Crew]) -> int:
    return max(crew.members.stop for crew in crews)


@lru_cache(4096)
def best_crews(panels: tuple[range, ...], left: Left, threads: int, shape: CpuShape) -> list[Crew]:
    """On at most so many threads."""
    return min(_dealings(panels, threads), key=lambda crews: _time(crews, left, shape))


@lru_cache(1024)
def best_panels(width: int, left: Left, threads: int, shape: CpuShape) -> tuple[range, ...]:
    """Those that can be dealt out best. The widest panels win a tie."""
    lines, narrowest = ceil_div(width, shape.line), ceil_div(_FEWEST_VECTORS * shape.width, shape.line)
    counts = {count for turns in range(1, threads + 1) if (count := threads // turns) * narrowest <= lines}
    cuts = [even_parts(range(width), count, shape.line) for count in sorted({1, *counts})]
    if lines // threads >= narrowest and lines % threads:  # equal runs, and a rest for all to share
        owned = lines // threads * threads * shape.line
        cuts.append([*even_parts(range(owned), threads, shape.line), range(owned, width)])
    plain, *others = (tuple(panel for run in runs for panel in shape.tiles(run)) for runs in cuts)
    fewest = min(_FEWEST_VECTORS, shape.panel) * shape.width
    choices = [plain, *(panels for panels in others if min(map(len, panels[:-1]), default=fewest) >= fewest)]
    return min(choices, key=lambda panels: _time(best_crews(panels, left, threads, shape), left, shape))


def _dealings(panels: Sequence[range], threads: int) -> Iterator[list[Crew]]:
    for count in sorted({min(threads // size, len(panels)) for size in range(1, threads + 1)}):
        runs = _runs(panels, count)
        # The first member has odd jobs too, so it takes the last run, which is one of the smaller.
        size = threads // len(runs)
        yield [Crew(run, range(turn * size, (turn + 1) * size)) for turn, run in enumerate(reversed(runs))]
    if owned := len(panels) // threads * threads if len(panels) % threads else 0:
        crews = [Crew(run, range(turn, turn + 1)) for turn, run in enumerate(reversed(_runs(panels[:owned], threads)))]
        yield [*crews, Crew(range(panels[owned].start, panels[-1].stop), range(threads))]


def _runs(panels: Sequence[range], count: int) -> list[range]:
    """At most so many runs of whole panels, as even as can be."""
    ends = list(accumulate(map(len, panels)))
    nearest = (min(ends, key=lambda end: (abs(end - ends[-1] * run / count), -end)) for run in range(1, count + 1))
    cuts = [panels[0].start + end for end in sorted({0, *nearest})]
    return [range(start, stop) for start, stop in zip(cuts, cuts[1:], strict=False)]


def _time(crews: Sequence[Crew], left: Left, shape: CpuShape) -> float:
    return max(loads_of(crews, left, shape))


def loads_of(crews: Sequence[Crew], left: Left, shape: CpuShape) -> list[float]:
    """Each member's work for each term, with what it must fetch from other cores."""
    loads, traffic = [0.0] * members_of(crews), shape.profile.traffic_work
    for columns, members in crews:
        lanes = max(round_up(len(columns), shape.width), 2 * shape.width)  # a narrow tile waits for its loads
        own_rows = min(left.rows, round_up(ceil_div(left.rows, len(members)), ROW_UNIT))
        inputs = own_rows * traffic if len(crews) > 1 else 0
        # A crew that trains passes round its new weights, and its δ, whose cost is spread over the terms.
        shared = lanes if shape.serves else traffic * lanes * (1 + own_rows / left.depth)
        for member in members:
            loads[member] += own_rows * lanes + inputs + (shared if len(members) > 1 else 0)
    return loads
