"""JAX's operations for `block_network.py`, and its steps."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp

from dfa.basics.arrays import Array
from dfa.bench.contestants.block_network import Operations, PeerNetwork, Values
from dfa.bench.contestants.with_jax import GRAPHS


class JaxOperations(Operations):
    def linear(self, x: Values, weight: Values, bias: Values | None) -> Values:
        return _biased((x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1), bias)

    def convolve(self, x: Values, weight: Values, bias: Values | None, stride: int) -> Values:
        padding, layout = [(weight.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
        return _biased(
            jax.lax.conv_general_dilated(x, weight, (stride, stride), padding, dimension_numbers=layout), bias
        )

    def normalise(self, kind: str, x: Values, gain: Values | None, bias: Values | None) -> Values:
        x = jax.nn.standardize(x, -1 if kind == "norm" else tuple(range(x.ndim - 1)))
        return _biased(x if gain is None else x * gain, bias)

    def attend(self, packed: Values, heads: int, causal: bool) -> Values:
        q, k, v = (part.reshape(*packed.shape[:2], heads, -1) for part in jnp.split(packed, 3, -1))
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(*packed.shape[:2], -1)

    def activate(self, name: str, x: Values) -> Values:
        return getattr(jax.nn, name)(x)

    def pool(self, kind: str, x: Values, size: int) -> Values:
        cells = x.reshape(len(x), x.shape[1] // size, size, x.shape[2] // size, size, -1)
        return cells.mean((2, 4)) if kind == "avgpool" else cells.max((2, 4))

    def held(self, x: Values) -> Values:
        return jax.lax.stop_gradient(x)

    def cross_entropy(self, sums: Values, labels: Values) -> Values:
        return -jnp.take_along_axis(jax.nn.log_softmax(sums), labels[..., None], -1).mean()


def _biased(x: Values, bias: Values | None) -> Values:
    return x if bias is None else x + bias


def stepper(
    network: PeerNetwork, tensors: Mapping[str, Array], xs: Array, ys: Array, rule: str, variant: str
) -> Callable[[], object]:
    """It takes a step of Adam on each batch, compiled whole, with its state donated.

    The variant `graph` is for a GPU. It makes one loop of all the steps, within a CUDA graph.
    """
    jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would round to TF32
    fixed = {name: jnp.array(values) for name, values in tensors.items() if name.endswith("feedback")}
    weights = {name: jnp.array(values) for name, values in tensors.items() if name not in fixed}
    state = [weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))]
    batches = [(jnp.array(x), jnp.array(y)) for x, y in zip(xs, ys, strict=True)]

    @partial(jax.jit, donate_argnums=0)
    def step(state: Values, fixed: Values, x: Values, y: Values) -> Values:
        weights, means, squares = state
        gradients = jax.grad(lambda own: network.loss(own | fixed, x, y, rule))(weights)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
        return [
            jax.tree.map(lambda w, m, v: w - 1e-4 * m / (jnp.sqrt(v) + 1e-8), weights, means, squares),
            means,
            squares,
        ]

    def run() -> None:
        for x, y in batches:
            state[:] = step(state, fixed, x, y)
        jax.block_until_ready(state)

    @partial(jax.jit, donate_argnums=0, compiler_options=GRAPHS if variant == "graph" else None)
    def steps(state: Values, fixed: Values, stacked: Values) -> Values:
        return jax.lax.scan(lambda state, batch: (step(state, fixed, *batch), None), state, stacked)[0]

    def run_as_one() -> None:
        state[:] = jax.block_until_ready(steps(state, fixed, stacked))

    stacked = jnp.array(xs), jnp.array(ys)
    return run_as_one if variant == "graph" else run
