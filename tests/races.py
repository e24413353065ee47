"""Looks for races in a CPU's table, from the addresses in its records. It shares no logic with the planner."""

import numpy as np

from dfa.devices.opencl import records
from dfa.devices.opencl.records import Finish

TICKS = 5


def footprint(record, step, tables, states, width):
    """The numbers that a record reads, and those that it writes, as lists of (starts, length)."""

    def first(operand):
        return operand.offset + step % operand.slots * operand.slot_size

    def rows(operand, count, columns):
        return [(first(operand) + np.arange(count) * operand.stride, columns)] if operand.slots else []

    def padded(operand, count, columns):
        return rows(operand, count, -(-columns // width) * width)

    def ending(end, count, columns):
        written = padded(end.out, count, columns)
        if end.finish == Finish.OPTIMIZE:
            return [
                (starts + state * end.state_spacing, length)
                for starts, length in written
                for state in range(1 + states)
            ]
        return written + padded(end.side, count, columns)

    def repeated(source, count, columns, height=None):
        own = height or (r.sample_rows if source.row_step else 1)
        total = count // r.sample_rows * own if source.sample_step else own
        return rows(source.matrix, total, columns if source.column_step else 1)

    match r := record:
        case records.Matmul():
            a = first(r.a) + np.add.outer(tables[r.a_rows :][: r.rows], tables[r.a_depths :][: r.depth]).ravel()
            last = [(np.array([r.last_a]), r.rows), (np.array([r.last_b]), r.columns)] if r.has_last_term else []
            read = [(a, 1), *rows(r.b, r.depth, r.columns), *rows(r.start, r.rows, r.columns), *last]
            return read, ending(r.ending, r.rows, r.columns)
        case records.WinogradWeights():
            return rows(r.weights, 9 * r.channels, r.columns) + rows(r.bias, 1, r.columns), rows(r.out, 1, 1)
        case records.Winograd() | records.WinogradGradient():
            s = r.inputs
            corners, taps = tables[s.corners :][: 4 * s.squares], tables[s.taps :][: 9 * s.channels]
            read = [(first(s.images) + np.add.outer(corners, taps).ravel(), 1)]
            room = rows(s.transformed, 1, 1) + rows(r.sums, 1, 1)
            if isinstance(r, records.Winograd):
                return read + rows(r.weights, 1, 1), room + ending(r.ending, 4 * s.squares, r.columns)
            return read + rows(r.delta, 4 * s.squares, r.columns), room + rows(r.totals, 1, 1)
        case records.WinogradTotals():
            if r.starts:
                return rows(r.ending.out, r.rows, r.columns), rows(r.totals, 1, 1)
            return rows(r.totals, 1, 1), ending(r.ending, r.rows, r.columns)
        case records.Gather():
            return [], padded(r.out, r.columns, r.rows) if r.turned else rows(r.out, r.rows, r.columns)
        case records.GatherImages():
            return [], rows(r.out._replace(stride=r.image_size), r.images, r.image_size)
        case records.Score():
            written = (
                padded(r.error, r.rows, r.error_width)
                + rows(r.scores, r.rows, 2)
                + rows(r.room, 1, 3 * r.columns * width)
            )
            return rows(r.outputs, r.rows, r.columns), written
        case records.Dropout():
            return [], padded(r.out, r.rows, r.columns) + padded(r.slopes, r.rows, r.columns)
        case records.Transpose():
            return rows(r.source, r.columns, r.rows), padded(r.out, r.rows, r.columns)
        case records.Pool() | records.Unpool():
            p = r.picture
            cells, out = (
                r.images * p.cells_down * p.cells_across,
                padded(r.out, r.images * p.frame_height * p.frame_width, r.channels),
            )
            if isinstance(r, records.Unpool):
                return rows(r.delta, cells, r.channels) + rows(r.winners, cells, r.channels), out
            kept = padded(r.slopes, cells, r.channels) + padded(r.winners, cells, r.channels)
            return rows(r.sums, r.images * p.height * p.width, r.channels), out + kept
        case records.AddWinners():
            corners = tables[r.corners :][: r.cells // r.image_cells * r.image_places]
            read = rows(r.delta, r.cells, r.channels) + rows(r.winners, r.cells, r.channels)
            return [(first(r.images) + corners, 1), *read], rows(r.sums, r.channels, r.depth)
        case records.FinishWinners():
            sums = first(r.sums) + np.add.outer(np.arange(r.columns) * r.sums.stride, tables[r.places :][: r.rows])
            return [(sums.ravel(), 1)], ending(r.ending, r.rows, r.columns)
        case records.SpreadWinners():
            p = r.picture
            cells, pixels = (
                r.images * p.cells_down * p.cells_across,
                (p.frame_height - 2 * r.top) * (p.frame_width - 2 * r.left),
            )
            read = (
                rows(r.delta, cells, r.neurons)
                + rows(r.winners, cells, r.neurons)
                + rows(r.weights, r.neurons, r.weights.stride)
            )
            room = rows(r.room, p.frame_height * p.frame_width, r.room.stride)
            return read, room + rows(r.out, r.images * pixels, r.room.stride)
        case records.Permute():
            channel, tap = np.divmod(np.arange(r.rows), r.taps)
            places = np.add.outer(channel + tap * r.tap_step, np.arange(r.columns) * r.column_step)
            return rows(r.source, r.rows, r.columns), [(first(r.out) + r.first + places.ravel(), 1)]
        case records.Elementwise():
            read = [part for source in (r.a, r.b, r.c) for part in repeated(source, r.rows, r.columns)]
            return read, (padded if r.has_spare_lanes else rows)(r.out, r.rows, r.columns)
        case records.Reduce():
            read = rows(r.source, r.rows, r.depth) if r.along_rows else rows(r.source, r.rows * r.depth, r.columns)
            return read, padded(r.out, r.rows, r.columns)
        case records.Take():
            read = repeated(r.source, r.rows, r.source.matrix.stride, r.height) + repeated(
                r.from_rows, r.rows, r.columns
            )
            return read, padded(r.out, r.rows, r.columns)
        case records.ScatterAdd():
            return rows(r.source, r.rows * r.depth, r.columns), padded(r.out, r.rows * r.height, r.columns)
        case records.Attention():
            count, size = r.sequences * r.positions, (r.end_head - r.first_head) * r.head_size
            columns = r.first_head * r.head_size + r.width * np.arange(3 if r.cotangent.slots else 1)
            starts = first(r.out) + np.add.outer(np.arange(count) * r.out.stride, columns).ravel()
            read = rows(r.packed, count, 3 * r.width) + (rows(r.cotangent, count, r.width) if r.cotangent.slots else [])
            return read, [(starts, size), *rows(r.room, 1, 1)]
        case records.Pair():
            height, words = (-(-r.rows // 2), r.columns) if r.down else (r.rows, (r.first_term + r.columns + 2) // 2)
            return rows(r.source, r.rows, r.columns), rows(r.out, height, words)
    assert isinstance(r, records.Sparse), r
    return [], []


def run_in_some_order(table, tables):
    """Each record's run, with its thread and with how far every thread was known to have got. A deadlock fails."""
    count = table[0].record.first
    lists = [table[head.first :][: head.length] for head, _ in table[:count]]
    todo = [[(tick, entry) for tick in range(TICKS) for entry in own] for own in lists]
    tasks, clocks, signals, runs = table[0].record.tasks, np.zeros((count, count), int), {}, []
    while any(clocks[thread, thread] < len(todo[thread]) for thread in range(count)):
        before = clocks.trace()
        for thread, own in enumerate(todo):
            while (position := clocks[thread, thread]) < len(own):
                tick, (record, lag) = own[position]
                if isinstance(record, records.Wait):
                    pairs = tables[record.pairs :][: 2 * record.threads].reshape(-1, 2)
                    wanted = [(other, tick * tasks + task) for other, task in pairs.tolist() if tick * tasks + task > 0]
                    if not signals.keys() >= set(wanted):
                        break
                    clocks[thread] = np.max([clocks[thread], *(signals[key] for key in wanted)], axis=0)
                clocks[thread, thread] += 1
                if isinstance(record, records.Done):
                    signals[thread, tick * tasks + record.task] = clocks[thread].copy()
                elif not isinstance(record, records.Wait) and tick >= lag:
                    runs.append((record, tick - lag, thread, clocks[thread].copy()))
        assert clocks.trace() > before, "the threads wait for each other"
    return runs


def check(table, tables, size, states, width, grain=1):
    """Every access must be ordered with the write before it, and with the write after it.

    A `grain` above 1 takes that many neighbouring numbers as one, to save time.
    """
    runs = run_in_some_order(table, tables)
    threads, clocks = np.array([run[2] for run in runs]), np.array([run[3] for run in runs])

    def cells(parts):
        spans = (np.add.outer(starts, np.arange(0, length, grain)).ravel() // grain for starts, length in parts)
        return np.concatenate([np.zeros(0, int), *spans])

    for numbers in range(len(runs)), reversed(range(len(runs))):
        writer = np.full(size // grain + 1, -1)
        for number in numbers:
            read, written = map(cells, footprint(*runs[number][:2], tables, states, width))
            others = np.flatnonzero(np.bincount(writer[np.concatenate([read, written])] + 1)[1:])
            earlier, later = np.minimum(others, number), np.maximum(others, number)
            unordered = others[clocks[later, threads[earlier]] < clocks[earlier, threads[earlier]]]
            assert not len(unordered), f"{runs[number][:3]} races with {runs[unordered[0]][:3]}"
            writer[written] = number
