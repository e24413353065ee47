"""The aligned B: the network's first Jacobians, multiplied together and kept orthonormal."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from threadpoolctl import threadpool_limits

from dfa import graph
from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.basics.parts import ceil_div, even_parts
from dfa.config.settings import Settings
from dfa.engine.worker import Source
from dfa.graph import Name
from dfa.graph.autodiff import pull_back
from dfa.graph.modes import at_rest
from dfa.network import Network, Slice
from dfa.network.block import Block
from dfa.network.convolution import Convolution
from dfa.network.dense import Dense
from dfa.network.initial import orthonormal
from dfa.tracing import Tensor

_NUMBERS_AT_ONCE = 1 << 22
_PROBES, _PROBING_WORK = 16, 1 << 26
"""Random inputs, each with both signs, over which any other block's Jacobian is averaged. A large one gets fewer."""


def aligned_feedback(network: Network, weights: Source, scale: float) -> Iterator[Array]:
    """Each hidden layer's B, from the top down."""
    product = None  # [the error's numbers, the features of a layer's output, channel first]
    for index in range(network.last, 0, -1):
        layer = network.layers[index]
        if network.has_head and product is None:
            product = np.eye(network.error_shape[-1])
        elif product is None or not layer.is_residual:
            with threadpool_limits(1, "blas"):  # the last bits must not depend on the thread count
                total = _through(product, network, index, weights)
                if not total.any():  # no gradient passes through the block, so there is nothing to align with
                    total = np.random.default_rng(index).standard_normal(total.shape)
                product = orthonormal(total)
        yield scale * product.T.reshape(network.tensor_shape("feedback", index - 1) or ())


def _through(product: Array | None, network: Network, index: int, weights: Source) -> Array:
    layer = network.layers[index]
    if isinstance(layer, Dense) or product is None:
        return _through_dense(product, layer, index, weights)
    own = {name: weights(name, Slice(index, 0, shape[0])) for name, shape in layer.parameters(layer.width).items()}
    if isinstance(layer, Convolution):
        return _through_convolution(product, layer, own["weight"])
    if not network.is_language:
        return _through_any_block(product, layer, own)
    needed = 3 * product.nbytes * layer.pixels
    machine.require_memory(needed, f"the aligned B through {layer}", ". Use --feedback independent or --rule local")
    at_every_position = _through_any_block(product.repeat(layer.pixels, axis=1), layer, own)
    return np.asarray(at_every_position.reshape(len(product), -1, layer.pixels).mean(axis=2))


def _through_dense(product: Array | None, layer: Block, index: int, weights: Source) -> Array:
    """Its weights, some at a time, since they may be more than this rank can hold."""
    total = np.zeros((layer.width if product is None else len(product), layer.inputs))
    for part in even_parts(range(layer.width), ceil_div(layer.work, _NUMBERS_AT_ONCE)):
        rows = weights("weight", Slice(index, part.start, part.stop))
        if product is None:
            total[part.start : part.stop] = rows
        else:
            total += product[:, part.start : part.stop] @ rows
    return total


def _through_convolution(product: Array, layer: Convolution, weight: Array) -> Array:
    """Its linear map, with average pooling standing in for the maximum."""
    window = layer.window
    cells = product.reshape(len(product), len(weight), *layer.shape[:2])
    spread = cells.repeat(layer.pool[0], axis=2).repeat(layer.pool[1], axis=3)
    total = np.zeros((len(product), weight.shape[1], *window.padded))
    for y, x in np.ndindex(window.kernel):
        reached = total[:, :, y :: window.stride[0], x :: window.stride[1]][:, :, : spread.shape[2], : spread.shape[3]]
        reached += np.einsum("ocyx,ci->oiyx", spread, weight[:, :, y, x])
    (top, left), (height, width) = window.padding, window.image
    return total[:, :, top : top + height, left : left + width].reshape(len(product), -1)


def _through_any_block(product: Array, layer: Block, parameters: Mapping[str, Array]) -> Array:
    """Its mean Jacobian, by autodiff. The two signs make that of a ReLU layer exactly half its weights."""
    from dfa.tensor.compiled import Compiled  # few runs need it

    x, cotangent = (graph.argument(shape, Name("probe"), per_sample=True) for shape in (layer.input_shape, layer.shape))
    constants = {name: Tensor(graph.constant(values)) for name, values in parameters.items()}
    output = layer.apply(Tensor(x), constants).node
    gradient = pull_back(at_rest(output), cotangent, [x])
    batch = min(len(product), ceil_div(_NUMBERS_AT_ONCE, layer.numbers))
    back = Compiled([x, cotangent], gradient, Settings(device="numpy", threads=1, precision="float64"), batch)
    count = min(_PROBES, ceil_div(_PROBING_WORK, layer.work * len(product)))
    probes = np.random.default_rng(0).standard_normal((count, *layer.input_shape))
    cotangents = np.moveaxis(product.reshape(len(product), layer.width, *layer.shape[:-1]), 1, -1)
    total = np.zeros((len(product), *layer.input_shape))
    for first in range(0, len(product), batch):
        rows = np.arange(first, first + batch).clip(max=len(product) - 1)
        for probe in *probes, *-probes:
            total[rows] += np.nan_to_num(back([probe, cotangents[rows]])[0], posinf=0, neginf=0)
    return np.moveaxis(total, -1, 1).reshape(len(product), math.prod(layer.input_shape))
