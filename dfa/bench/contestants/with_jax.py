"""JAX: a whole epoch is one `jit` of a `scan`, with its state donated.

XLA's CPU backend runs a convolution many times slower inside a loop, so there each step is a call of its own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dfa.basics.arrays import Array
from dfa.bench.contestants.base import Contestant, Task

GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL"}


class Jax(Contestant):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants store the weights as `in-out` or `out-in`.

        `bf16` rounds the operands of the matmuls with the weights, and keeps the weights in float32.
        On a GPU, `unrolled` puts several steps in a turn of the loop, and `graph` puts the loop in a CUDA graph.
        """
        words = variant.split()
        self._task, self._flipped = task, "out-in" in words
        self._rounds = "bf16" in words
        jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would round to TF32
        laid_out = [w.transpose(2, 3, 1, 0) if w.ndim > 2 else w if self._flipped else w.T for w in task.weights()]
        params = [
            (jnp.array(w), jnp.zeros(layer.width))
            for w, layer in zip(laid_out, task.workload.network.layers, strict=True)
        ]
        moments = [jax.tree.map(jnp.zeros_like, params) for _ in range(2 if task.workload.optimizer == "adam" else 0)]
        self._state = params, moments, jnp.zeros(())
        self._feedback = [jnp.array(matrix.T) for matrix in task.feedback()]
        self._inputs = task.scaled(task.images)
        self._scan = jax.jit(
            lambda state, b, xs: jax.lax.scan(
                partial(self._step, b), state, xs, unroll=4 if "unrolled" in words else 1
            ),
            donate_argnums=0,
            compiler_options=GRAPHS if "graph" in words else None,
        )
        self._once = jax.jit(self._step, donate_argnums=1)

    def _dot(self, a: Any, b: Any) -> Any:
        if not self._rounds:
            return a @ b
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.matmul(a, b, precision="default", preferred_element_type=jnp.float32)

    def _layer(self, layer: Any, x: Any, last: bool) -> Any:
        w, b = layer
        if w.ndim > 2:
            images = x.reshape(len(x), *[math.isqrt(x.shape[1] // w.shape[2])] * 2, -1)
            a = jax.lax.conv_general_dilated(images, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")) + b
            cells = a.reshape(len(a), a.shape[1] // 2, 2, a.shape[2] // 2, 2, -1)
            return jax.nn.relu(cells.max(axis=(2, 4))).reshape(len(x), -1)
        a = self._dot(x, w.T if self._flipped else w) + b
        return a if last else jax.nn.relu(a)

    def _forward(self, params: Any, x: Any) -> list[Any]:
        outputs = [x]
        for layer in params:
            outputs.append(self._layer(layer, outputs[-1], layer is params[-1]))
        return outputs

    def _step(self, feedback: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        (params, moments, t), (x, labels, rate) = state, batch
        *hs, logits = outputs = self._forward(params, x)
        y, log_p = jax.nn.one_hot(labels, logits.shape[1]), jax.nn.log_softmax(logits)
        error = signal = (jnp.exp(log_p) - y) / len(x)
        grads: list[Any] = []
        for index, (w, _) in reversed(list(enumerate(params))):
            if w.ndim > 2:  # XLA merges the repeated forward pass, and drops whatever is not used
                grad, signal = jax.vjp(partial(self._layer, last=False), params[index], hs[index])[1](signal)
            else:
                delta = signal if index == len(hs) - 1 else jnp.where(outputs[index + 1] > 0, signal, 0)
                change = self._dot(delta.T, hs[index]) if self._flipped else self._dot(hs[index].T, delta)
                grad, signal = (change, delta.sum(0)), self._dot(delta, w if self._flipped else w.T)
            grads.insert(0, grad)
            signal = error @ feedback[index - 1] if feedback and index else signal
        t += 1
        if moments:
            m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
            v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], grads)
            correction = jnp.sqrt(1 - 0.999**t)
            moments, rate = [m, v], rate * correction / (1 - 0.9**t)
            grads = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 1e-8 * correction), m, v)
        params = jax.tree.map(lambda p, g: p - rate * g, params, grads)
        return (params, moments, t), -(y * log_p).sum()

    def epoch(self, epoch: int) -> Callable[[], object]:
        task = self._task
        order = task.order(epoch).reshape(task.steps, -1)
        batches = jax.block_until_ready(jax.device_put((self._inputs[order], task.labels[order], task.rates(epoch))))

        def run() -> None:
            self._state, _ = jax.block_until_ready(self._scan(self._state, self._feedback, batches))

        def run_stepwise() -> None:
            for batch in steps:
                self._state, _ = self._once(self._feedback, self._state, batch)
            jax.block_until_ready(self._state)

        stepwise = task.workload.convolutions and jax.default_backend() == "cpu"
        steps = jax.block_until_ready(list(zip(*batches, strict=True))) if stepwise else []
        return run_stepwise if steps else run

    def predictor(self, images: Array) -> Callable[[], Array]:
        forward, inputs = jax.jit(lambda params, x: self._forward(params, x)[-1]), jnp.array(self._task.scaled(images))
        return lambda: np.asarray(forward(self._state[0], inputs))
