"""Cuts each stage's operations into jobs for a GPU's work-groups, and chooses the matmuls' tiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dfa.basics.parts import ceil_div, round_up
from dfa.devices import ops
from dfa.devices.opencl import records
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.gpu_costs import ENTRIES, MEETING, job_time
from dfa.devices.opencl.gpu_layout import RUN, Addressing, Product, dense_addressing, product_of
from dfa.devices.opencl.gpu_stages import Chain, Node, stages
from dfa.devices.opencl.gpu_tiles import WARP, Gpu, Tile, adding_tiles, row_tiles, tiles_for
from dfa.devices.opencl.records import Finish, ImageRecord, MatrixRecord

GATHERED_AT_ONCE = 8
"""Inputs that a work-item reads before it writes any."""
_MOST_CHAINED_ROWS = 8
MOST_OPERANDS = 5


class MatmulRoutine(NamedTuple):
    product: Product
    tile: Tile
    first_item: int = 0
    """Links of a chain that do not wait for each other start at different items, so they run side by side."""


class RecordRoutine(NamedTuple):
    kind: type
    record: MatrixRecord | ImageRecord
    """With no offsets."""
    job_size: int
    """Entries, or samples to score."""
    lanes: int = 0
    """Items that score a sample together."""


class Call(NamedTuple):
    routine: MatmulRoutine | RecordRoutine
    node: Node
    offsets: tuple[int, ...]
    """Where its matrices begin, in the order of its record's fields. A matmul has out, a, b, start and side."""
    job_offset: int = 0
    """Tiles are numbered down the rows first, so a chain reaches those to the right by adding multiples of its jobs."""
    waits: bool = False


class Work(NamedTuple):
    """Jobs of one kind. Each makes the same calls, with its own number."""

    calls: list[Call]
    jobs: int
    time: float
    """Of one job, in nanoseconds."""


class Plan(NamedTuple):
    stages: list[list[Work]]
    """Work-groups take a stage's jobs in turn, the longest first."""
    scratch: int
    """Numbers of room for partial sums."""

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for work in stage for call in work.calls]

    @property
    def lead_ticks(self) -> int:
        """How many ticks before a launch's first its work begins."""
        return max((call.node.ahead for call in self.calls), default=0)


class _Option(NamedTuple):
    tile: Tile
    jobs: int
    time: float

    def time_alone(self, gpu: Gpu) -> float:
        return ceil_div(self.jobs, gpu.units) * self.time


class Planner:
    """Plans one program."""

    def __init__(self, gpu: Gpu, encoder: Encoder) -> None:
        self._gpu, self._encoder = gpu, encoder
        self._records: dict[ops.Op, MatrixRecord | ImageRecord] = {}
        self._offsets: dict[ops.Op, tuple[int, ...]] = {}
        self._products: dict[ops.Op, Product] = {}
        self._scratch = 0

    def plan(self, todo: Sequence[ops.Op]) -> Plan:
        planned: list[list[Work]] = []
        additions: list[Work] = []
        for chains in stages([self._node(op) for op in todo]):
            works, additions = additions, []
            matmuls = []
            for chain in chains:
                node = chain[0].node
                if len(chain) > 1:
                    works.append(self._chain(chain))
                elif isinstance(node.op, ops.Matmul):
                    matmuls.append(node)
                else:
                    works.append(self._record_work(node))
            shapes = Counter((self._products[node.op], node.split) for node in matmuls)
            chosen = _choose(shapes, works, self._gpu)
            for node in matmuls:
                work, *later = self._matmul_works(node, chosen[self._products[node.op], node.split])
                works.append(work)
                additions += later
            planned.append(sorted(works, key=lambda work: -work.time))
        return Plan(planned, self._scratch)

    def _record_node(self, op: ops.Op) -> Node:
        record = self._encoder.encode(op)
        assert isinstance(record, MatrixRecord | ImageRecord)
        offsets = [operand.offset for _, operand in records.operands_of(record)]
        self._records[op] = records.without_offsets(record)
        self._offsets[op] = (*offsets, *[0] * (MOST_OPERANDS - len(offsets)))
        rows = _independent_rows(record)
        return Node(op, rows if rows and self._rows_a_job(rows) <= _MOST_CHAINED_ROWS else 0)

    def _node(self, op: ops.Op) -> Node:
        if not isinstance(op, ops.Matmul):
            return self._record_node(op)
        record = self._encoder.matmul(op)
        rows_a_job, ending = self._rows_a_job(record.rows), record.ending
        few_rows = rows_a_job <= _MOST_CHAINED_ROWS
        product, a_offset = product_of(op, record, self._encoder)
        self._products[op] = product
        self._offsets[op] = ending.out.offset, a_offset, record.b.offset, record.start.offset, ending.side.offset
        whole, split = (_time_alone(product, self._gpu, split) for split in (False, True))
        if few_rows and not op.a.transposed:
            chained = _row_option(product, self._gpu, rows_a_job)
            if chained.jobs * chained.time < min(whole, split) + MEETING:
                return Node(op, record.rows)
        return Node(op, split=split < whole)

    def _rows_a_job(self, rows: int) -> int:
        """The least power of two that leaves no more jobs than multiprocessors."""
        return 1 << (ceil_div(rows, self._gpu.units) - 1).bit_length()

    def _chain(self, chain: Chain) -> Work:
        rows = chain[0].node.chained_rows
        rows_a_job = self._rows_a_job(rows)
        jobs = ceil_div(rows, rows_a_job)
        calls, time, first_item = list[Call](), 0.0, 0
        for node, waits in chain:
            if not isinstance(node.op, ops.Matmul):
                work = self._record_work(node, rows_a_job)
                calls.append(work.calls[0]._replace(waits=waits))
                time += work.time
                continue
            product = self._products[node.op]
            option = _row_option(product, self._gpu, rows_a_job)
            if waits or first_item + option.tile.items > self._gpu.group:
                first_item = 0
            routine = MatmulRoutine(product, option.tile, first_item)
            for across in range(option.jobs):
                calls.append(Call(routine, node, self._offsets[node.op], across * jobs, waits and across == 0))
            first_item += round_up(option.tile.items, WARP)
            time += option.jobs * option.time
        return Work(calls, jobs, time)

    def _record_work(self, node: Node, rows_a_job: int = 0) -> Work:
        """A job is as many rows as given, or a fair share."""
        record, group = self._records[node.op], self._gpu.group
        kind, offsets = type(record), self._offsets[node.op]
        if isinstance(record, records.Score):
            lanes = min(1 << (record.columns - 1).bit_length(), group // _MOST_CHAINED_ROWS)
            samples = rows_a_job or min(self._rows_a_job(record.rows), group // lanes)
            call = Call(RecordRoutine(kind, record, samples, lanes), node, offsets)
            return Work([call], ceil_div(record.rows, samples), ENTRIES * (2 + ceil_div(record.columns, lanes) / 4))
        rows, columns = _entries(record)
        at_once = group * (GATHERED_AT_ONCE if kind is records.Gather else 1)
        size = rows_a_job * columns or round_up(ceil_div(rows * columns, self._gpu.units), at_once)
        call = Call(RecordRoutine(kind, record, size), node, offsets)
        return Work([call], ceil_div(rows * columns, size), ENTRIES * (1 + ceil_div(size, at_once)))

    def _matmul_works(self, node: Node, option: _Option) -> list[Work]:
        """For this stage, and for the next if the sum is split."""
        product, tile = self._products[node.op], option.tile
        out, a, b, start, side = self._offsets[node.op]
        if not node.split:
            return [
                Work([Call(MatmulRoutine(product, tile), node, (out, a, b, start, side))], option.jobs, option.time)
            ]
        partial, adding = _halves(product, tile.parts)
        adder = _adding_option(adding, self._gpu)
        sums = self._scratch
        self._scratch += tile.parts * part_size(product)
        first = Call(MatmulRoutine(partial, tile), node, (sums, a, b, 0, 0))
        second = Call(MatmulRoutine(adding, adder.tile), node, (out, sums, 0, start, side))
        return [
            Work([first], option.jobs, option.time),
            Work([second], adder.jobs, adder.time),
        ]


def _entries(record: MatrixRecord | ImageRecord) -> tuple[int, int]:
    """Rows and columns of what one work-item does at a time."""
    if not isinstance(record, ImageRecord):
        return record.rows, record.columns
    cells = record.images * record.picture.cells_down * record.picture.cells_across
    return cells, 1 if isinstance(record, records.GatherImages) else record.channels


def _independent_rows(record: MatrixRecord | ImageRecord) -> int:
    """Its rows, if each reads just the same row of its inputs. Otherwise 0."""
    if isinstance(record, records.Gather | records.Score | records.Dropout | records.Elementwise):
        return record.rows
    return record.rows if isinstance(record, records.Reduce) and record.along_rows else 0


def part_size(product: Product) -> int:
    return product.rows * round_up(product.columns, RUN)


def stage_time(works: Sequence[Work | _Option], units: int) -> float:
    """Until the busiest work-group has finished."""
    ordered = sorted(works, key=lambda work: -work.time)
    times = np.repeat([work.time for work in ordered], [work.jobs for work in ordered])
    return float(times[::units].sum())


def _halves(product: Product, parts: int) -> tuple[Product, Product]:
    """A split matmul's two products. The first leaves partial sums, which the second adds up and finishes."""
    sums = dense_addressing(product.rows, product.columns, round_up(product.columns, RUN))
    partial = product._replace(out=sums, start=Addressing(), side=Addressing(), finish=Finish.STORE, states=0)
    return partial, product._replace(depth=parts, a=sums, b=Addressing(), a_along=True)


@lru_cache(1024)
def _options(product: Product, gpu: Gpu, split: bool) -> list[_Option]:
    """The tiles that no other beats in both the number of jobs and a job's time."""
    product = _halves(product, 1)[0] if split else product
    every = [_Option(tile, tile.jobs(product), job_time(tile, product, gpu)) for tile in tiles_for(product, gpu, split)]
    kept: list[_Option] = []
    for option in sorted(every, key=lambda option: (option.jobs, option.time)):
        if not kept or option.time < kept[-1].time:
            kept.append(option)
    return kept


@lru_cache(1024)
def _row_option(product: Product, gpu: Gpu, rows: int) -> _Option:
    """For a link of a chain. Its `jobs` are the tiles that one work-group makes, one after another."""
    time, tile = min((job_time(tile, product, gpu), tile) for tile in row_tiles(product, gpu, rows))
    return _Option(tile, ceil_div(product.columns, tile.columns), time)


@lru_cache(1024)
def _adding_option(product: Product, gpu: Gpu) -> _Option:
    options = (_Option(tile, tile.jobs(product), job_time(tile, product, gpu)) for tile in adding_tiles(product, gpu))
    return min(options, key=lambda option: option.time_alone(gpu))


def _time_alone(product: Product, gpu: Gpu, split: bool) -> float:
    """With the best tile, and all multiprocessors to itself."""
    options = _options(product, gpu, split)
    if not options:
        return np.inf
    best = min(options, key=lambda option: option.time_alone(gpu))
    if not split:
        return best.time_alone(gpu)
    adding = _adding_option(_halves(product, best.tile.parts)[1], gpu)
    return best.time_alone(gpu) + MEETING + adding.time_alone(gpu)


Shape = tuple[Product, bool]
"""With whether it is split."""


def _choose(shapes: Counter[Shape], fixed: Sequence[Work], gpu: Gpu) -> dict[Shape, _Option]:
    """Tiles for the matmuls of one stage, which share the multiprocessors.

    For each of several limits on a job's time, every matmul takes its most economical tile within the limit.
    The best of these sets is then improved, one matmul at a time.
    """
    options = {shape: _options(shape[0], gpu, shape[1]) for shape in shapes}

    def badness(chosen: dict[Shape, _Option]) -> tuple[float, float]:
        works = [option._replace(jobs=option.jobs * shapes[shape]) for shape, option in chosen.items()]
        return stage_time([*works, *fixed], gpu.units), sum(work.jobs * work.time for work in works)

    def within(limit: float) -> dict[Shape, _Option]:
        return {
            shape: min(own, key=lambda option: (max(option.time, limit), option.jobs * option.time))
            for shape, own in options.items()
        }

    if not shapes:
        return {}
    times = [option.time for own in options.values() for option in own]
    best = min(map(within, np.geomspace(min(times), max(times), 24)), key=badness)
    for shape, own in options.items():
        best = min(({**best, shape: option} for option in own), key=badness)
    return best
