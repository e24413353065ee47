"""The Python API, the estimators and ONNX."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import reference
from helpers import ROOT, assert_identical, python
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dfa
from dfa.export import export

X, Y = load_digits(return_X_y=True)
runpy.run_path(ROOT / "examples/own_formulas.py")


def test_fit_predict_save_and_load():
    names = np.array(list("abcdefghij"))[Y]
    model = dfa.fit(X[:1500], names[:1500], test=(X[1500:], names[1500:]), epochs=8)
    assert model.score(X[1500:], names[1500:]) == model.summary["test_accuracy"] > 0.88
    assert not list(Path().iterdir())
    model.save("model.safetensors")
    for copy in dfa.load("model.safetensors"), pickle.loads(pickle.dumps(model)):
        for rows in 1, 5, 30, 700, 1:
            np.testing.assert_array_equal(copy.outputs(X[rows : 2 * rows]), model.outputs(X)[rows : 2 * rows])


@pytest.mark.slow
def test_an_array_changed_in_place_is_read_again():
    model, inputs = dfa.fit(X, Y, epochs=1, kernels="gpu"), X[:9].astype(np.float32)
    model.predict(inputs)
    inputs[:] = X[9:18]
    np.testing.assert_array_equal(model.predict(inputs), model.predict(X[9:18]))


def test_a_callback_sees_each_epoch_and_can_stop():
    seen = []
    model = dfa.fit(X, Y, layers=[7], callback=lambda epoch: seen.append(epoch) or len(seen) == 2)
    assert [epoch.metrics["epoch"] for epoch in seen] == [1, 2]
    assert [array.shape for array in (*seen[1].weights, *seen[1].feedback, *seen[1].deltas)] == [
        (7, 64),
        (10, 7),
        (7, 10),
        (30, 7),
        (30, 10),
    ]
    np.testing.assert_array_equal(seen[1].weights[0], model.tensors["layers.0.weight"])


def test_the_api_under_mpiexec():
    script = (
        "import dfa, os; dfa.fit(epochs=2, callback=lambda e: "
        "print(e.deltas[0].shape)).save(f'{os.getpid()}.safetensors')"
    )
    done = python("-c", script, ranks=6)
    assert (done.returncode, done.stdout) == (0, "(32, 100)\n" * 2)
    expected, saved = dfa.fit(epochs=2).tensors, list(Path().glob("*.safetensors"))
    assert len(saved) == 6
    for path in saved:
        assert_identical(dfa.load(path).tensors, expected)


@pytest.mark.parametrize(
    "estimator", [dfa.DFAClassifier([16], epochs=40, lr=0.01), dfa.DFARegressor([16], epochs=40, lr=0.01)]
)
def test_scikit_learns_checks(estimator):
    assert {result["status"] for result in check_estimator(estimator, on_skip=None)} <= {"passed", "skipped"}


def test_a_pipeline_in_a_grid_search():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), dfa.DFAClassifier(epochs=5)), {"dfaclassifier__lr": [1e-7, 3e-3]}, cv=2
    ).fit(X, Y)
    assert search.best_params_ == {"dfaclassifier__lr": 3e-3}
    assert search.best_score_ > 0.85
    assert GridSearchCV(dfa.DFARegressor(epochs=20), {"layers": [[4], [64]]}, cv=2).fit(
        X, X[:, 20:22]
    ).best_params_ == {"layers": [64]}


@pytest.mark.parametrize(
    "flags",
    [
        {"activation": "relu,tanh,sigmoid"},
        {"layers": "conv4x3,pool2,conv6x3s2,9", "activation": "elu", "loss": "binary-cross-entropy"},
        {"coding": "equilateral", "output_activation": "tanh"},
        {"task": "regress"},
    ],
)
def test_onnx_runtime_reproduces_our_predictions(flags):
    images = X.reshape(-1, 8, 8).astype(np.float32)
    model = dfa.fit(
        images, Y if "task" in flags else np.array(list("abcdefghij"))[Y], epochs=2, device="numpy", out="run", **flags
    )
    export("run", Path("model.onnx"))
    *probabilities, predictions = onnxruntime.InferenceSession("model.onnx").run(None, {"input": images})
    if probabilities:
        np.testing.assert_allclose(probabilities[0], model.predict_proba(images), atol=1e-5)
        assert np.mean(predictions == model.predict(images)) > 0.998
    else:
        np.testing.assert_allclose(predictions[:, 0], model.predict(images), atol=1e-4)


@settings(max_examples=12)
@given(st.integers(1, 700), st.integers(1, 300), st.integers(1, 2), st.sampled_from([np.uint8, np.float32]))
def test_a_lone_sample_gets_the_outputs_that_it_would_in_a_batch(inputs, width, threads, dtype):
    random = np.random.default_rng(inputs)
    x = (random.integers(0, 256, (60, inputs)) * (random.random((60, inputs)) < 0.4)).astype(dtype)
    x[:, 0] = 200 + np.arange(60) % 3  # an offset too large to move into the bias
    model = dfa.fit(x, np.arange(60) % 3, layers=[width, 130], epochs=1, device="opencl:cpu", threads=threads)
    np.testing.assert_array_equal(np.vstack([model.outputs(row[None]) for row in x[:5]]), model.outputs(x)[:5])
    scale, offset = model.description.encoding.scaling
    expected = reference.forward(model.tensors, ["relu", "relu"], x * scale + offset)[1][-1]
    np.testing.assert_allclose(model.outputs(x), expected, atol=1e-4)
