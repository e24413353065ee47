"""Cuts each stage's operations into jobs for a GPU's work-groups, and chooses the matmuls' tiles."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dfa.basics.parts import LINE, ceil_div, round_up
from dfa.devices import ops
from dfa.devices.memory import View
from dfa.devices.opencl import gpu_copies, gpu_rows, gpu_warpgroups, records
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.gpu_attention import attention_works, notes_size
from dfa.devices.opencl.gpu_copies import Copy, Refresh, stored
from dfa.devices.opencl.gpu_costs import MEETING, NANOSECONDS_A_BYTE, job_time
from dfa.devices.opencl.gpu_layout import RUN, Addressing, Blocks, Product, dense_addressing, product_of
from dfa.devices.opencl.gpu_records import MOST_CHAINED_ROWS, independent_rows, record_work
from dfa.devices.opencl.gpu_routines import MatmulRoutine, part_size
from dfa.devices.opencl.gpu_stages import Chain, Node, stages, with_readers
from dfa.devices.opencl.gpu_tiles import WARP, Gpu, Tile, adding_tiles, row_tiles, tiles_for
from dfa.devices.opencl.gpu_work import Call, Plan, Work
from dfa.devices.opencl.records import Finish, ImageRecord, MatrixRecord


class _Offsets(NamedTuple):
    """Where a matmul's matrices begin."""

    out: int
    a: int
    b: int
    start: int = 0
    side: int = 0
    copy: int = 0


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
        self._offsets: dict[ops.Op, _Offsets] = {}
        self._products: dict[ops.Op, Product] = {}
        self._by_warpgroups: set[ops.Op] = set()
        self._copies: dict[View, Copy] = {}
        self._opening: list[Work] = []
        self._scratch = 0

    def plan(self, todo: Sequence[ops.Op]) -> Plan:
        planned: list[list[Work]] = []
        second_halves: list[Work] = []
        for chains in stages(with_readers(self._with_refreshes([self._node(op) for op in todo]))):
            tiled = [chain[0].node for chain in chains if len(chain) == 1 and self._is_tiled(chain[0].node.op)]
            halves = [self._works(chain) for chain in chains if chain[0].node not in tiled]
            shapes = Counter((self._products[node.op], node.split) for node in tiled)
            chosen = _choose(shapes, [*second_halves, *(first for first, *_ in halves)], self._gpu)
            halves += [self._matmul_works(node, chosen[self._products[node.op], node.split]) for node in tiled]
            works = [*second_halves, *(first for first, *_ in halves)]
            planned.append(sorted(works, key=lambda work: -work.time))
            second_halves = [work for _, *later in halves for work in later]
        return Plan(planned, self._opening, self._scratch)

    def _is_tiled(self, op: ops.Op) -> bool:
        return isinstance(op, ops.Matmul) and op not in self._by_warpgroups

    def _reserve(self, numbers: int) -> int:
        """In the scratch."""
        at, self._scratch = self._scratch, self._scratch + round_up(numbers, 2 * LINE)
        return at

    def _node(self, op: ops.Op) -> Node:
        if isinstance(op, ops.Matmul):
            return self._matmul_node(op)
        record = self._encoder.encode(op)
        if isinstance(op, ops.Attention):
            return Node(op, split=op.cotangent is not None)
        if rows := gpu_rows.fusable_rows(op, self._gpu):
            return Node(op, rows)
        assert isinstance(record, MatrixRecord | ImageRecord)
        rows = independent_rows(record)
        return Node(op, rows if rows and self._gpu.rows_a_job(rows) <= MOST_CHAINED_ROWS else 0)

    def _matmul_node(self, op: ops.Matmul) -> Node:
        gpu, record = self._gpu, self._encoder.matmul(op)
        rows_a_job, ending = gpu.rows_a_job(record.rows), record.ending
        product, a_offset = product_of(op, record, self._encoder)
        self._products[op] = product
        self._offsets[op] = _Offsets(
            ending.out.offset, a_offset, record.b.offset, record.start.offset, ending.side.offset
        )
        whole, split = (_time_alone(product, gpu, split) for split in (False, True))
        if rows_a_job <= MOST_CHAINED_ROWS and not op.a.transposed:
            chained = _row_option(product, gpu, rows_a_job)
            if chained.jobs * chained.time < min(whole, split) + MEETING:
                return Node(op, record.rows)
        is_as_stored = product.a_along != op.a.transposed and not (op.a.matrix.base or op.b.matrix.base)
        can_copy = gpu.warpgroups and op.rounded and is_as_stored
        if can_copy and _time_by_warpgroups(product, gpu) < min(whole, split):
            self._by_warpgroups.add(op)
            return Node(op)
        return Node(op, split=split < whole)

    def _with_refreshes(self, nodes: Sequence[Node]) -> list[Node]:
        """Gives copies to the matrices that warp-groups multiply, and keeps them in step."""
        todo, readers, refreshes = [node.op for node in nodes], defaultdict(list), defaultdict(list)
        for place, op in enumerate(todo):
            if isinstance(op, ops.Matmul) and op in self._by_warpgroups:
                product, offsets = self._products[op], self._offsets[op]
                for view, matrix, at in (stored(op.a), product.a, offsets.a), (stored(op.b), product.b, offsets.b):
                    if view not in self._copies:
                        blocks = Blocks.of(matrix)
                        self._copies[view] = Copy(matrix, at, blocks, self._reserve(blocks.size))
                    readers[view].append(place)
        for view, copy in self._copies.items():
            writers, opens = gpu_copies.upkeep(view, todo, readers[view])
            if opens:
                self._opening.append(gpu_copies.refresh_work(copy, None, self._gpu))
            for place in writers:
                op = todo[place]
                if gpu_copies.refreshes_itself(op, view):
                    self._products[op] = self._products[op]._replace(copy=copy.blocks)
                    self._offsets[op] = self._offsets[op]._replace(copy=copy.at)
                else:
                    refreshes[place].append(Node(Refresh(view, lag=op.lag)))
        return [each for place, node in enumerate(nodes) for each in (node, *refreshes[place])]

    def _works(self, chain: Chain) -> list[Work]:
        """Of all but a tiled matmul. The second is for the next stage."""
        node, gpu = chain[0].node, self._gpu
        op = node.op
        if len(chain) > 1 or gpu_rows.fusable_rows(op, gpu):
            return [self._chain(chain)]
        if isinstance(op, Refresh):
            return [gpu_copies.refresh_work(self._copies[op.view], node, gpu)]
        if isinstance(op, ops.Matmul):
            routine = gpu_warpgroups.best_routine(self._products[op], gpu)
            offsets = self._offsets[op]._replace(a=self._copies[stored(op.a)].at, b=self._copies[stored(op.b)].at)
            return [Work([Call(routine, (node,), offsets)], routine.jobs, routine.time)]
        if isinstance(record := self._encoder.encode(op), records.Attention):
            return attention_works(node, record, self._reserve(notes_size(record)) if node.split else 0, gpu)
        return [self._record_work(node)]

    def _record_work(self, node: Node, rows_a_job: int = 0) -> Work:
        record = self._encoder.encode(node.op)
        assert isinstance(record, MatrixRecord | ImageRecord)
        return record_work(node, record, self._gpu, rows_a_job)

    def _chain(self, chain: Chain) -> Work:
        rows = chain[0].node.chained_rows
        rows_a_job = self._gpu.rows_a_job(rows)
        jobs = ceil_div(rows, rows_a_job)
        calls, time, first_item = list[Call](), 0.0, 0
        for nodes, waits in self._fused(chain):
            op = nodes[0].op
            if not isinstance(op, ops.Matmul):
                if gpu_rows.fusable_rows(op, self._gpu):
                    work = gpu_rows.rows_work(nodes, rows_a_job, self._gpu)
                else:
                    work = self._record_work(nodes[0], rows_a_job)
                calls.append(work.calls[0]._replace(waits=waits))
                time += work.time
                continue
            product = self._products[op]
            option = _row_option(product, self._gpu, rows_a_job)
            if waits or first_item + option.tile.items > self._gpu.group:
                first_item = 0
            routine = MatmulRoutine(product, option.tile, first_item)
            for across in range(option.jobs):
                calls.append(Call(routine, tuple(nodes), self._offsets[op], across * jobs, waits and across == 0))
            first_item += round_up(option.tile.items, WARP)
            time += option.jobs * option.time
        return Work(calls, jobs, time)

    def _fused(self, chain: Chain) -> Iterator[tuple[list[Node], bool]]:
        """The links of each call, and whether it waits. A wait within a call moves to both of its ends."""
        waiting, owes_a_wait = {link.node for link in chain if link.waits}, False
        nodes = [link.node for link in chain]
        for fusable, some in groupby(nodes, key=lambda node: bool(gpu_rows.fusable_rows(node.op, self._gpu))):
            for run in gpu_rows.fused_runs(list(some), self._gpu) if fusable else ([node] for node in some):
                yield run, run[0] is not nodes[0] and (owes_a_wait or not waiting.isdisjoint(run))
                owes_a_wait = not waiting.isdisjoint(run[1:])

    def _matmul_works(self, node: Node, option: _Option) -> list[Work]:
        """For this stage, and for the next if the sum is split."""
        product, tile, offsets = self._products[node.op], option.tile, self._offsets[node.op]
        if not node.split:
            return [Work([Call(MatmulRoutine(product, tile), (node,), offsets)], option.jobs, option.time)]
        partial, adding = _halves(product, tile.parts)
        adder, sums = _adding_option(adding, self._gpu), self._reserve(tile.parts * part_size(product))
        first = Call(MatmulRoutine(partial, tile), (node,), _Offsets(sums, offsets.a, offsets.b))
        second = Call(MatmulRoutine(adding, adder.tile), (node,), offsets._replace(a=sums, b=0))
        return [Work([first], option.jobs, option.time), Work([second], adder.jobs, adder.time)]


def _time_by_warpgroups(product: Product, gpu: Gpu) -> float:
    """With the time to write the operands' copies, which may take a stage of its own."""
    copied_bytes = 2 * product.depth * (product.rows + product.columns)
    copying = MEETING + copied_bytes * NANOSECONDS_A_BYTE / gpu.units
    return gpu_warpgroups.best_routine(product, gpu).time_alone(gpu) + copying


def stage_time(works: Sequence[Work | _Option], units: int) -> float:
    """Until the busiest work-group has finished."""
    ordered = sorted(works, key=lambda work: -work.time)
    times = np.repeat([work.time for work in ordered], [work.jobs for work in ordered])
    return float(times[::units].sum())


def _halves(product: Product, parts: int) -> tuple[Product, Product]:
    """A split matmul's two products. The first leaves partial sums, which the second adds up and finishes."""
    sums = dense_addressing(product.rows, product.columns, round_up(product.columns, RUN))
    partial = product._replace(
        out=sums, start=Addressing(), side=Addressing(), finish=Finish.STORE, states=0, copy=Blocks()
    )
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
