"""Each pass changes some graph of the trainer's, and can be left out without changing a result."""

import runpy

import numpy as np
import pytest
from helpers import ROOT, assert_close, tensors, train_here

from dfa import graph, passes
from dfa.engine import slice_graph
from dfa.engine.slice_graph import Situation, Target
from dfa.lowering import LOWERINGS, memory
from dfa.network.layers import build_network
from dfa.passes.options import Options
from dfa.rules import RULES

runpy.run_path(ROOT / "tests/own_blocks.py")


def steps(words, shape, **more):
    """The graph of the first block's step after each pass, as text."""
    block = build_network(shape, words, 3, ["relu"]).layers[0]
    situation = Situation(block, block.width, shape, None, (3,), slices_above=1, steps=True, **more)
    stages = passes.stages(slice_graph.derived(situation).outputs, situation.options)
    return {name: graph.as_text(nodes) for name, nodes in stages}


def test_each_pass_changes_some_graph():
    halves = Target(range(6), False), Target(range(6, 12), False)
    changed = set()
    for texts in [
        steps([9], (12,), rule=RULES["dfa"], options=Options(keeps_zeros=True), dropout=graph.Dropping(0.1)),
        steps(["residual5"], (12,), rule=RULES["fa"], options=Options(rounds=True), targets=halves),
        steps([9], (12,), rule=RULES["backprop"], targets=halves),
        steps(["conv4x3", "pool2"], (4, 4, 12), rule=RULES["backprop"], targets=halves),
    ]:
        changed |= {
            name for name, before in zip(list(texts)[1:], texts.values(), strict=False) if texts[name] != before
        }
    assert changed == {each.__name__ for each in passes.PASSES}


@pytest.mark.parametrize("word", [9, "plain9", "torchlike9"])
def test_a_dense_step_is_four_matmuls_whoever_writes_it(word):
    lines = steps([word], (12,), rule=RULES["dfa"])["fuse_multiply_add"].splitlines()[:-1]
    stored = [name for line in lines if (name := line.split(" = ")[1].split()[0]) in LOWERINGS]
    fused = ["activated", "scaled_product", "fused_step", "fused_step"]
    assert sorted(stored) == sorted([*fused, "contract", "contract", "sum_rows", "sum_products"])


@pytest.fixture
def afresh():
    slice_graph.optimised.cache_clear()
    yield slice_graph.optimised.cache_clear
    slice_graph.optimised.cache_clear()


EVERY_PASS = [*passes.BEFORE_AUTODIFF, *passes.PASSES]


@pytest.mark.parametrize("left_out", [*EVERY_PASS, "reuse", "all"], ids=lambda each: getattr(each, "__name__", each))
@pytest.mark.slow
def test_each_pass_can_be_left_out(monkeypatch, afresh, left_out):
    x = np.random.default_rng(0).integers(0, 256, (40, 6, 6, 4), np.uint8)
    np.savez("data.npz", x_train=x * (x > 200), y_train=np.arange(40) % 3)
    flags = {"data": "data.npz", "validation": 0, "epochs": 1, "batch_size": 32, "optimizer": "sgd"}
    runs = [
        flags | {"layers": "40,torchlike9,residual5", "dropout": 0.2, "micro_batches": 2},
        flags | {"layers": "conv13x3,pool2,conv3x3,conv3x2s2p1,9,5", "rule": "backprop"},
    ]
    runs = [run | {"precision": "float64"} for run in runs]
    expected = [tensors(train_here(**run)) for run in runs]
    for name in "BEFORE_AUTODIFF", "PASSES":
        kept = [each for each in getattr(passes, name) if left_out not in (each, "all")]
        monkeypatch.setattr(passes, name, kept)
    monkeypatch.setattr(memory, "REUSES", left_out not in ("reuse", "all"))
    afresh()
    for run, wanted in zip(runs, expected, strict=True):
        assert_close(tensors(train_here(**run)), wanted, 1e-10)
