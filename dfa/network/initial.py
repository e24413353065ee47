"""Initial weights and feedback matrices. A draw depends on (seed, layer, neuron), never on the rank."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from threadpoolctl import threadpool_limits

from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div, even_parts
from dfa.basics.seeds import FEEDBACK, WEIGHTS, generator
from dfa.network import Network, Slice, Window

INITIALISERS = ("lecun", "he", "glorot", "orthogonal", "identity")
FEW_OUTPUTS = 10
_NEURONS_A_STREAM = 16


@dataclass(frozen=True)
class Draws:
    network: Network
    seed: int = 0
    weight_scale: float = 1.0
    feedback_seed: int = 0
    feedback_scale: float = 1.0
    initialiser: str = "lecun"
    first_output: float | None = None
    """Where the outputs are to start, if their activation is flat below 0, as ReLU is, so that they could die."""

    def __call__(self, name: str, piece: Slice) -> Array:
        layer, shape = self.network.layers[piece.layer], self.network.tensor_shape(name, piece.layer)
        assert shape
        if name == "bias":
            start = self.first_output if piece.layer == self.network.last else None
            return np.full(piece.width, start or 0, np.float32)
        if name == "weight":
            rows = self._weights(piece) * np.float32(self.weight_scale * self._quietening(piece.layer))
        else:  # B, or the fixed matrix of feedback alignment
            count = layer.width * layer.kept if name == "feedback" else layer.inputs
            rows = _normal(FEEDBACK, self.feedback_seed, piece, math.prod(shape[1:]), self.feedback_scale / count**0.5)
        return rows.reshape(piece.width, *shape[1:])

    def _quietening(self, index: int) -> float:
        """Many outputs start close to zero.

        Otherwise their noise is most of the error, and B passes it to every hidden unit as a call to fall silent.
        """
        if index < self.network.last:
            return 1.0
        if self.first_output is not None:
            return 1 / max(FEW_OUTPUTS, self.network.outputs)
        return min(1.0, FEW_OUTPUTS / self.network.outputs) if index else 1.0

    def _weights(self, piece: Slice) -> Array:
        layer = self.network.layers[piece.layer]
        if self.initialiser == "orthogonal":
            return _orthogonal(self.seed, piece.layer, layer.width, layer.inputs)[piece.start : piece.stop]
        variance = {"he": 2 / layer.inputs, "glorot": 2 / (layer.inputs + layer.width)}.get(
            self.initialiser, 1 / layer.inputs
        )
        if (
            self.initialiser == "identity"
            and 0 < piece.layer < self.network.last
            and not self.network.reading(piece.layer)
        ):
            return self._passing_on(piece)
        return _normal(WEIGHTS, self.seed, piece, layer.inputs, variance**0.5)

    def _passing_on(self, piece: Slice) -> Array:
        """Weights that hand the layer below on unchanged, so that a deep network starts out as a shallow one.

        As many signals pass as the narrowest layer so far has room for. A narrower layer adds some together.
        A wider one makes copies, which a little noise tells apart and the next layer averages.
        """
        layers = self.network.layers[: piece.layer + 1]
        first = max(index for index in range(piece.layer) if index == 0 or self.network.reading(index))
        coming, going = (min(layer.width for layer in layers[first:end]) for end in (-1, None))
        signals = np.arange(layers[-1].inputs) % coming
        shares = 1 / np.bincount(signals)[signals] / np.sqrt(np.bincount(np.arange(coming) % going)[signals % going])
        copies = np.equal.outer(np.arange(piece.start, piece.stop) % going, signals % going) * shares
        noise = _normal(WEIGHTS, self.seed, piece, len(signals), 0.7 / (len(self.network.layers) * len(signals)) ** 0.5)
        return np.asarray(copies + noise, np.float32)


def _normal(purpose: int, seed: int, piece: Slice, columns: int, deviation: float) -> Array:
    streams = range(piece.start // _NEURONS_A_STREAM, ceil_div(piece.stop, _NEURONS_A_STREAM))
    rows = np.empty((len(streams), _NEURONS_A_STREAM, columns), np.float32)
    for block, stream in zip(rows, streams, strict=True):
        generator(purpose, seed, piece.layer, stream).standard_normal(dtype=np.float32, out=block)
    rows *= deviation
    return rows.reshape(-1, columns)[piece.start % _NEURONS_A_STREAM :][: piece.width]


@lru_cache(1)
def _orthogonal(seed: int, index: int, width: int, inputs: int) -> Array:
    with threadpool_limits(1, "blas"):
        return _orthonormal(_normal(WEIGHTS, seed, Slice(index, 0, width), inputs, 1).astype(float)).astype(np.float32)


def aligned_feedback(network: Network, weights: Callable[[str, Slice], Array], scale: float) -> Iterator[Array]:
    """Each hidden layer's B, from the top down: the product of the initial weights above it, kept orthonormal."""
    product = None  # [outputs, the features of a layer's output, channel first]
    for index in range(network.last, 0, -1):
        layer = network.layers[index]
        with threadpool_limits(1, "blas"):  # the last bits must not depend on the thread count
            if layer.window and product is not None:
                total = _through_convolution(product, weights("weight", Slice(index, 0, layer.width)), layer.window)
            else:
                total = np.zeros((network.outputs, layer.inputs))
                for part in even_parts(range(layer.width), ceil_div(layer.width * layer.inputs, 1 << 22)):
                    rows = weights("weight", Slice(index, part.start, part.stop))
                    if product is None:
                        total[part.start : part.stop] = rows
                    else:
                        total += product[:, part.start : part.stop] @ rows
            product = _orthonormal(total)
        yield scale * product.T.reshape(network.tensor_shape("feedback", index - 1) or ())


def _through_convolution(product: Array, weight: Array, window: Window) -> Array:
    """The transposed linear map, with average pooling standing in for the maximum."""
    cells = product.reshape(len(product), len(weight), *window.pooled)
    spread = cells.repeat(window.pool[0], axis=2).repeat(window.pool[1], axis=3)
    total = np.zeros((len(product), weight.shape[1], *window.padded))
    for y, x in np.ndindex(window.kernel):
        reached = total[:, :, y :: window.stride[0], x :: window.stride[1]][:, :, : spread.shape[2], : spread.shape[3]]
        reached += np.einsum("ocyx,ci->oiyx", spread, weight[:, :, y, x])
    (top, left), (height, width) = window.padding, window.image
    return total[:, :, top : top + height, left : left + width].reshape(len(product), -1)


def _orthonormal(matrix: Array) -> Array:
    """U Vᵀ of the SVD, without the directions that a narrow layer has lost. The small Gram matrix gives it fastest."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthonormal(matrix.T).T
    squares, u = np.linalg.eigh(matrix @ matrix.T)
    kept = squares > 1e-10 * squares[-1]
    result: Array = (u[:, kept] / np.sqrt(squares[kept])) @ u[:, kept].T @ matrix
    return result
