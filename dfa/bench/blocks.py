"""Transformers and residual networks: their gradients beside PyTorch's, and their steps beside PyTorch's and JAX's."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from dfa.basics import machine
from dfa.bench import jobs
from dfa.bench.block_race import PEER_RULES, ROUNDS, TIMED, BlockRace, Case, peer_network, problem, trained
from dfa.bench.markdown import table
from dfa.config.sources import resolve
from dfa.devices.opencl.limits import CoreLimits
from dfa.parallel.world import World
from dfa.training.console import Console
from dfa.training.run import Run

CHECKED = (
    Case("2xtransformer24h3", 3, "gelu", context=37),
    Case("embed20,res20+norm,transformer20h1", 3, "silu", context=5, bias=False),
    Case("conv6x3s2,2xtransformer12h2,avgpool", 4, "leaky-relu", (7, 9, 3)),
    Case("res19,res19+batchnorm,norm,11+norm,batchnorm,9+batchnorm", 6, "gelu", (13,)),
    Case("conv5x3+batchnorm,pool2,resconv5x3,resconv18x3s2+norm,avgpool2", 4, "silu", (16, 16, 2)),
    Case("resconv7x3+batchnorm,batchnorm,conv4x1+norm,avgpool", 5, "relu", (6, 5, 3), bias=False),
)
_STEPS = 6
_PEERS = ("PyTorch eager", "torch", "eager"), ("PyTorch compile", "torch", "compile"), ("JAX", "jax", "")


def gradient_error(case: Case, rule: str, folder: Path) -> float:
    """From random weights in float64, a step of SGD at rate 1 is the gradient. Relative to its largest entry."""
    from dfa.bench.contestants.blocks_in_torch import TorchOperations, gradients

    flags, _, _ = problem(case, 1, folder)
    flags |= {"rule": rule, "precision": "float64", "optimizer": "sgd", "lr": 1, "lr_schedule": "constant"}
    first, random = trained(**flags), np.random.default_rng(1)
    weights = {name: values for name, values in first.tensors.items() if not name.endswith("feedback")}
    start = {
        name: random.uniform(0.5, 1, values.shape) * random.choice([-1, 1], values.shape)
        for name, values in weights.items()
    }
    save_file({name: values / values[0].size ** 0.5 for name, values in start.items()}, folder / "start.safetensors")
    flags["init"] = str(folder / "start.safetensors")
    before, after = trained(**flags | {"lr": 0}), trained(**flags)
    run = Run.build(World(), resolve(flags), Console(False))
    _, x, y = run.data.training_arrays(run.settings.seed, 1)
    assert x is not None and y is not None
    x = x.astype(int) if case.context else x.reshape(-1, *case.sample)
    wanted = gradients(peer_network(TorchOperations(), first), before.tensors, x, y.astype(int), rule)
    errors = [np.abs(before.tensors[name] - after.tensors[name] - wanted[name]).max() for name in wanted]
    return float(max(errors) / max(np.abs(values).max() for values in wanted.values()))


def _race(case: Case) -> dict[str, Any]:
    race = BlockRace(case, _STEPS, "opencl:cpu", _PEERS)
    row = race.timed()
    race.close()
    flop_limit = CoreLimits(len(machine.usable_cores())).flop_a_second()
    return row | {"at_the_limit": 6 * race.model.description.network.sample_work * case.batch / flop_limit}


def measure() -> dict[str, Any]:
    result: dict[str, Any] = {"versions": jobs.peer_versions("jax", "torch"), "errors": {}, "steps": []}
    with tempfile.TemporaryDirectory() as folder:
        for case in CHECKED:
            result["errors"][str(case)] = {rule: gradient_error(case, rule, Path(folder)) for rule in PEER_RULES}
        for case in TIMED:
            result["steps"].append(_race(case))
            print(result["steps"][-1], flush=True)
    return result | {"hardware": jobs.hardware()}


def as_table(result: Mapping[str, Any]) -> str:
    steps = []
    for row in result["steps"]:
        times = [f"{seconds * 1e3:.1f}" for seconds in (*row["ours"].values(), *row["peers"].values())]
        leads = [f"**{min(row['peers'].values()) / row['ours'][rule]:.2f}x**" for rule in PEER_RULES]
        steps.append([row["case"], *times, *leads, f"{row['at_the_limit'] / row['ours']['backprop']:.0%}"])
    names = ["Network", "DFA", "Local", "Backprop", *result["steps"][0]["peers"], "DFA's lead", "Backprop's lead"]
    errors = [[case, *(f"{error:.0e}" for error in row.values())] for case, row in result["errors"].items()]
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    return "\n\n".join(
        [
            "# Transformers and residual networks",
            f"{result['hardware']}. {versions}. Written by `python -m dfa.bench blocks`.",
            "## Milliseconds a step",
            f"AdamW in float32, as the median of {ROUNDS} interleaved rounds. "
            "Each peer runs backprop and DFA, and its faster counts. The first two networks were tuned on. "
            "The FMA limit counts three products for each forward one.",
            table([*names, "Backprop, of FMA limit"], steps),
            "## Gradients against PyTorch's",
            "The largest difference, as a part of the largest entry, from random weights in float64.",
            table(["Network", "DFA", "Backprop"], errors),
        ]
    )
