"""Transformers and residual networks: their gradients beside PyTorch's, and their steps beside PyTorch's and JAX's."""

import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from dfa.api import fit
from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.bench import jobs
from dfa.bench.contestants.block_network import Operations, PeerNetwork
from dfa.bench.contestants.process import Entry, Processes
from dfa.bench.markdown import table
from dfa.bench.race import OURS, SETTLE
from dfa.config.sources import resolve
from dfa.devices.opencl.limits import CoreLimits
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


CHECKED = (
    Case("2xtransformer24h3", 3, "gelu", context=37),
    Case("embed20,res20+norm,transformer20h1", 3, "silu", context=5, bias=False),
    Case("conv6x3s2,2xtransformer12h2,avgpool", 4, "leaky-relu", (7, 9, 3)),
    Case("res19,res19+batchnorm,norm,11+norm,batchnorm,9+batchnorm", 6, "gelu", (13,)),
    Case("conv5x3+batchnorm,pool2,resconv5x3,resconv18x3s2+norm,avgpool2", 4, "silu", (16, 16, 2)),
    Case("resconv7x3+batchnorm,batchnorm,conv4x1+norm,avgpool", 5, "relu", (6, 5, 3), bias=False),
)
TIMED = (
    Case("4xtransformer128h4", 12, "gelu", context=64, bias=False),
    Case("conv32x3,pool2,resconv32x3,resconv64x3s2,resconv64x3,avgpool", 64, "relu", (32, 32, 3)),
    Case("3xtransformer96h6", 20, "gelu", context=40),
    Case("2xtransformer320h5", 3, "gelu", context=300),
    Case("conv16x3,2xresconv16x3,resconv48x3s2,avgpool", 32, "relu", (28, 28, 1)),
    Case("conv64x3,pool2,resconv64x3+batchnorm,resconv128x3s2+batchnorm,avgpool", 48, "relu", (32, 32, 3)),
)
"""The first two were tuned on, and the others were not."""
_RULES, _PEER_RULES = ("dfa", "local", "backprop"), ("dfa", "backprop")
_ROUNDS, _STEPS, _SYMBOLS, _CLASSES = 7, 6, 65, 10
_steppers: dict[tuple[Entry, str], Callable[[], object]] = {}
"""In a contestant's process."""


def _problem(case: Case, steps: int, folder: Path) -> tuple[dict[str, Any], Array, Array]:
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


def _trained(**flags: Any) -> Model:
    with warnings.catch_warnings(action="ignore"):
        return fit(steps=1, **flags)


def _peer(ops: Operations, model: Model) -> PeerNetwork:
    network = model.description.network
    blocks = [",".join(map(str, layer.words())) for layer in network.layers]
    return PeerNetwork(ops, blocks[:-1], str(network.layers[0].activation), network.is_language)


def gradient_error(case: Case, rule: str, folder: Path) -> float:
    """From random weights in float64, a step of SGD at rate 1 is the gradient. Relative to its largest entry."""
    from dfa.bench.contestants.blocks_in_torch import TorchOperations, gradients

    flags, _, _ = _problem(case, 1, folder)
    flags |= {"rule": rule, "precision": "float64", "optimizer": "sgd", "lr": 1, "lr_schedule": "constant"}
    first, random = _trained(**flags), np.random.default_rng(1)
    weights = {name: values for name, values in first.tensors.items() if not name.endswith("feedback")}
    start = {
        name: random.uniform(0.5, 1, values.shape) * random.choice([-1, 1], values.shape)
        for name, values in weights.items()
    }
    save_file({name: values / values[0].size ** 0.5 for name, values in start.items()}, folder / "start.safetensors")
    flags["init"] = str(folder / "start.safetensors")
    before, after = _trained(**flags | {"lr": 0}), _trained(**flags)
    run = Run.build(World(), resolve(flags), Console(False))
    _, x, y = run.data.training_arrays(run.settings.seed, 1)
    assert x is not None and y is not None
    x = x.astype(int) if case.context else x.reshape(-1, *case.sample)
    wanted = gradients(_peer(TorchOperations(), first), before.tensors, x, y.astype(int), rule)
    errors = [np.abs(before.tensors[name] - after.tensors[name] - wanted[name]).max() for name in wanted]
    return float(max(errors) / max(np.abs(values).max() for values in wanted.values()))


def _enter(entry: Entry, rule: str, flags: Mapping[str, Any], model: Model, x: Array, y: Array) -> None:
    xs, ys = (values.reshape(_STEPS, -1, *values.shape[1:]) for values in (x, y))
    if entry.library == "torch":
        from dfa.bench.contestants import blocks_in_torch as in_torch

        run = in_torch.stepper(_peer(in_torch.TorchOperations(), model), model.tensors, xs, ys, rule, entry.variant)
    elif entry.library == "jax":
        from dfa.bench.contestants import blocks_in_jax as in_jax

        run = in_jax.stepper(_peer(in_jax.JaxOperations(), model), model.tensors, xs, ys, rule, entry.variant)
    else:
        run = partial(_our_epoch, Run.build(World(), resolve({**flags, "rule": rule}), Console(False)))
    _steppers[entry, rule] = run
    run()


def _our_epoch(run: Run) -> None:
    sweep, train = run.training, run.data.train
    steps = sweep.begin(train.inputs, train.targets, run.data.orders(run.settings, 1)[0])
    sweep.set_rates(0, np.full(len(steps), 0.3))
    sweep.run(steps)


def _time(entry: Entry, rule: str) -> float:
    began = time.perf_counter()
    _steppers[entry, rule]()
    return (time.perf_counter() - began) / _STEPS


def _race(case: Case, folder: Path) -> dict[str, Any]:
    flags, x, y = _problem(case, _STEPS, folder)
    flags["optimizer"] = "adamw"
    model, cores, processes, limits = _trained(**flags), len(machine.usable_cores()), Processes(), CoreLimits()
    peers = [Entry(f"PyTorch {mode}", "torch", mode, cores) for mode in ("eager", "compile")]
    field = [(Entry(OURS, "dfa", "", cores), rule) for rule in _RULES]
    field += [(peer, rule) for peer in (*peers, Entry("JAX", "jax", "", cores)) for rule in _PEER_RULES]
    for entry, rule in field:
        processes.call(entry, _enter, rule, flags, model, x, y)
    times: dict[tuple[Entry, str], list[float]] = {key: [] for key in field}
    for _ in range(_ROUNDS):
        for entry, rule in field:
            time.sleep(SETTLE)
            times[entry, rule].append(processes.call(entry, _time, rule))
    processes.close()
    ours = {rule: median(seconds) for (entry, rule), seconds in times.items() if entry.name == OURS}
    theirs = {entry.name: min(median(times[entry, rule]) for rule in _PEER_RULES) for entry, _ in field[len(_RULES) :]}
    at_the_limit = 6 * model.description.network.sample_work * case.batch / (limits.flop_a_second() * cores)
    return {"case": str(case), "ours": ours, "peers": theirs, "at_the_limit": at_the_limit}


def measure() -> dict[str, Any]:
    result: dict[str, Any] = {"versions": jobs.peer_versions("jax", "torch"), "errors": {}, "steps": []}
    with tempfile.TemporaryDirectory() as folder:
        for case in CHECKED:
            result["errors"][str(case)] = {rule: gradient_error(case, rule, Path(folder)) for rule in _PEER_RULES}
        for case in TIMED:
            result["steps"].append(_race(case, Path(folder)))
            print(result["steps"][-1], flush=True)
    return result | {"hardware": jobs.hardware()}


def as_table(result: Mapping[str, Any]) -> str:
    steps = []
    for row in result["steps"]:
        times = [f"{seconds * 1e3:.1f}" for seconds in (*row["ours"].values(), *row["peers"].values())]
        leads = [f"**{min(row['peers'].values()) / row['ours'][rule]:.2f}x**" for rule in _PEER_RULES]
        steps.append([row["case"], *times, *leads, f"{row['at_the_limit'] / row['ours']['backprop']:.0%}"])
    names = ["Network", "DFA", "Local", "Backprop", *result["steps"][0]["peers"], "DFA's lead", "Backprop's lead"]
    errors = [[case, *(f"{error:.0e}" for error in row.values())] for case, row in result["errors"].items()]
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    return "\n\n".join(
        [
            "# Transformers and residual networks",
            f"{result['hardware']}. {versions}. Written by `python -m dfa.bench blocks`.",
            "## Milliseconds a step",
            f"AdamW in float32, as the median of {_ROUNDS} interleaved rounds. "
            "Each peer runs backprop and DFA, and its faster counts. The first two networks were tuned on. "
            "The FMA limit counts three products for each forward one.",
            table([*names, "Backprop, of FMA limit"], steps),
            "## Gradients against PyTorch's",
            "The largest difference, as a part of the largest entry, from random weights in float64.",
            table(["Network", "DFA", "Backprop"], errors),
        ]
    )
