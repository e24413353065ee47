"""Cuts attention into jobs for a GPU: a block of one head's positions each."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from itertools import count
from typing import NamedTuple

from dfa.basics.parts import ceil_div
from dfa.devices.opencl import records
from dfa.devices.opencl.gpu_costs import ATTENTION_PRODUCT, ENTRIES
from dfa.devices.opencl.gpu_layout import RUN, Addressing, Axis, addressing
from dfa.devices.opencl.gpu_stages import Node
from dfa.devices.opencl.gpu_tiles import WARP, Gpu
from dfa.devices.opencl.gpu_work import Call, Work
from dfa.devices.opencl.records import Operand
from dfa.devices.opencl.source import kernel_text

_SUMS_BYTES = 256
"""Of an item's registers, for its scores and sums. The backward pass has two of each."""


class Pass(IntEnum):
    FORWARD = 0
    BY_QUERIES = 1
    BY_KEYS = 2


class AttentionRoutine(NamedTuple):
    """The head comment of gpu_attention.cl explains these."""

    record: records.Attention
    """With no offsets."""
    matrices: tuple[Addressing, ...]
    which: Pass
    lanes: int
    own_each: int
    other_each: int

    def own(self, gpu: Gpu) -> int:
        return gpu.group // self.lanes * self.own_each

    @property
    def other(self) -> int:
        return self.lanes * self.other_each

    @property
    def pitch(self) -> int:
        """Of a position in local memory, in runs. It is odd, so that neighbouring positions use different banks."""
        return ceil_div(self.record.head_size, RUN) | 1

    def jobs(self, gpu: Gpu) -> int:
        return self.record.sequences * self._heads * ceil_div(self.record.positions, self.own(gpu))

    def time(self, gpu: Gpu) -> float:
        """Of a job. A product's reads from local memory take longer than its multiply-adds."""
        record = self.record
        turns = ceil_div(record.positions, self.other)
        runs = ceil_div(record.head_size, RUN)
        runs_each = ceil_div(runs, self.lanes)
        scoring = runs * (self.own_each + self.other_each)
        mixing = self.other // RUN * (self.own_each + RUN * runs_each)
        reads = (scoring + mixing) * (1 if self.which == Pass.FORWARD else 2)
        return ENTRIES + turns * (2 * ENTRIES + reads * ATTENTION_PRODUCT)

    def template(self) -> str:
        return kernel_text("gpu_attention.cl")

    def room(self, gpu: Gpu) -> int:
        own, kinds = self.own(gpu), 1 if self.which == Pass.FORWARD else 2
        lines = kinds * own + 2 * self.other
        return gpu.group // RUN + lines * self.pitch + kinds * own * (self.other // RUN + 1)

    def constants(self, gpu: Gpu) -> dict[str, object]:
        record = self.record
        return {
            "MATRICES": self.matrices,
            "PASS": self.which,
            "SEQUENCES": record.sequences,
            "HEADS": self._heads,
            "POSITIONS": record.positions,
            "HEAD_SIZE": record.head_size,
            "ALL_HEADS_SIZE": record.width,
            "CAUSAL": record.causal,
            "LANES": self.lanes,
            "OWN_EACH": self.own_each,
            "OTHER_EACH": self.other_each,
            "PITCH": self.pitch,
        }

    @property
    def _heads(self) -> int:
        return self.record.width // self.record.head_size


@cache
def largest_head(gpu: Gpu) -> int:
    """Whose backward pass fits in the registers and the local memory."""

    def fits(size: int) -> bool:
        record = records.Attention(1, 1, size, size, 0, 1, False, Operand(), Operand(), Operand())
        return any(_routines(record, (), Pass.BY_KEYS, gpu))

    return next(size for size in count(RUN, RUN) if not fits(size)) - RUN


def notes_size(record: records.Attention) -> int:
    """Numbers that the backward pass leaves for its second stage: two for each query of each head."""
    return 2 * record.sequences * record.positions * record.width // record.head_size


def attention_works(node: Node, record: records.Attention, notes: int, gpu: Gpu) -> list[Work]:
    """For this stage, and for the next if it is the backward pass."""
    operands = record.out, record.packed, record.cotangent
    offsets = *(operand.offset for operand in operands), notes
    matrices = tuple(_one_head(operand, record) for operand in operands)
    works = []
    for which in (Pass.BY_QUERIES, Pass.BY_KEYS) if record.cotangent.slots else (Pass.FORWARD,):
        fitting = _routines(records.without_offsets(record), matrices, which, gpu)
        routine = min(fitting, key=lambda each: ceil_div(each.jobs(gpu), gpu.units) * each.time(gpu))
        works.append(Work([Call(routine, (node,), offsets)], routine.jobs(gpu), routine.time(gpu)))
    return works


def _routines(
    record: records.Attention, matrices: tuple[Addressing, ...], which: Pass, gpu: Gpu
) -> Iterator[AttentionRoutine]:
    for lanes in 4, 8, 16, WARP:
        for own_each in 1, 2, 4:
            for other_each in 1, 2, 4, 8:
                sums = own_each * (other_each + RUN * ceil_div(record.head_size, RUN * lanes))
                routine = AttentionRoutine(record, matrices, which, lanes, own_each, other_each)
                if sums * gpu.number_bytes <= _SUMS_BYTES and routine.room(gpu) <= gpu.room:
                    yield routine


def _one_head(operand: Operand, record: records.Attention) -> Addressing:
    rows, columns = Axis.strided(record.positions, operand.stride), Axis.strided(record.head_size, 1)
    found = addressing(rows._replace(ragged=True), columns._replace(ragged=True), operand)
    return found._replace(aligned=found.aligned and record.head_size % RUN == 0)
