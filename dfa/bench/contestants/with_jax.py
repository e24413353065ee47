"""JAX: a whole epoch is one `jit` of a `scan`, with its state donated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dfa.bench.contestants.base import Contestant, Task
from dfa.devices.base import Array


class Jax(Contestant):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants store the weights as `in-out` or `out-in`."""
        self._task, self._flipped = task, variant == "out-in"
        params = [(jnp.array(w if self._flipped else w.T), jnp.zeros(len(w))) for w in task.weights()]
        moments = [jax.tree.map(jnp.zeros_like, params) for _ in range(2 * (task.workload.optimizer == "adam"))]
        self._state = params, moments, jnp.zeros(())
        self._feedback = [jnp.array(matrix.T) for matrix in task.feedback()]
        self._inputs = task.scaled(task.images)
        self._scan = jax.jit(lambda state, b, xs: jax.lax.scan(partial(self._step, b), state, xs), donate_argnums=0)

    def _forward(self, params: Any, x: Any) -> list[Any]:
        outputs = [x]
        for index, (w, b) in enumerate(params):
            a = outputs[-1] @ (w.T if self._flipped else w) + b
            outputs.append(jax.nn.relu(a) if index < len(params) - 1 else a)
        return outputs

    def _step(self, feedback: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        (params, moments, t), (x, labels, rate) = state, batch
        *hs, logits = self._forward(params, x)
        y, log_p = jax.nn.one_hot(labels, logits.shape[1]), jax.nn.log_softmax(logits)
        error = delta = (jnp.exp(log_p) - y) / len(x)
        grads: list[Any] = []
        for index in reversed(range(len(params))):
            grads.insert(0, (delta.T @ hs[index] if self._flipped else hs[index].T @ delta, delta.sum(0)))
            if index:
                w = params[index][0]
                signal = error @ feedback[index - 1] if feedback else delta @ (w if self._flipped else w.T)
                delta = jnp.where(hs[index] > 0, signal, 0)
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

        return run

    def predictor(self, images: Array) -> Callable[[], Array]:
        forward, inputs = jax.jit(lambda params, x: self._forward(params, x)[-1]), jnp.array(self._task.scaled(images))
        return lambda: np.asarray(forward(self._state[0], inputs))
