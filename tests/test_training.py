"""Settings, first weights, run folders, plots and benchmarks, in one process."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_identical, succeed, summary, tensors, train_here
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from dfa.config.sources import resolve
from dfa.data.preparation import stratified
from dfa.devices.opencl.cpu_team import Team
from dfa.formulas.rates import SCHEDULES
from dfa.network import Network, Slice
from dfa.network.initial import Draws
from dfa.plot import plot
from dfa.runs.folder import RunFolder
from dfa.training.aligned import aligned_feedback


def test_flags_override_a_config_and_a_preset():
    Path("mine.toml").write_text("\ufeffepochs = 3\r\nbatch-size = 4\r\nlayers = [9, 8]\r\n", encoding="utf-8")
    settings = resolve({"preset": "paper", "config": "mine.toml", "epochs": "7"})
    assert (settings.epochs, settings.batch_size, settings.layers, settings.optimizer) == (7, 4, (9, 8), "sgd")


def test_a_runs_config_repeats_it(blobs):
    first = train_here(
        data=blobs, layers="2x11", epochs=3, seed=5, feedback="independent", feedback_seed=9, lr="0.01,0,0.02"
    )
    assert_identical(tensors(train_here(config=first / "config.toml")), tensors(first))
    frozen = Draws(Network.dense(19, [11, 11], 5, ["relu"]), 5, resolve({}).weight_scale, 9, 1)
    np.testing.assert_array_equal(tensors(first)["layers.1.weight"], frozen("weight", Slice(1, 0, 11)))


def test_the_best_model_is_that_of_the_best_epoch(blobs):
    flags = {"data": blobs, "lr_schedule": "constant", "lr": 0.02}
    folder = train_here(**flags, epochs=12)
    best = summary(folder)["best_epoch"]
    assert summary(folder)["best_val_accuracy"] == max(row["val_accuracy"] for row in RunFolder(folder).metrics())
    assert_identical(load_file(folder / "best.safetensors"), tensors(train_here(**flags, epochs=best)))


def test_the_papers_recipe():
    assert summary(train_here(preset="paper"))["best_val_accuracy"] > 0.89


@given(st.integers(0, 60), st.integers(1, 40))
def test_a_slice_is_drawn_as_in_the_whole_layer(start, width):
    draws = Draws(Network.dense(7, [100], 3, ["relu"]), 1, 1, 2, 1)
    for name in "weight", "feedback":
        whole = draws(name, Slice(0, 0, 100))
        np.testing.assert_array_equal(draws(name, Slice(0, start, start + width)), whole[start : start + width])


def test_aligned_feedback_is_the_orthonormal_product_of_the_weights_above():
    network = Network.dense(9, [30, 4, 20], 6, ["relu"])
    draws = Draws(network, 0, 1, 0, 1)
    product = np.eye(6)
    for layer, matrix, rank in zip([3, 2, 1], aligned_feedback(network, draws, 1), [6, 4, 4], strict=True):
        u, _, vt = np.linalg.svd(
            product @ draws("weight", Slice(layer, 0, network.layers[layer].width)), full_matrices=False
        )
        product = u[:, :rank] @ vt[:rank]
        np.testing.assert_allclose(matrix.T, product, atol=1e-7)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.floats(0, 0.95), st.integers(0, 9))
def test_the_split_is_stratified_and_leaves_every_class_in_training(labels, fraction, seed):
    classes = np.unique(sorted(labels), return_inverse=True)[1]
    held_out = np.bincount(classes, stratified(classes, fraction, seed))
    assert (np.abs(held_out - fraction * np.bincount(classes)) <= 1).all()
    assert (held_out < np.bincount(classes)).all()


def test_the_default_schedule_warms_up_then_decays():
    np.testing.assert_allclose(SCHEDULES["linear"](np.array([0, 4, 5, 99]), 100), [0.2, 1, 1, 1 / 95])


def test_a_team_shrinks_when_it_loses_a_core_and_grows_again():
    team = Team(4)
    for cores in 3.9, 2.0, 3.9, 3.2:  # never two stalls in a row
        team.adapt(cores, 0.05, 0.5)
        assert team.size == 4
    team.adapt(3.2, 0.05, 0.5)
    assert team.size == 3
    for windows in 4, 16, 16:
        for _ in range(windows):
            assert team.size == 3
            team.adapt(3.0, 0.0625, 0)
        assert team.size == 4
        team.adapt(3.2, 0.05, 0.5)


def test_plots_of_runs(blobs):
    for name, flags in {"a": {"trace": 2}, "b": {"seed": 1}, "$c_$": {"rule": "backprop"}}.items():
        train_here(data=blobs, epochs=2, out=f"runs/{name}", **flags)
    made = plot([Path("runs")], Path("plots"))
    assert {"learning.png", "ranks-a.png", "timeline-a.png"} <= {path.name for path in made}
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in made)


def test_the_plan_is_printed_without_training():
    assert succeed("dfa", "train", "--plan", 40).splitlines()[40].endswith("helper")
    assert not Path("runs").exists()


def test_the_benchmark_measures_and_simulates(blobs):
    succeed("dfa.bench", "--data", blobs, "--ranks", 2, "--rule", "dfa", "--repeats", 1, "--out", "out")
    one, _, two = json.loads(Path("out/speedup.json").read_text())["rows"]
    assert two["speedup"] == pytest.approx(one["step"] / two["step"], rel=1e-3)
    printed = succeed(
        "dfa.bench", "simulate", "--data", blobs, "--ranks", "1,4", "--machine", "ethernet", "--out", "out"
    )
    assert "simulated)" in printed
    assert {path.name for path in plot([Path("out")], Path("plots"))} == {"speedup.png", "simulate.png"}
