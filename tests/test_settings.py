"""A flag takes effect or is refused, and a run's record is true."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_identical, refuse, succeed, summary, tensors, train_here

import dfa
from dfa.errors import DfaError

QUICK = {"layers": [8], "epochs": 1, "device": "numpy"}


def config(folder):
    return tomllib.loads((Path(folder) / "config.toml").read_text())


@pytest.mark.parametrize(
    "change", [{}, {"optimizer": "rprop"}, {"layers": "5x300"}, {"lr_factor": 3}, {"rule": "fa"}, {"delay": 2}], ids=str
)
def test_a_saved_config_gives_what_the_flags_would(blobs, change):
    first = train_here(data=blobs, epochs=2, device="numpy")
    again = train_here(config=first / "config.toml", device="numpy", **change)
    afresh = train_here(data=blobs, epochs=2, device="numpy", **change)
    assert config(again) == config(afresh)
    assert_identical(tensors(again), tensors(afresh))


def test_a_saved_config_follows_new_data_and_keeps_what_was_typed(blobs):
    path = train_here(data=blobs, batch_size=50, layers=[8]) / "config.toml"
    x = np.random.default_rng(0).normal(size=(8000, 2))
    np.savez("other.npz", x_train=x, y_train=x[:, 0])
    other = config(train_here(config=path, data="other.npz", device="numpy"))
    assert (other["task"], other["loss"], other["epochs"], other["batch_size"]) == ("regress", "squared-error", 10, 50)
    path.write_text(path.read_text().replace('lr_schedule = "linear"', 'lr_schedule = "cosine"', 1))
    assert config(train_here(config=path, epochs=1))["lr_schedule"] == "cosine"
    assert dfa.fit(**config(path.parent) | {"epochs": 1}).summary["steps"] == 4


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ({"rule": "backprop", "feedback": "independent"}, "--feedback"),
        ({"rule": "frozen", "feedback_scale": 2}, "--feedback-scale"),
        ({"optimizer": "rprop", "lr_schedule": "cosine"}, "--lr-schedule"),
        ({"feedback_rate": 1}, "--feedback-rate"),
        ({"lr": 0.1, "lr_factor": 2}, "--lr-factor"),
        ({"preset": "paper", "lr_factor": 2}, "--lr-factor"),
        ({"layers": "none", "dropout": 0.5}, "--dropout"),
        ({"image_size": 8}, "--image-size"),
        ({"header": True}, "--header"),
        ({"na_label": True}, "--na-label"),
        ({"stroke_points": 5}, "--stroke-points"),
        ({"stroke_grid": 5}, "--stroke-grid"),
        ({"task": "regress", "coding": "equilateral"}, "--coding"),
        ({"kernels": "gpu"}, "--kernels"),
        ({"init": "first", "scale": "range"}, "--scale"),
        ({"init": "first", "initialiser": "he"}, "--initialiser"),
        ({"init": "first", "weight_scale": 2}, "--weight-scale"),
        ({"init": "first", "feedback": "aligned"}, "--feedback"),
        ({"init": "first", "target": "a"}, "--target"),
        ({"trace": 3}, "trace="),
        ({"diagnostics": True}, "diagnostics="),
    ],
)
def test_a_flag_with_no_effect_is_refused(blobs, flags, idle):
    dfa.fit(blobs, out="first", **QUICK)
    with pytest.raises(DfaError, match=f"^{idle} would have no effect"):
        dfa.fit(blobs, **QUICK | flags)


def test_a_presets_idle_settings_are_let_be(blobs):
    assert dfa.fit(blobs, preset="paper", rule="backprop", **QUICK).summary["feedback"] is None


def test_feedback_alignment_takes_either_kind_of_matrix(blobs):
    aligned, drawn = (dfa.fit(blobs, rule="fa", lr=0, feedback=kind, **QUICK) for kind in (None, "independent"))
    assert (aligned.summary["feedback"], drawn.summary["feedback"]) == ("aligned", "independent")
    assert dfa.fit(blobs, rule="fa", feedback_seed=1, **QUICK).summary["feedback"] == "independent"
    np.testing.assert_array_equal(aligned.tensors["layers.1.backward"], aligned.tensors["layers.1.weight"])
    assert not np.allclose(drawn.tensors["layers.1.backward"], drawn.tensors["layers.1.weight"])


def test_the_record_says_where_b_came_from(blobs):
    train_here(data=blobs, rule="backprop", out="without", **QUICK)
    train_here(data=blobs, feedback="independent", out="with", **QUICK)
    for start, kind in ("with", "supplied"), ("without", "aligned"):
        folder = train_here(data=blobs, init=start, **QUICK)
        assert summary(folder)["feedback"] == config(folder)["feedback"] == kind
        assert dfa.fit(resume=folder, epochs=2).summary["feedback"] == kind


def test_a_model_is_saved_as_its_name_says(blobs):
    model = dfa.fit(blobs, **QUICK)
    model.save("model.onnx")
    onnx.checker.check_model("model.onnx")
    with pytest.raises(DfaError, match="cannot be saved as .pt"):
        model.save("model.pt")


def test_threads_are_given_or_refused(blobs):
    succeed("dfa.train", "--data", blobs, "--epochs", 1, "--threads", 7, "--out", "run")
    assert summary("run")["threads"] == 7
    assert_identical(tensors("run"), tensors(train_here(data=blobs, epochs=1)))
    with pytest.raises(DfaError, match="--threads 1000 is more than"):
        dfa.fit(blobs, threads=1000)
    assert "--probabilities" in refuse("dfa.predict", "run", "--data", blobs, "--probabilities")
