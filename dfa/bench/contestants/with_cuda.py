"""PyTorch on CUDA in strict float32: eager, or each step replayed from a captured graph."""

from collections.abc import Callable

import torch

from dfa.bench.contestants.base import Task
from dfa.bench.contestants.with_torch import Torch


class Cuda(Torch):
    def __init__(self, task: Task, variant: str) -> None:
        """Variants are `eager` and `graph`."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        super().__init__(task, "eager 1", "cuda")
        if variant == "graph":
            batch, outputs = task.workload.batch, task.workload.sizes[-1]
            held = [
                self._inputs[:batch].clone(),
                torch.zeros(batch, outputs, device="cuda"),
                torch.zeros((), device="cuda"),
            ]
            self._plain_step(*held)  # at a rate of zero, to warm the allocator
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._plain_step(*held)

            def replay(*arguments: torch.Tensor) -> None:
                for target, source in zip(held, arguments, strict=True):
                    target.copy_(source, non_blocking=True)
                graph.replay()

            self._step = replay

    def epoch(self, epoch: int) -> Callable[[], object]:
        run = super().epoch(epoch)
        torch.cuda.synchronize()
        return lambda: (run(), torch.cuda.synchronize())
