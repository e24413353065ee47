"""What a convolution adds to a dense layer's operations. Its matmuls are the same, on patches of an image."""

import math
from collections.abc import Iterator

from dfa.basics.parts import LINE, ceil_div, round_up
from dfa.devices.memory import View
from dfa.devices.ops import RUN_GROUP, AddWinners, Frame, Matmul, Op, Permute, Pool, Unpool
from dfa.engine.buffers import Buffers
from dfa.engine.parameters import Parameters
from dfa.formulas.rules import RULES
from dfa.network import Slice, Window

_MOST_GROUPS = 32


def forward(buffers: Buffers, piece: Slice, rows: range, patches: View, own: Parameters) -> Iterator[Op]:
    """A few images at a time, so that their sums are pooled while still in the cache.

    The output goes straight into the padded image that the next layer reads.
    """
    schedule, network = buffers.schedule, buffers.schedule.network
    layer, reader = network.layers[piece.layer], network.reading(piece.layer + 1)
    assert layer.window and layer.activation and reader
    fitting = buffers.device.images_at_once(layer.positions * round_up(piece.width, LINE))
    count = min(schedule.batch, fitting * ceil_div(schedule.batch, fitting * _MOST_GROUPS))
    room = buffers.unpooled("sums", piece, count * layer.positions)
    out = buffers.output(piece.layer).cut(None, piece.neurons)
    kept = buffers.pooled("kept", piece) if schedule.rule and RULES[schedule.rule].learns_feedback else None
    slopes, winners = (buffers.delta(piece), buffers.pooled("winners", piece)) if schedule.rule else (None, None)
    for first in range(0, len(rows), count):
        group = rows[first : first + count]
        sums = room.cut(range(len(group) * layer.positions))
        yield Matmul(sums, buffers.of_samples(patches, group), own.weight.values, own.bias.values)
        yield Pool(
            sums,
            buffers.of_samples(out, group),
            kept and buffers.of_samples(kept, group),
            slopes and buffers.of_samples(slopes, group),
            winners and buffers.of_samples(winners, group),
            layer.activation,
            layer.window.grid,
            layer.window.pool,
            Frame(reader.padded, reader.padding),
            samples=group,
        )


def skips_losers(buffers: Buffers, piece: Slice) -> bool:
    """Whether `add_winners` beats a matmul: most pixels must lose, and a patch's runs must be well filled.

    The two add in different orders, so the choice must not depend on how layers are sliced.
    """
    layer = buffers.schedule.network.layers[piece.layer]
    if not (layer.window and buffers.device.skips_losers):
        return False
    run = layer.inputs // (math.prod(layer.window.kernel) if piece.layer else layer.window.kernel[0])
    return math.prod(layer.window.pool) >= 4 and run >= 12


def add_winners(buffers: Buffers, piece: Slice, rows: range, patches: View) -> AddWinners:
    images, window = patches.matrix.base, patches.matrix.window
    assert images and window
    runs = math.prod(window.kernel) * sum(ceil_div(len(block.columns), LINE) for block in images.strips)
    sums = buffers.scratch(("winner sums", piece), piece.width, round_up(runs, RUN_GROUP) * LINE)
    return AddWinners(sums, patches, *_cells(buffers, piece, rows), fresh=rows.start == 0)


def unpool(buffers: Buffers, piece: Slice, rows: range, frame: Frame | None = None) -> Unpool:
    """δa for every pixel, perhaps within a frame."""
    window = buffers.schedule.network.layers[piece.layer].window
    assert window
    frame = frame or Frame(window.grid)
    whole = buffers.unpooled(str(frame), piece, buffers.schedule.batch * math.prod(frame.size))
    out = buffers.of_samples(whole, rows)
    return Unpool(out, *_cells(buffers, piece, rows), window.grid, window.pool, frame, samples=rows)


def pass_back(buffers: Buffers, piece: Slice, target: Slice, rows: range, weight: View) -> Iterator[Op]:
    """A slice's term of Wᵀ δa, for a slice of the convolution below it."""
    network, out = buffers.schedule.network, buffers.passed_back(piece, target)
    window, reading = network.layers[piece.layer].window, network.reading(piece.layer)
    assert reading
    taps = math.prod(reading.kernel)
    if window:  # a convolution of δa, spread out by the stride, with the kernel turned half a turn
        turned = buffers.scratch(("turned", piece, target), piece.width * taps, target.width)
        stride = turned.matrix.strips[0].stride
        first, steps = (taps - 1) * stride, (1, -stride, taps * stride)
        yield (spread := unpool(buffers, piece, rows, _frame(window)))
        left = buffers.patches(spread.out.matrix.whole, Window(spread.frame.size, window.kernel))
    else:  # a dense layer: its columns change from channel-first order to that of the stored image
        pixel, out = out.matrix.strips[0].stride, buffers.flat(out)
        turned = buffers.scratch(("turned", piece, target), piece.width, out.shape[1])
        first, steps = 0, (1, pixel, turned.matrix.strips[0].stride)
        left = buffers.delta(piece)
    source = weight.cut(range(target.start * taps, target.stop * taps))
    for block in source.strips():
        yield Permute(turned, source.cut(None, block.columns), taps, first + block.columns.start * steps[2], steps)
    yield Matmul(buffers.of_samples(out, rows), buffers.of_samples(left, rows), turned)


def _frame(window: Window) -> Frame:
    (height, width), (down, across) = window.image, window.kernel
    return Frame(
        (height + down - 1, width + across - 1),
        (down - 1 - window.padding[0], across - 1 - window.padding[1]),
        window.stride,
    )


def _cells(buffers: Buffers, piece: Slice, rows: range) -> tuple[View, View]:
    """Their δa and their winners."""
    return buffers.of_samples(buffers.delta(piece), rows), buffers.of_samples(buffers.pooled("winners", piece), rows)
