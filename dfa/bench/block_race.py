"""Times a step of a transformer or a residual network, beside PyTorch's and JAX's, on a CPU or a GPU."""

import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from dfa.api import fit
from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.bench.contestants.block_network import Operations, PeerNetwork
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.race import OURS, SETTLE
from dfa.config.sources import resolve
from dfa.model import Model
from dfa.parallel.world import World
from dfa.training.console import Console
from dfa.training.run import Run


class Case(NamedTuple):
    layers: str
    batch: int
    activation: str
    sample: tuple[int, ...] = ()
    """Its shape, unless it is text."""
    context: int = 0
    bias: bool = True

    def __str__(self) -> str:
        size = f"context {self.context}" if self.context else "×".join(map(str, self.sample))
        return f"`{self.layers}`, {size}, batch {self.batch}"


TIMED = (
    Case("4xtransformer128h4", 12, "gelu", context=64, bias=False),
    Case("conv32x3,pool2,resconv32x3,resconv64x3s2,resconv64x3,avgpool", 64, "relu", (32, 32, 3)),
    Case("3xtransformer96h6", 20, "gelu", context=40),
    Case("2xtransformer320h5", 3, "gelu", context=300),
    Case("conv16x3,2xresconv16x3,resconv48x3s2,avgpool", 32, "relu", (28, 28, 1)),
    Case("conv64x3,pool2,resconv64x3+batchnorm,resconv128x3s2+batchnorm,avgpool", 48, "relu", (32, 32, 3)),
)
"""The first two were tuned on, and the others were not."""
RULES, PEER_RULES = ("dfa", "local", "backprop"), ("dfa", "backprop")
ROUNDS, _SYMBOLS, _CLASSES = 7, 65, 10
_steppers: dict[Entry, Callable[[], object]] = {}
"""In a contestant's process."""


def problem(case: Case, steps: int, folder: Path) -> tuple[dict[str, Any], Array, Array]:
    """Our flags, and the same kind of batches for a peer."""
    random, rows = np.random.default_rng(0), steps * case.batch
    flags = {"layers": case.layers, "batch_size": case.batch, "activation": case.activation, "bias": case.bias}
    flags |= {"validation": 0, "device": "opencl:cpu"}
    if case.context:
        tokens = np.resize(random.permutation(_SYMBOLS), (rows + 1) * case.context + 1)
        (folder / "text.txt").write_text("".join(chr(48 + token) for token in tokens), encoding="utf-8")
        x, y = (tokens[first:][: rows * case.context].reshape(rows, -1) for first in (0, 1))
        return flags | {"data": str(folder / "text.txt"), "task": "language", "context": case.context}, x, y
    samples, labels = random.standard_normal((rows, *case.sample), np.float32), np.arange(rows) % min(_CLASSES, rows)
    np.savez(folder / "samples.npz", x_train=samples, y_train=labels)
    return flags | {"data": str(folder / "samples.npz"), "scale": "none"}, samples, labels


def trained(**flags: Any) -> Model:
    with warnings.catch_warnings(action="ignore"):
        return fit(steps=1, **flags)


def peer_network(ops: Operations, model: Model) -> PeerNetwork:
    network = model.description.network
    blocks = [",".join(map(str, layer.words())) for layer in network.layers]
    return PeerNetwork(ops, blocks[:-1], str(network.layers[0].activation), network.is_language)


class BlockRace:
    """Each rule has processes of its own, so that they compile side by side."""

    def __init__(self, case: Case, steps: int, device: str, peers: Sequence[tuple[str, str, str]]) -> None:
        """`peers` are the names, libraries and variants of entries."""
        self._case, self._steps, cores = case, steps, len(machine.usable_cores())
        self._processes = {rule: Processes(gpu=device == "opencl:gpu") for rule in RULES}
        self._field = [(Entry(OURS, "dfa", device, cores), rule) for rule in RULES]
        self._field += [(Entry(*peer, cores), rule) for peer in peers for rule in PEER_RULES]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
            flags, x, y = problem(case, steps, Path(folder))
            flags["optimizer"] = "adamw"
            self.model = self._processes["dfa"].call(self._field[0][0], _first_model, flags)
            xs, ys = (values.reshape(steps, -1, *values.shape[1:]) for values in (x, y))

            def enter(entry: Entry, rule: str) -> None:
                self._processes[rule].call(entry, _enter, rule, flags, self.model, xs, ys)

            list(pool.map(enter, *zip(*self._field, strict=True)))

    def timed(self) -> dict[str, Any]:
        """Seconds a step: ours under each rule, and each peer's at its best."""
        times: dict[tuple[Entry, str], list[float]] = {key: [] for key in self._field}
        for _ in range(ROUNDS):
            for entry, rule in self._field:
                time.sleep(SETTLE)
                times[entry, rule].append(self._processes[rule].call(entry, _time) / self._steps)
        ours = {rule: median(seconds) for (entry, rule), seconds in times.items() if entry.name == OURS}
        peers: dict[str, float] = {}
        for (entry, _), seconds in times.items():
            if entry.name != OURS:
                peers[entry.name] = min(median(seconds), peers.get(entry.name, np.inf))
        return {"case": str(self._case), "ours": ours, "peers": peers}

    def close(self) -> None:
        for processes in self._processes.values():
            processes.close()


def _first_model(entry: Entry, flags: Mapping[str, Any]) -> Model:
    return trained(**{**flags, "device": "numpy", "batch_size": 2})


def _enter(entry: Entry, rule: str, flags: Mapping[str, Any], model: Model, xs: Array, ys: Array) -> None:
    if entry.library == "torch":
        from dfa.bench.contestants import blocks_in_torch as in_torch

        network = peer_network(in_torch.TorchOperations(), model)
        run = in_torch.stepper(network, model.tensors, xs, ys, rule, entry.variant)
    elif entry.library == "jax":
        from dfa.bench.contestants import blocks_in_jax as in_jax

        run = in_jax.stepper(peer_network(in_jax.JaxOperations(), model), model.tensors, xs, ys, rule, entry.variant)
    else:
        settings = resolve({**flags, "rule": rule, "device": entry.variant})
        run = partial(our_epoch, Run.build(World(), settings, Console(False)))
    _steppers[entry] = run
    run()


def our_epoch(run: Run) -> None:
    sweep, train = run.training, run.data.train
    steps = sweep.begin(train.inputs, train.targets, run.data.orders(run.settings, 1)[0])
    sweep.set_rates(0, np.full(len(steps), 0.3))
    sweep.run(steps)


def _time(entry: Entry) -> float:
    began = time.perf_counter()
    _steppers[entry]()
    return time.perf_counter() - began
