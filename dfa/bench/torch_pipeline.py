"""Backprop with PyTorch's pipelining and DistributedDataParallel, with one thread a rank. Prints JSON.

Run it under MPICH's mpiexec, with a JSON object of `Request`'s fields.
"""

import json
import os
import sys
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn import functional

from dfa.basics.parts import even_parts

SCHEDULES = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "InterleavedZeroBubble": 2, "ZBVZeroBubble": 2}
"""Each with its stages a rank."""
_SECONDS, _FEWEST_STEPS = 1.5, 3


class Request(NamedTuple):
    sizes: list[int]
    """The inputs, the hidden layers and the outputs. With `heads`: the context, the blocks and the symbols."""
    batch: int
    heads: int = 0
    schedules: tuple[str, ...] = tuple(SCHEDULES)
    replicas: bool = False


class _Embedding(nn.Module):  # type: ignore[misc]
    def __init__(self, symbols: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(symbols, width), nn.Parameter(torch.randn(context, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.positions


class _Transformer(nn.TransformerEncoderLayer):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


def _blocks(request: Request) -> list[nn.Module]:
    """One for each hidden layer. The small layers at the ends join their neighbours."""
    first, *hidden, outputs = request.sizes
    if request.heads:
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True, "bias": False}
        blocks = [_Transformer(width, request.heads, 4 * width, **options) for width in hidden]
        blocks[0] = nn.Sequential(_Embedding(outputs, first, hidden[0]), blocks[0])
        blocks[-1] = nn.Sequential(blocks[-1], nn.LayerNorm(hidden[-1]))
    else:
        blocks = [nn.Sequential(nn.Linear(*shape), nn.ReLU(inplace=True)) for shape in pairwise([first, *hidden])]
    return [*blocks[:-1], nn.Sequential(blocks[-1], nn.Linear(hidden[-1], outputs))]


def _batch(request: Request, rows: int) -> tuple[Tensor, Tensor]:
    first, outputs = request.sizes[0], request.sizes[-1]
    if request.heads:
        return torch.randint(outputs, (rows, first)), torch.randint(outputs, (rows, first))
    return torch.randn(rows, first), torch.randint(outputs, (rows,))


def _loss(sums: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(sums.flatten(0, -2), labels.flatten())


def _step_seconds(modules: list[nn.Module], gradients: Callable[[], object]) -> float:
    """The best of a few steps."""
    optimizer = torch.optim.Adam([p for module in modules for p in module.parameters()], 3e-4, fused=True)

    def seconds(steps: int) -> float:
        dist.barrier()
        began = perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            gradients()
            optimizer.step()
        longest = torch.tensor(perf_counter() - began)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        return float(longest) / steps

    seconds(1)
    steps = max(1, int(_SECONDS / _FEWEST_STEPS / seconds(1)))
    return min(seconds(steps) for _ in range(_FEWEST_STEPS))


def pipelined(request: Request, name: str, micro_batches: int) -> float:
    rank, count, blocks = dist.get_rank(), dist.get_world_size() * SCHEDULES[name], _blocks(request)
    own = [rank, count - 1 - rank] if name == "ZBVZeroBubble" else list(range(rank, count, dist.get_world_size()))
    modules = [nn.Sequential(*blocks[part.start : part.stop]) for part in even_parts(range(len(blocks)), count)]
    examples = [_batch(request, request.batch // micro_batches)[0]]
    for module in modules:
        examples.append(module(examples[-1]).detach().requires_grad_())
    stages = [
        pipelining.PipelineStage(modules[s], s, count, torch.device("cpu"), examples[s], examples[s + 1]) for s in own
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(stages if len(stages) > 1 else stages[0], micro_batches, _loss)
    x, labels = _batch(request, request.batch)
    inputs, target = [x] if 0 in own else [], labels if count - 1 in own else None
    return _step_seconds([modules[s] for s in own], lambda: schedule.step(*inputs, target=target, return_outputs=False))


def replicated(request: Request, halves: bool) -> float:
    """With `halves`, gradients travel in 16 bits."""
    module = nn.parallel.DistributedDataParallel(
        nn.Sequential(*_blocks(request)), bucket_cap_mb=2, gradient_as_bucket_view=True, static_graph=True
    )
    if halves:
        module.register_comm_hook(None, fp16_compress_hook)
    x, labels = _batch(request, request.batch // dist.get_world_size())
    return _step_seconds([module], lambda: _loss(module(x), labels).backward())


def main(request: Request) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}.items():
        os.environ.setdefault(name, value)
    dist.init_process_group("gloo", rank=int(os.environ["PMI_RANK"]), world_size=int(os.environ["PMI_SIZE"]))
    trials = [(name, count) for name in request.schedules for count in (1, 2, 4) if count > 1 or name == "GPipe"]
    times = {f"{name}, {count} micro-batches": pipelined(request, name, count) for name, count in trials}
    if request.replicas:
        times |= {"DDP": replicated(request, halves=False), "DDP, 16-bit gradients": replicated(request, halves=True)}
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Request(**json.loads(sys.argv[1])))
