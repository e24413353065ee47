"""PyTorch in mixed precision: the weights and the optimizer stay in float32, and all between them is bf16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dfa.bench.contestants.base import Task
from dfa.bench.contestants.with_torch import Torch


class TorchBf16(Torch):
    """For dense networks. It rounds each matrix once a step, which is as seldom as autocast does."""

    def __init__(self, task: Task, variant: str, device: str = "cpu") -> None:
        super().__init__(task, variant, device)
        self._inputs, self._feedback = self._inputs.bfloat16(), [matrix.bfloat16() for matrix in self._feedback]

    def _gradients(self, x: Tensor, y: Tensor) -> list[Tensor]:
        weights, hs = [w.bfloat16() for w in self._weights], [x]
        for w, b in zip(weights, self._biases, strict=True):
            a = F.linear(hs[-1], w, b.bfloat16())
            hs.append(a if w is weights[-1] else a.relu_())
        deltas = [hs.pop().float().softmax(1).sub_(y).div_(len(x)).bfloat16()]
        for index in reversed(range(1, len(hs))):
            signal = F.linear(deltas[-1], self._feedback[index - 1]) if self._feedback else deltas[0] @ weights[index]
            deltas.insert(0, torch.ops.aten.threshold_backward(signal, hs[index], 0))
        changes = [(delta.T @ h).float() for delta, h in zip(deltas, hs, strict=True)]
        return changes + [delta.sum(0, dtype=torch.float32) for delta in deltas]

    def _fused_step(self, x: Tensor, y: Tensor, rate: Tensor) -> None:
        if self._adam:
            self._fused_adam(self._gradients(x, y), rate.item())
        else:
            torch._foreach_add_(self._params, self._gradients(x, y), alpha=-rate.item())
