"""Initial weights and feedback matrices. A draw depends on (seed, layer, neuron), never on the rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from dfa.devices.base import Array
from dfa.devices.memory import ceil_div, even_parts
from dfa.network import Network, Slice

WEIGHTS, FEEDBACK, SPLIT, SHUFFLE = range(4)
_NEURONS_A_STREAM = 16


def generator(purpose: int, seed: int, *keys: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(purpose, *keys))))


@dataclass(frozen=True)
class Draws:
    """weight ~ N(0, weight_scale² / inputs), bias = 0, feedback ~ N(0, feedback_scale² / width)"""

    network: Network
    seed: int
    weight_scale: float
    feedback_seed: int
    feedback_scale: float

    def __call__(self, name: str, piece: Slice) -> Array:
        layer = self.network.layers[piece.layer]
        if name == "weight":
            return _normal(WEIGHTS, self.seed, piece, layer.inputs, self.weight_scale / layer.inputs**0.5)
        if name == "feedback":
            return _normal(
                FEEDBACK, self.feedback_seed, piece, self.network.outputs, self.feedback_scale / layer.width**0.5
            )
        return np.zeros(piece.width, np.float32)


def _normal(purpose: int, seed: int, piece: Slice, columns: int, deviation: float) -> Array:
    streams = range(piece.start // _NEURONS_A_STREAM, ceil_div(piece.stop, _NEURONS_A_STREAM))
    rows = np.empty((len(streams), _NEURONS_A_STREAM, columns), np.float32)
    for block, stream in zip(rows, streams, strict=True):
        generator(purpose, seed, piece.layer, stream).standard_normal(dtype=np.float32, out=block)
    rows *= deviation
    return rows.reshape(-1, columns)[piece.start % _NEURONS_A_STREAM :][: piece.width]


def aligned_feedback(network: Network, weights: Callable[[str, Slice], Array], scale: float) -> Iterator[Array]:
    """Each hidden layer's B, from the top down: the product of the initial weights above it, kept orthonormal."""
    product = None
    for index in range(network.last, 0, -1):
        layer = network.layers[index]
        with threadpool_limits(1, "blas"):  # the last bits must not depend on the thread count
            total = np.zeros((network.outputs, layer.inputs))
            for part in even_parts(range(layer.width), ceil_div(layer.width * layer.inputs, 1 << 22)):
                rows = weights("weight", Slice(index, part.start, part.stop))
                if product is None:
                    total[part.start : part.stop] = rows
                else:
                    total += product[:, part.start : part.stop] @ rows
            product = _orthonormal(total)
        yield scale * product.T


def _orthonormal(matrix: Array) -> Array:
    """U Vᵀ of the SVD, without the directions that a narrow layer has lost. The small Gram matrix gives it fastest."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthonormal(matrix.T).T
    squares, u = np.linalg.eigh(matrix @ matrix.T)
    kept = squares > 1e-10 * squares[-1]
    result: Array = (u[:, kept] / np.sqrt(squares[kept])) @ u[:, kept].T @ matrix
    return result
