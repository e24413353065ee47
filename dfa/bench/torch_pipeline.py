"""Backprop through torch.distributed.pipelining, with one thread a rank. Run it under torchrun. Prints JSON."""

import json
import sys
from itertools import pairwise
from time import perf_counter

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from dfa.basics.parts import even_parts

SCHEDULES = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "InterleavedZeroBubble": 2, "ZBVZeroBubble": 2}
"""Each with its stages a rank."""


def step_seconds(sizes: list[int], batch: int, name: str, micro_batches: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count, last = ranks * SCHEDULES[name], len(sizes) - 2
    shapes = list(pairwise(sizes))
    parts = [list(part) for part in even_parts(range(last), count)]
    parts[-1].append(last)  # the output layer is small
    own = [rank, count - 1 - rank] if name == "ZBVZeroBubble" else list(range(rank, count, ranks))
    modules = [
        nn.Sequential(*(m for i in parts[s] for m in [nn.Linear(*shapes[i]), nn.ReLU()][: 2 if i < last else 1]))
        for s in own
    ]
    rows = batch // micro_batches
    stages = [
        pipelining.PipelineStage(
            module, s, count, torch.device("cpu"),
            input_args=torch.zeros(rows, sizes[parts[s][0]], requires_grad=s > 0),
            output_args=torch.zeros(rows, sizes[parts[s][-1] + 1], requires_grad=True),
        )
        for module, s in zip(modules, own, strict=True)
    ]  # fmt: skip
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if len(stages) > 1 else stages[0], micro_batches, loss_fn=nn.CrossEntropyLoss()
    )
    optimizer = torch.optim.Adam([p for module in modules for p in module.parameters()], 3e-4, fused=True)
    inputs, labels = [torch.randn(batch, sizes[0])] if 0 in own else [], torch.randint(sizes[-1], (batch,))
    times = []
    for _ in range(5):
        dist.barrier()
        began = perf_counter()
        for _ in range(12):
            optimizer.zero_grad()
            schedule.step(*inputs, target=labels if count - 1 in own else None, return_outputs=False)
            optimizer.step()
        dist.barrier()
        times.append((perf_counter() - began) / 12)
    return min(times)


def main(sizes: list[int], batch: int) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    trials = [("GPipe", 1), *((name, count) for name in SCHEDULES for count in (2, 4))]
    times = {f"{name}, {count} micro-batches": step_seconds(sizes, batch, name, count) for name, count in trials}
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
