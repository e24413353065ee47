"""What each format version stored still opens, predicts and resumes as it did."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_close, succeed

import dfa


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(ROOT / "tests/formats/1", ".", dirs_exist_ok=True)


def test_a_stopped_run_opens():
    """It is a table's, stopped within its third epoch on two ranks."""
    np.testing.assert_allclose(dfa.load("run").predict_proba("table.csv"), np.loadtxt("probabilities.txt"), atol=1e-6)
    succeed("dfa.plot", "run")
    assert len(dfa.fit(resume="run").metrics) == 4


def test_a_killed_run_with_no_model_resumes_with_the_scaling_that_it_had():
    dfa.fit(resume="killed", callback=lambda epoch: True)
    Path("killed/model.safetensors").unlink()
    model = dfa.fit(resume="killed")
    assert_close(model.tensors, dfa.load("unbroken.safetensors").tensors, 1e-5)
    assert model.summary["feedback"] == "independent"


def test_a_model_of_16_bit_images_predicts_as_it_did():
    np.testing.assert_allclose(dfa.load("deep.safetensors").outputs("deep"), np.loadtxt("deep.txt"), atol=1e-6)


def test_its_config_does_not_freeze_the_rates():
    dfa.fit(config="run/config.toml", optimizer="sgd", out="again")
    assert "lr = [\n    0.05,\n]" in Path("again/config.toml").read_text()


def test_a_run_with_users_blocks_opens_and_resumes(monkeypatch):
    shutil.copytree(ROOT / "tests/formats/2", "2")
    monkeypatch.chdir("2")
    outputs = dfa.load("run", "numpy").outputs(np.load("pixels.npz")["x_train"][:6])
    np.testing.assert_allclose(outputs, np.loadtxt("outputs.txt"), atol=1e-5)
    runpy.run_path(ROOT / "tests/own_blocks.py")
    assert_close(dfa.fit(resume="run").tensors, dfa.load("unbroken.safetensors").tensors, 1e-4)


def test_a_language_model_opens_and_resumes(monkeypatch):
    shutil.copytree(ROOT / "tests/formats/2/language", "language")
    monkeypatch.chdir("language")
    np.testing.assert_allclose(dfa.load("run").outputs("text.txt")[0], np.loadtxt("outputs.txt"), atol=1e-5)
    assert_close(dfa.fit(resume="run").tensors, dfa.load("unbroken.safetensors").tensors, 1e-3)


def test_a_model_with_batch_normalisation_opens():
    outputs = dfa.load(ROOT / "tests/formats/2/normalised.safetensors").outputs(np.arange(64.0).reshape(1, 8, 8))
    np.testing.assert_allclose(outputs[0], np.loadtxt(ROOT / "tests/formats/2/normalised.txt"), atol=1e-4)
