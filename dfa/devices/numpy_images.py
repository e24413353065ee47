"""The NumPy device's work on images. Arrays are [samples, height, width, channels]."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dfa.basics.arrays import Array
from dfa.graph.images import Frame, Pair, Window


def patches(rows: Array, window: Window) -> Array:
    """From a row for each pixel of padded images, a row for each place of the window."""
    images = rows.reshape(-1, *window.padded, rows.shape[1])
    views = sliding_window_view(images, window.kernel, axis=(1, 2))[:, :: window.stride[0], :: window.stride[1]]
    return views.reshape(-1, rows.shape[1] * window.kernel[0] * window.kernel[1])


def framed(images: Array, frame: Frame) -> Array:
    result = np.zeros((len(images), *frame.size, images.shape[3]), images.dtype)
    inside = result[:, frame.corner[0] :: frame.step[0], frame.corner[1] :: frame.step[1]]
    inside[:, : images.shape[1], : images.shape[2]] = images
    return result


def moved(images: Array, moves: Array) -> Array:
    count, height, width, _ = images.shape
    down, across, mirrored = moves.astype(int).T[:, :, None]
    ys, xs = np.arange(height) - down, np.where(mirrored, np.arange(width)[::-1], np.arange(width)) - across
    inside = ((ys >= 0) & (ys < height))[:, :, None] & ((xs >= 0) & (xs < width))[:, None, :]
    result: Array = (
        images[np.arange(count)[:, None, None], ys[:, :, None] % height, xs[:, None, :] % width] * inside[..., None]
    )
    return result


def pool(values: Array, cell: Pair) -> Array:
    """The number of each cell's largest pixel within its image, in each channel. The first of equals wins."""
    height, width = values.shape[1] // cell[0], values.shape[2] // cell[1]
    corners = [np.s_[:, y : height * cell[0] : cell[0], x : width * cell[1] : cell[1]] for y, x in np.ndindex(cell)]
    down, across = np.divmod(np.stack([values[corner] for corner in corners]).argmax(axis=0), cell[1])
    ys, xs = np.indices((height, width))[..., None]
    return np.asarray((ys * cell[0] + down) * values.shape[2] + xs * cell[1] + across)


def take(images: Array, winners: Array) -> Array:
    return np.take_along_axis(_pixels(images), _pixels(winners), 1).reshape(winners.shape)


def unpool(delta: Array, winners: Array, grid: Pair) -> Array:
    result = np.zeros((len(delta), *grid, delta.shape[3]), delta.dtype)
    np.put_along_axis(_pixels(result), _pixels(winners).astype(int), _pixels(delta), 1)
    return result


def _pixels(images: Array) -> Array:
    return images.reshape(len(images), -1, images.shape[3])
