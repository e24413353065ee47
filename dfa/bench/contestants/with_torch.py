"""PyTorch: eager with a fused optimizer, or the whole step under `torch.compile`.

Gradients are written out by hand, which is faster than autograd for both rules.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dfa.basics.arrays import Array
from dfa.bench.contestants.base import Contestant, Task


class Torch(Contestant):
    def __init__(self, task: Task, variant: str, device: str = "cpu") -> None:
        """Variants are `eager` or `compile`, then a thread count."""
        mode, threads = variant.split()
        self._task, self._threads = task, int(threads)
        torch.set_flush_denormal(True)
        torch.set_grad_enabled(False)
        self._on = partial(torch.as_tensor, device=device)
        self._weights = [
            self._on(w).contiguous(memory_format=torch.channels_last) if w.ndim > 2 else self._on(w)
            for w in task.weights()
        ]
        self._dense = sum(w.ndim > 2 for w in self._weights)
        """The first dense layer."""
        self._biases = [w.new_zeros(len(w)) for w in self._weights]
        self._params = self._weights + self._biases
        self._feedback = [self._on(matrix) for matrix in task.feedback()]
        self._inputs, self._labels = self._on(task.scaled(task.images)), self._on(task.labels.astype(int))
        self._adam = task.workload.optimizer == "adam"
        self._moments = [[torch.zeros_like(p) for p in self._params] for _ in range(2 * self._adam)]
        self._counts = [p.new_zeros(()) for p in self._params]
        self._step: Callable[..., None] = self._fused_step
        if mode == "compile":
            self._step = self._compiled(options={"cpp.dynamic_threads": True})

    def _compiled(self, **settings: object) -> Callable[..., None]:
        step: Callable[..., None] = torch.compile(self._plain_step, fullgraph=True, dynamic=False, **settings)
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
        return step

    def _forward(self, x: Tensor) -> list[Tensor]:
        outputs = [x]
        for w, b in zip(self._weights[self._dense :], self._biases[self._dense :], strict=True):
            if w is self._weights[-1]:
                outputs.append(F.linear(outputs[-1], w, b))
            elif x.is_cuda and not torch.compiler.is_compiling():  # cuBLAS applies the ReLU itself
                outputs.append(torch._addmm_activation(b, outputs[-1], w.T))
            else:
                outputs.append(F.linear(outputs[-1], w, b).relu_())
        return outputs

    def _deltas(self, x: Tensor, y: Tensor, factor: Tensor | None = None) -> tuple[list[Tensor], list[Tensor]]:
        """A `factor` takes the place of one over the batch size."""
        *hs, logits = self._forward(x)
        error = logits.softmax(1).sub_(y)
        deltas = [error.div_(len(x)) if factor is None else error.mul_(factor)]
        for index in reversed(range(1, len(hs))):
            signal = (
                F.linear(deltas[-1], self._feedback[self._dense + index - 1])
                if self._feedback
                else deltas[0] @ self._weights[self._dense + index]
            )
            deltas.insert(0, torch.ops.aten.threshold_backward(signal, hs[index], 0))
        return hs, deltas

    def _convolved_gradients(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Images stay channels-last, and pooling comes before the ReLU so that it has less to do."""
        aten, kept = torch.ops.aten, []
        x = x.view(len(x), 32, 32, 3).permute(0, 3, 1, 2)
        for w, b in zip(self._weights[: self._dense], self._biases, strict=False):
            a = F.conv2d(x, w, b, padding=2)
            pooled, winners = F.max_pool2d_with_indices(a, 2)
            kept.append((x, a, winners, x := pooled.relu_()))
        hs, deltas = self._deltas(x.permute(0, 2, 3, 1).flatten(1), y)
        weights, biases = [delta.T @ h for delta, h in zip(deltas, hs, strict=True)], [delta.sum(0) for delta in deltas]
        signal: Tensor = None if self._feedback else deltas[0] @ self._weights[self._dense]
        for index, (below, a, winners, h) in reversed(list(enumerate(kept))):
            signal = F.linear(deltas[-1], self._feedback[index]) if self._feedback else signal
            signal = signal.view(len(h), *h.shape[2:], -1).permute(0, 3, 1, 2) if signal.ndim == 2 else signal
            delta = aten.max_pool2d_with_indices_backward(
                aten.threshold_backward(signal, h, 0), a, [2, 2], [2, 2], [0, 0], [1, 1], False, winners
            )
            wanted = [bool(index) and not self._feedback, True, True]
            signal, weight, bias = aten.convolution_backward(
                delta, below, self._weights[index], [h.shape[1]], [1, 1], [2, 2], [1, 1], False, [0, 0], 1, wanted
            )
            weights, biases = [weight, *weights], [bias, *biases]
        return weights + biases

    def _gradients(self, x: Tensor, y: Tensor) -> list[Tensor]:
        if self._dense:
            return self._convolved_gradients(x, y)
        hs, deltas = self._deltas(x, y)
        return [delta.T @ h for delta, h in zip(deltas, hs, strict=True)] + [delta.sum(0) for delta in deltas]

    def _fused_step(self, x: Tensor, y: Tensor, rate: Tensor) -> None:
        lr = rate.item()
        if self._adam:
            self._fused_adam(self._gradients(x, y), lr)
            return
        hs, deltas = self._deltas(x, y)
        for w, b, delta, h in zip(self._weights, self._biases, deltas, hs, strict=True):
            w.addmm_(delta.T, h, alpha=-lr)  # the step is fused into the gradient's matmul
            b.sub_(delta.sum(0), alpha=lr)

    def _fused_adam(self, gradients: list[Tensor], lr: Tensor | float) -> None:
        torch._foreach_add_(self._counts, 1)
        torch._fused_adam_(
            self._params, gradients, *self._moments, [], self._counts,
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _plain_step(self, x: Tensor, y: Tensor, rate: Tensor) -> None:
        steps = self._gradients(x, y)
        if self._adam:
            t = self._counts[0].add_(1)
            correction = (1 - 0.999**t).sqrt()
            rate = rate * correction / (1 - 0.9**t)
            steps = [
                m.lerp_(g, 0.1) / (v.lerp_(g * g, 0.001).sqrt() + 1e-8 * correction)
                for g, m, v in zip(steps, *self._moments, strict=True)
            ]
        for param, step in zip(self._params, steps, strict=True):
            param.sub_(rate * step)

    def _shuffled(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Each step's inputs and targets."""
        task = self._task
        order = self._on(task.order(epoch)).view(task.steps, -1)
        return self._inputs[order], F.one_hot(self._labels[order], task.workload.sizes[-1]).float()

    def epoch(self, epoch: int) -> Callable[[], object]:
        batches = list(zip(*self._shuffled(epoch), torch.from_numpy(self._task.rates(epoch)), strict=True))

        def run() -> None:
            torch.set_num_threads(self._threads)
            for batch in batches:
                self._step(*batch)

        return run

    def predictor(self, images: Array) -> Callable[[], Array]:
        inputs = self._on(self._task.scaled(images))

        def run() -> Array:
            torch.set_num_threads(self._threads)
            result: Array = self._forward(inputs)[-1].cpu().numpy()
            return result

        return run
