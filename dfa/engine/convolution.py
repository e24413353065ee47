"""What a convolution adds to a dense layer's operations. Its matmuls are the same, on patches of an image."""

import math
from collections.abc import Iterator

from dfa.devices.memory import View
from dfa.devices.ops import Frame, Matmul, Op, Permute, Pool, Unpool
from dfa.engine.buffers import Buffers
from dfa.network import Slice, Window


def pool(buffers: Buffers, piece: Slice, rows: range, trains: bool, keeps: bool) -> Pool:
    """The output goes straight into the padded image that the next layer reads."""
    network = buffers.schedule.network
    layer, reader = network.layers[piece.layer], network.reading(piece.layer + 1)
    assert layer.window and layer.activation and reader
    return Pool(
        buffers.of_samples(buffers.delta(piece), rows),
        buffers.of_samples(buffers.output(piece.layer).cut(None, piece.neurons), rows),
        buffers.of_samples(buffers.pooled("kept", piece, ring=True), rows) if keeps else None,
        layer.activation,
        trains,
        layer.window.grid,
        layer.window.pool,
        Frame(reader.padded, reader.padding),
        samples=rows,
    )


def unpool(buffers: Buffers, piece: Slice, rows: range, signal: View, spreads: bool = False) -> Unpool:
    window = buffers.schedule.network.layers[piece.layer].window
    assert window
    spread = buffers.of_samples(_spread(buffers, piece, window), rows) if spreads else None
    delta, own = buffers.of_samples(buffers.delta(piece), rows), buffers.of_samples(signal, rows)
    return Unpool(delta, own, spread, window.grid, window.pool, _frame(window), samples=rows)


def pass_back(buffers: Buffers, piece: Slice, target: Slice, rows: range, weight: View) -> Iterator[Op]:
    """A slice's term of Wᵀ δa, for a slice of the convolution below it."""
    network, out = buffers.schedule.network, buffers.passed_back(piece, target)
    window, reading = network.layers[piece.layer].window, network.reading(piece.layer)
    assert reading
    taps = math.prod(reading.kernel)
    if window:  # a convolution of δa, spread out by the stride, with the kernel turned half a turn
        turned = buffers.scratch(("turned", piece, target), piece.width * taps, target.width)
        stride = turned.tensor.blocks[0].stride
        first, steps = (taps - 1) * stride, (1, -stride, taps * stride)
        left = buffers.patches(_spread(buffers, piece, window), Window(_frame(window).size, window.kernel))
    else:  # a dense layer: its columns change from channel-first order to that of the stored image
        pixel, out = out.tensor.blocks[0].stride, buffers.flat(out)
        turned = buffers.scratch(("turned", piece, target), piece.width, out.shape[1])
        first, steps = 0, (1, pixel, turned.tensor.blocks[0].stride)
        left = buffers.delta(piece)
    source = weight.cut(range(target.start * taps, target.stop * taps))
    for block in source.blocks():
        yield Permute(turned, source.cut(None, block.columns), taps, first + block.columns.start * steps[2], steps)
    yield Matmul(buffers.of_samples(out, rows), buffers.of_samples(left, rows), turned)


def _frame(window: Window) -> Frame:
    (height, width), (down, across) = window.image, window.kernel
    return Frame(
        (height + down - 1, width + across - 1),
        (down - 1 - window.padding[0], across - 1 - window.padding[1]),
        window.stride,
    )


def _spread(buffers: Buffers, piece: Slice, window: Window) -> View:
    return buffers.scratch(("spread", piece), buffers.schedule.batch * math.prod(_frame(window).size), piece.width)
