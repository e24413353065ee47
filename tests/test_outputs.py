"""Output activations with losses, many outputs, overfitting, and runs that learn nothing."""

import warnings

import numpy as np
import onnxruntime
import pytest
import reference
from helpers import assert_close, assert_identical, succeed, summary, tensors, train_here
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import dfa
from dfa import extend
from dfa.errors import DfaError

RANDOM = np.random.default_rng(0)
LOSSES = "cross-entropy", "squared-error", "binary-cross-entropy", "hinge"


@extend.activation
def dipping(a):
    """It falls before it rises, so the largest sum need not give the largest output."""
    return a * (0.5 + 0.5 * extend.tanh(a))


ACTIVATIONS = "identity", "relu", "tanh", "sigmoid", "dipping"


def blobs_of(seed, classes=4, rows=600):
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    return (2 * np.eye(classes, 8)[labels] + 0.5 * random.normal(size=(rows, 8))).astype(np.float32), labels


def exported(model, inputs):
    model.save("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    return session.run(None, {"input": inputs})


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_training_predict_and_onnx_agree_on_classes(loss, activation, seed):
    (x, y), (test_x, test_y) = blobs_of(seed), blobs_of(seed + 1)
    flags = {"loss": loss, "output_activation": activation, "layers": [32], "epochs": 15, "device": "numpy"}
    logistic = (loss, activation) == ("binary-cross-entropy", "sigmoid")
    if loss in ("hinge", "binary-cross-entropy") and activation != "identity" and not logistic:
        with pytest.raises(DfaError, match=f"--loss {loss} needs outputs far below 0"):
            dfa.fit(x, y, **flags)
        return
    model = dfa.fit(x, y, test=(test_x, test_y), seed=seed, **flags)
    probabilities, labels = exported(model, test_x)
    assert model.summary["test_accuracy"] == model.score(test_x, test_y) == np.mean(labels == test_y) > 0.9
    np.testing.assert_allclose(probabilities, model.predict_proba(test_x), atol=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@settings(max_examples=2)
@given(seed=st.integers(0, 999), shift=st.sampled_from([0, -50, 1e9]))
def test_training_predict_and_onnx_agree_on_quantities(activation, seed, shift):
    x = np.random.default_rng(seed).uniform(-1, 1, (900, 3)).astype(np.float32)
    y = x[:, :2].astype(float) * [1, 30] + shift
    flags = {"output_activation": activation, "layers": [32], "epochs": 30, "device": "numpy"}
    model = dfa.fit(x[:600], y[:600], test=(x[600:], y[600:]), **flags)
    assert model.summary["test_r2"] == pytest.approx(model.score(x[600:], y[600:]), abs=1e-5)
    assert model.summary["test_r2"] > 0.9
    np.testing.assert_allclose(exported(model, x)[0] - shift, model.predict(x) - shift, atol=1e-3)


@pytest.mark.parametrize(
    ("device", "loss", "activation"),
    [
        ({"device": "numpy"}, "binary-cross-entropy", "sigmoid"),
        ({"device": "numpy"}, "cross-entropy", "tanh"),
        ({"device": "opencl:cpu"}, "cross-entropy", "tanh"),
        ({"device": "opencl:cpu"}, "cross-entropy", "dipping"),
        ({"device": "opencl:cpu", "kernels": "gpu"}, "cross-entropy", "dipping"),
    ],
)
def test_the_error_goes_through_the_output_activation_once(device, loss, activation):
    (x, labels), start = blobs_of(0, rows=24), reference.random_model([8, 4])
    save_file(start, "init.safetensors")
    one_step = {"optimizer": "sgd", "lr": 1, "lr_schedule": "constant", "epochs": 1, "batch_size": "full"}
    flags = {"layers": "none", "init": "init.safetensors", "scale": "none", "validation": 0, **one_step, **device}
    model = dfa.fit(x, labels, loss=loss, output_activation=activation, **flags)

    z, y = reference.forward(start, [], x)[1][-1], np.eye(4)[labels]
    if activation == "sigmoid":
        outputs = 1 / (1 + np.exp(-z))
        error = outputs - y
    else:
        function = np.tanh if activation == "tanh" else lambda a: a * (0.5 + 0.5 * np.tanh(a))
        outputs = function(z)
        error = (reference.softmax(outputs) - y) * (function(z + 1e-6) - function(z - 1e-6)) / 2e-6
    assert_close(model.tensors, {"layers.0.weight": start["layers.0.weight"] - error.T @ x / 24}, 1e-5)
    assert model.metrics[0]["train_accuracy"] == pytest.approx(np.mean(outputs.argmax(axis=1) == labels))


def test_targets_that_the_outputs_cannot_reach_are_refused():
    x, labels = blobs_of(0)
    with pytest.raises(DfaError, match="only from 0 to 1"):
        dfa.fit(x, x[:, 0], output_activation="sigmoid", scale="none")
    with pytest.raises(DfaError, match="--coding equilateral needs outputs below 0"):
        dfa.fit(x, labels, output_activation="relu", coding="equilateral")


@pytest.mark.parametrize(
    ("flags", "floor"),
    [({}, 0.97), ({"layers": "100,50,30"}, 0.95), ({"layers": "100,50,30", "feedback": "independent"}, 0.85)],
)
def test_hundreds_of_outputs_are_learnt(flags, floor):
    x = RANDOM.normal(size=(4000, 10))
    assert dfa.fit(x, x @ RANDOM.normal(size=(10, 600)), epochs=8, **flags).summary["val_r2"] > floor


def test_hundreds_of_classes_an_autoencoder_and_plain_sgd():
    labels = np.arange(9000) % 300
    x = RANDOM.normal(size=(300, 30))[labels] + 0.6 * RANDOM.normal(size=(9000, 30))
    assert dfa.fit(x, labels, epochs=5).summary["val_accuracy"] > 0.95
    x = RANDOM.normal(size=(5000, 8)) @ RANDOM.normal(size=(8, 150))
    assert dfa.fit(x, x, layers=[64, 24, 64]).summary["val_r2"] > 0.9
    assert dfa.fit(x[:, :8], x, optimizer="sgd").summary["val_r2"] > 0.8


NOISY_X = RANDOM.normal(size=(2300, 10))
NOISY_Y = NOISY_X[:, :2].sum(axis=1) + 1.2 * RANDOM.normal(size=2300)  # the best possible R² is 0.58


def test_a_default_run_keeps_its_best_epoch_and_describes_it():
    np.savez("noisy.npz", x_train=NOISY_X[:300], y_train=NOISY_Y[:300], x_test=NOISY_X[300:], y_test=NOISY_Y[300:])
    best, last = train_here(data="noisy.npz"), train_here(data="noisy.npz", keep="last")
    assert summary(best)["test_r2"] > 0.45 > 0.3 > summary(last)["test_r2"]
    assert summary(best)["test_r2"] == pytest.approx(dfa.load(best).score("noisy.npz"))
    assert summary(best)["val_loss"] == summary(best)["best_val_loss"] < summary(last)["val_loss"]
    assert summary(best)["kept_epoch"] < summary(last)["kept_epoch"] == summary(last)["epochs"]
    assert_identical(tensors(train_here(data="noisy.npz", epochs=summary(last)["epochs"])), tensors(last))


def test_an_estimator_chooses_its_length_and_then_uses_every_row():
    estimator = dfa.DFARegressor().fit(NOISY_X[:300], NOISY_Y[:300])
    assert estimator.score(NOISY_X[300:], NOISY_Y[300:]) > 0.48
    assert estimator.model_.summary["steps"] == 10 * estimator.model_.summary["epochs"]


@pytest.mark.parametrize("validation", [0.2, 0])
def test_dead_units_are_named(validation):
    start = reference.random_model([8, 9, 7, 4])
    start["layers.1.bias"] -= 100
    save_file(start, "dead.safetensors")
    with pytest.warns(dfa.LearningWarning) as caught:
        dfa.fit(*blobs_of(0), layers=[9, 7], init="dead.safetensors", epochs=2, validation=validation)
    assert "no better than a constant" in str(caught[0].message)
    assert "hidden layer 2 are all dead" in str(caught[1].message)


def test_a_job_that_learns_noise_says_so():
    np.savez("noise.npz", x_train=NOISY_X, y_train=RANDOM.normal(size=2300))
    printed = succeed("dfa.train", "--data", "noise.npz", "--out", "run", ranks=3)
    assert "warning: the model is no better than a constant" in printed
    assert len(summary("run")["warnings"]) == 1


def test_telling_probabilities_of_a_rare_class_are_not_called_constant():
    x = RANDOM.normal(size=(8000, 4))
    with warnings.catch_warnings(action="error"):
        model = dfa.fit(x, x[:, 0] + 2 * RANDOM.normal(size=8000) > 4)
    assert model.summary["val_accuracy"] < 0.97
