"""PyTorch's operations for `block_network.py`, and its steps."""

from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

from dfa.basics.arrays import Array
from dfa.bench.contestants.block_network import Operations, PeerNetwork, Values

_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "relu": functional.relu,
    "leaky-relu": lambda x: functional.leaky_relu(x, 0.1),
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


class TorchOperations(Operations):
    def linear(self, x: Values, weight: Values, bias: Values | None) -> Values:
        return functional.linear(x, weight, bias)

    def convolve(self, x: Values, weight: Values, bias: Values | None, stride: int) -> Values:
        return functional.conv2d(x.movedim(-1, 1), weight, bias, stride, weight.shape[-1] // 2).movedim(1, -1)

    def normalise(self, kind: str, x: Values, gain: Values | None, bias: Values | None) -> Values:
        if kind == "norm":
            return functional.layer_norm(x, x.shape[-1:], gain, bias)
        return functional.batch_norm(x.movedim(-1, 1), None, None, gain, bias, training=True).movedim(1, -1)

    def attend(self, packed: Values, heads: int, causal: bool) -> Values:
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in packed.chunk(3, -1))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)

    def activate(self, name: str, x: Values) -> Values:
        return _ACTIVATIONS[name](x)

    def pool(self, kind: str, x: Values, size: int) -> Values:
        pool = functional.avg_pool2d if kind == "avgpool" else functional.max_pool2d
        return pool(x.movedim(-1, 1), size).movedim(1, -1)

    def held(self, x: Values) -> Values:
        return x.detach()

    def cross_entropy(self, sums: Values, labels: Values) -> Values:
        return functional.cross_entropy(sums.flatten(0, -2), labels.flatten())


def _leaves(tensors: Mapping[str, Array], device: str = "cpu") -> dict[str, Values]:
    leaves = {name: torch.tensor(values, device=device) for name, values in tensors.items()}
    for name, values in leaves.items():
        if values.ndim == 4 and name.endswith("weight"):
            leaves[name] = values.contiguous(memory_format=torch.channels_last)
    return {name: values.requires_grad_() for name, values in leaves.items()}


def gradients(network: PeerNetwork, tensors: Mapping[str, Array], x: Array, y: Array, rule: str) -> dict[str, Array]:
    leaves = _leaves(tensors)
    network.loss(leaves, torch.tensor(x), torch.tensor(y), rule).backward()
    return {name: leaf.grad.numpy() for name, leaf in leaves.items() if leaf.grad is not None}


def stepper(
    network: PeerNetwork, tensors: Mapping[str, Array], xs: Array, ys: Array, rule: str, variant: str
) -> Callable[[], object]:
    """It takes a step of fused AdamW on each batch. Variants are eager and compile.

    With `cuda` as well, all the steps are replayed as one graph, in strict float32.
    """
    on_gpu = "cuda" in variant
    device = "cuda" if on_gpu else "cpu"
    leaves = _leaves(tensors, device)
    batches = list(zip(torch.tensor(xs, device=device), torch.tensor(ys, device=device), strict=True))
    optimizer = torch.optim.AdamW(list(leaves.values()), 1e-3, fused=True, capturable=on_gpu)
    loss = torch.compile(network.loss, dynamic=False) if "compile" in variant else network.loss
    torch.set_flush_denormal(True)

    def run(count: int | None = None) -> None:
        for x, y in batches[:count]:
            optimizer.zero_grad()
            loss(leaves, x, y, rule).backward()
            optimizer.step()

    return _captured(run) if on_gpu else run


def _captured(run: Callable[[int | None], None]) -> Callable[[], None]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(3)  # to compile, and to make the optimizer's state
    with torch.cuda.graph(graph, stream=stream):
        run(None)

    def replay(kept: object = run) -> None:  # the graph uses the tensors that `run` holds
        graph.replay()
        torch.cuda.synchronize()

    return replay
