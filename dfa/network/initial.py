"""Initial weights and feedback matrices. A draw depends on (seed, layer, neuron), never on the rank."""

import math
from dataclasses import dataclass
from functools import lru_cache
from zlib import crc32

import numpy as np
from threadpoolctl import threadpool_limits

from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div
from dfa.basics.seeds import FEEDBACK, WEIGHTS, generator
from dfa.network import Network, Slice
from dfa.network.block import Block, weights_in
from dfa.network.dense import Dense
from dfa.network.own_block import OwnBlock
from dfa.rules.local import READOUT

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
        """Some rows of a tensor, as a file has it."""
        layer, shape = self.network.layers[piece.layer], self.network.tensor_shape(name, piece.layer)
        assert shape
        if name == READOUT:
            deviation = self._quietening(self.network.last) / shape[1] ** 0.5
            rows = _normal(FEEDBACK, self.seed, piece, shape[1], deviation, crc32(name.encode()))
        elif name not in layer.parameters(layer.width):
            rows = self._feedback(name, piece, math.prod(shape[1:]))
        elif isinstance(layer, OwnBlock):
            rows = self._own_parameter(layer, name, piece)
        elif name == "bias":
            start = self.first_output if piece.layer == self.network.last else None
            rows = np.full(piece.width, start or 0, np.float32)
        else:
            rows = self._weights(piece) * np.float32(self.weight_scale * self._quietening(piece.layer))
        return rows.reshape(piece.width, *shape[1:])

    def _feedback(self, name: str, piece: Slice, columns: int) -> Array:
        """B, or a fixed matrix of feedback alignment."""
        layer, mirrored = self.network.layers[piece.layer], self.network.mirrored(name, piece.layer)
        count = (
            _fan_in(layer, mirrored) if mirrored else layer.width * math.prod(self.network.feedback_image(piece.layer))
        )
        keys = [crc32(name.encode())] if mirrored and not layer.sliceable else []
        return _normal(FEEDBACK, self.feedback_seed, piece, columns, self.feedback_scale / count**0.5, *keys)

    def _own_parameter(self, layer: OwnBlock, name: str, piece: Slice) -> Array:
        _, shape, mean, deviation = next(each for each in layer.declared if each.name == name)
        is_orthogonal = deviation is None and self.initialiser == "orthogonal"
        if deviation is None:
            inputs = _fan_in(layer, name)
            deviation = self.weight_scale * self._variance(inputs, math.prod(shape) // inputs) ** 0.5
            deviation *= self._quietening(piece.layer)
        values = _normal(WEIGHTS, self.seed, piece, math.prod(shape[1:]), deviation, crc32(name.encode()))
        return _orthogonalised(values) * np.float32(self.weight_scale) if is_orthogonal else mean + values

    def _variance(self, inputs: int, outputs: int) -> float:
        return {"he": 2 / inputs, "glorot": 2 / (inputs + outputs)}.get(self.initialiser, 1 / inputs)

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
        if self.initialiser == "identity" and piece.layer < self.network.last and self._can_pass_on(piece.layer):
            return self._passing_on(piece)
        return _normal(WEIGHTS, self.seed, piece, layer.inputs, self._variance(layer.inputs, layer.width) ** 0.5)

    def _can_pass_on(self, index: int) -> bool:
        return index > 0 and isinstance(self.network.layers[index], Dense) and len(self.network.input_shape(index)) == 1

    def _passing_on(self, piece: Slice) -> Array:
        """Weights that hand the layer below on unchanged, so that a deep network starts out as a shallow one.

        As many signals pass as the narrowest layer so far has room for. A narrower layer adds some together.
        A wider one makes copies, which a little noise tells apart and the next layer averages.
        """
        layers = self.network.layers[: piece.layer + 1]
        first = max(index for index in range(piece.layer) if not self._can_pass_on(index))
        coming, going = (min(layer.width for layer in layers[first:end]) for end in (-1, None))
        signals = np.arange(layers[-1].inputs) % coming
        shares = 1 / np.bincount(signals)[signals] / np.sqrt(np.bincount(np.arange(coming) % going)[signals % going])
        copies = np.equal.outer(np.arange(piece.start, piece.stop) % going, signals % going) * shares
        noise = _normal(WEIGHTS, self.seed, piece, len(signals), 0.7 / (len(self.network.layers) * len(signals)) ** 0.5)
        return np.asarray(copies + noise, np.float32)


def _fan_in(layer: Block, name: str) -> int:
    """The terms that a matrix multiplies. One that is changed before its matmul is taken to be [..., in, out]."""
    weights = weights_in(layer, layer.width).get(name)
    return weights.terms if weights else layer.parameters(layer.width)[name][-2]


def _normal(purpose: int, seed: int, piece: Slice, columns: int, deviation: float, *keys: int) -> Array:
    streams = range(piece.start // _NEURONS_A_STREAM, ceil_div(piece.stop, _NEURONS_A_STREAM))
    rows = np.empty((len(streams), _NEURONS_A_STREAM, columns), np.float32)
    for block, stream in zip(rows, streams, strict=True):
        generator(purpose, seed, piece.layer, stream, *keys).standard_normal(dtype=np.float32, out=block)
    rows *= deviation
    return rows.reshape(-1, columns)[piece.start % _NEURONS_A_STREAM :][: piece.width]


@lru_cache(1)
def _orthogonal(seed: int, index: int, width: int, inputs: int) -> Array:
    return _orthogonalised(_normal(WEIGHTS, seed, Slice(index, 0, width), inputs, 1))


def _orthogonalised(matrix: Array) -> Array:
    with threadpool_limits(1, "blas"):
        return orthonormal(matrix.astype(float)).astype(np.float32)


def orthonormal(matrix: Array) -> Array:
    """U Vᵀ of the SVD, without the directions that a narrow layer has lost. The small Gram matrix gives it fastest."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthonormal(matrix.T).T
    squares, u = np.linalg.eigh(matrix @ matrix.T)
    kept = squares > 1e-10 * squares[-1]
    result: Array = (u[:, kept] / np.sqrt(squares[kept])) @ u[:, kept].T @ matrix
    return result
