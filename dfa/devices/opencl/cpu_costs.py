"""Estimates a record's cycles on a core with two multipliers, if its operands are in the caches.

Plans follow from these, not from timings, so they repeat. `python -m dfa.bench plans` sets them beside measured times.
"""

from dfa.basics.parts import LINE, ceil_div
from dfa.devices.opencl import records
from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.opencl.cpu_winograd import POINTS
from dfa.devices.opencl.records import Finish, Record

SIGNAL_CYCLES = 400
"""From one thread's signal until another sees it: about 100 ns within a socket."""
COUNTER_CYCLES = 20
"""For each further counter that a wait reads. Their cache misses overlap."""
_RECORD_CYCLES, _LATENCY = 60, 4
_FINISH_CYCLES, _STATE_CYCLES = 2, 6
"""For a vector of sums, and for each of the optimizer's states."""
_GATHER_CYCLES, _TRANSPOSE_CYCLES, _SCORE_CYCLES, _ENTRY_CYCLES = 3, 4, 40, 2
"""For a vector. Scoring has a sample to a lane."""
_TRANSFORM_CYCLES = 30
"""For a vector of Winograd's squares or kernels."""


def cycles(record: Record, shape: CpuShape, states: int) -> float:
    return _RECORD_CYCLES + _work(record, shape, states)


def _work(record: Record, shape: CpuShape, states: int) -> float:
    def vectors(columns: int) -> int:
        return ceil_div(columns, shape.width)

    match record:
        case records.Matmul(rows, columns, depth, ending):
            across, (tiles, lone_rows) = vectors(columns), divmod(rows, 4)
            lone_rows = 0 if tiles > 1 and lone_rows == 2 else lone_rows  # tiles of 6 take those
            term = (rows - lone_rows) * max(across, 1.25) / 2 + lone_rows * max(across / 2, _LATENCY)
            finish = _FINISH_CYCLES + (states * _STATE_CYCLES if ending.finish == Finish.OPTIMIZE else 0)
            return depth * term + rows * across * finish
        case records.WinogradWeights(channels, columns):
            return channels * vectors(columns) * _TRANSFORM_CYCLES
        case records.Winograd(inputs, columns) | records.WinogradGradient(inputs, columns):
            transforms = (vectors(inputs.channels) + vectors(columns)) * _TRANSFORM_CYCLES
            return inputs.squares * (POINTS * inputs.channels * vectors(columns) / 2 + transforms)
        case records.WinogradTotals(rows, columns):
            return rows * vectors(columns) * (_FINISH_CYCLES + states * _STATE_CYCLES)
        case records.Gather(rows, columns):
            return rows * vectors(columns) * (_GATHER_CYCLES + (_TRANSPOSE_CYCLES if record.turned else 0))
        case records.Transpose(rows, columns) | records.Pair(rows, columns):
            return rows * vectors(columns) * _TRANSPOSE_CYCLES
        case records.Score(rows, columns):
            return vectors(rows) * (columns + shape.width) * _SCORE_CYCLES
        case records.AddWinners(cells, channels, depth):
            return cells * channels * (depth / shape.width / 2 + _LATENCY)
        case records.SpreadWinners(images, neurons, height, width):
            cells = images * record.picture.cells_down * record.picture.cells_across
            return cells * neurons * height * width * vectors(record.room.stride) / 2
        case records.FinishWinners(rows, columns):
            return rows * vectors(columns) * (LINE + _FINISH_CYCLES + states * _STATE_CYCLES)
        case records.GatherImages(images, channels) | records.Pool(images, channels) | records.Unpool(images, channels):
            return images * record.picture.height * record.picture.width * vectors(channels) * _GATHER_CYCLES
        case records.Attention(sequences, positions, _, size, first_head, end_head, causal):
            pairs = sequences * (end_head - first_head) * positions * vectors(positions) * (0.7 if causal else 1)
            return pairs * (size * (2.5 if record.cotangent.slots else 1) + _SCORE_CYCLES / 2)
        case records.Reduce(rows, columns, depth):
            return rows * (vectors(depth) + shape.width if record.along_rows else depth * vectors(columns))
        case records.ScatterAdd(rows, columns, depth, height):
            return rows * (depth + height) * vectors(columns) * _ENTRY_CYCLES
        case records.Permute(rows, columns):
            return rows * columns * _ENTRY_CYCLES
        case records.Elementwise(rows, columns) | records.Dropout(rows, columns) | records.Take(rows, columns):
            return rows * vectors(columns) * _ENTRY_CYCLES
    return 0
