"""PyTorch on CUDA in strict float32. A whole epoch is captured as one graph, so Python is not in the step."""

from collections.abc import Callable

import torch
from torch import Tensor

from dfa.bench.contestants.base import Task
from dfa.bench.contestants.with_torch import Torch
from dfa.bench.contestants.with_torch_bf16 import TorchBf16

_ALIGNED = 4
"""Numbers between two steps' rates. Compiled code would copy an argument that is not aligned to 16 bytes."""


class Cuda(Torch):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants are `eager`, or a mode of `torch.compile`."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        super().__init__(task, "eager 1", "cuda")
        self._ones = torch.ones(task.workload.batch, device="cuda")
        if variant != "eager":
            self._step = self._compiled(mode=variant)
        inputs, targets = self._shuffled(0)
        self._held = inputs, targets, torch.zeros(task.steps, _ALIGNED, device="cuda")
        batches = list(zip(inputs, targets, self._held[2][:, 0], strict=True))
        for batch in batches[:2]:  # at a rate of zero, to compile and to warm the allocator
            self._step(*batch)
        for state in self._counts, *self._moments:
            torch._foreach_zero_(state)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for batch in batches:
                self._step(*batch)

    def _fused_step(self, x: Tensor, y: Tensor, rate: Tensor) -> None:
        """The rate stays on the device, since a graph would freeze a Python number."""
        if self._adam:
            self._fused_adam(self._gradients(x, y), rate)
            return
        hs, deltas = self._deltas(x, y, rate)
        for w, b, delta, h in zip(self._weights, self._biases, deltas, hs, strict=True):
            w.addmm_(delta.T, h, alpha=-1 / len(x))
            b.addmv_(delta.T, self._ones, alpha=-1 / len(x))

    def epoch(self, epoch: int) -> Callable[[], object]:
        fresh = *self._shuffled(epoch), self._on(self._task.rates(epoch))[:, None]
        for held, values in zip(self._held, fresh, strict=True):
            held.copy_(values)
        torch.cuda.synchronize()

        def run() -> None:
            self._graph.replay()
            torch.cuda.synchronize()

        return run

    def matmul_rates(self) -> dict[str, float]:
        """The card's FLOP a second in one large product of random matrices."""
        size, rates = 8192, {}
        for name, dtype in ("float32", torch.float32), ("bf16", torch.bfloat16):
            a, b = torch.randn(2, size, size, dtype=dtype, device="cuda")
            times = []
            for _ in range(6):
                began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                began.record()
                torch.mm(a, b)
                ended.record()
                torch.cuda.synchronize()
                times.append(began.elapsed_time(ended) / 1e3)
            rates[name] = 2 * size**3 / min(times)
        return rates


class CudaBf16(Cuda, TorchBf16):
    """Mixed precision, for a mode of `torch.compile`."""
