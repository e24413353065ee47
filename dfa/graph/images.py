"""The primitives on images, which are [images, height, width, channels]."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dfa import graph
from dfa.basics.arrays import Array
from dfa.formulas.activations import BUILT_IN
from dfa.formulas.stored import Formula
from dfa.graph import Node

Pair = tuple[int, int]
"""Down, then across."""


class Frame(NamedTuple):
    """Where an image lies within a larger one of zeros: pixel (y, x) is at corner + (y, x) * step."""

    size: Pair
    corner: Pair = (0, 0)
    step: Pair = (1, 1)


@dataclass(frozen=True)
class Window:
    """How a kernel slides over an image."""

    image: Pair
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)

    @property
    def padded(self) -> Pair:
        return self.image[0] + 2 * self.padding[0], self.image[1] + 2 * self.padding[1]

    @property
    def frame(self) -> Frame:
        return Frame(self.padded, self.padding)

    @property
    def grid(self) -> Pair:
        """The places where it stops."""
        down, across = (
            (size - k) // step + 1 for size, k, step in zip(self.padded, self.kernel, self.stride, strict=True)
        )
        return down, across

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def pixels(self, images: int) -> Array:
        """A row for each place on each padded image, with the number of the pixel under each tap."""
        numbers = np.arange(images * math.prod(self.padded)).reshape(images, *self.padded)
        every = sliding_window_view(numbers, self.kernel, axis=(1, 2))
        return np.asarray(every[:, :: self.stride[0], :: self.stride[1]].reshape(-1, self.taps))


class Pooling(NamedTuple):
    """Cells that tile an image of size `grid`, and the frame that the result is put in."""

    grid: Pair
    cell: Pair
    frame: Frame
    activation: Formula = BUILT_IN["identity"]
    """What is applied first. Only a pass sets it."""

    @property
    def cells(self) -> Pair:
        return self.grid[0] // self.cell[0], self.grid[1] // self.cell[1]

    def __str__(self) -> str:
        return f"{self.cell[0]}×{self.cell[1]}"


def patches(x: Node, window: Window) -> Node:
    """A row for each place of the window, in the order channel, down, across. `add_patches` is its transpose."""
    return Node("patches", (x.shape[0] * math.prod(window.grid), x.shape[3] * window.taps), (x,), window)


def pool(x: Node, cell: Pair) -> Node:
    """The largest of each cell. Its `winners` are the numbers of those pixels within their image."""
    cells = x.shape[1] // cell[0], x.shape[2] // cell[1]
    return Node("pool", _sized(x, cells), (x,), Pooling((x.shape[1], x.shape[2]), cell, Frame(cells)))


def framed(x: Node, frame: Frame) -> Node:
    """It has no derivative, so it comes after autodiff."""
    return Node("framed", _sized(x, frame.size), (x,), Pooling((x.shape[1], x.shape[2]), (1, 1), frame))


def pick(x: Node, winners: Node, pooling: Pooling) -> Node:
    """The pixels that won, from other images."""
    return Node("pick", winners.shape, (x, winners), pooling)


def unpool(x: Node, winners: Node, pooling: Pooling) -> Node:
    """Gives each cell's value to its winner, and zero to the other pixels."""
    return Node("unpool", _sized(x, pooling.frame.size), (x, winners), pooling)


def expand_patches(node: Node) -> Node:
    (x,), window = node.inputs, node.detail
    images, channels = x.shape[0], x.shape[3]
    pixels = graph.reshape(x, x.matrix_shape)
    if any(window.padding):
        pixels = graph.scatter_add(pixels, _inside(window, images), images * math.prod(window.padded))
    taken = graph.take(pixels, graph.constant(window.pixels(images)))
    by_tap = graph.reshape(taken, (node.shape[0], window.taps, channels))
    return graph.reshape(graph.permute(by_tap, (0, 2, 1)), node.shape)


def expand_add_patches(node: Node) -> Node:
    (rows,), window = node.inputs, node.detail
    images, channels = node.shape[0], node.shape[3]
    by_tap = graph.permute(graph.reshape(rows, (rows.shape[0], channels, window.taps)), (0, 2, 1))
    terms = graph.reshape(by_tap, (rows.size // channels, channels))
    return added_up(terms, window, images)


def added_up(terms: Node, window: Window, images: int) -> Node:
    """From a row for each place of the window and tap, to the images of their sums."""
    pixels = graph.scatter_add(terms, graph.constant(window.pixels(images)), images * math.prod(window.padded))
    return graph.reshape(graph.take(pixels, _inside(window, images)), (images, *window.image, terms.shape[1]))


def _inside(window: Window, images: int) -> Node:
    """The numbers of the padded images' pixels that are not padding."""
    (top, left), (height, width) = window.padding, window.image
    numbers = np.arange(images * math.prod(window.padded)).reshape(images, *window.padded)
    return graph.constant(numbers[:, top : top + height, left : left + width])


def _sized(x: Node, size: Pair) -> graph.Shape:
    return x.shape[0], *size, x.shape[3]
