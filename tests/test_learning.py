"""Convolutions, losses, optimizers, rules and users' formulas, against finite differences and their definitions."""

import runpy

import numpy as np
import pytest
import reference
from helpers import ROOT, assert_close, assert_identical, succeed, summary, tensors, train_here, train_many
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import dfa
from dfa import extend
from dfa.data.targets import Targets
from dfa.devices import numpy_images
from dfa.formulas import expr
from dfa.formulas.stored import restore, store
from dfa.runs.folder import DIAGNOSTICS, RunFolder

PLUGIN = ROOT / "examples/own_formulas.py"
runpy.run_path(PLUGIN)
ONE_STEP = {
    "optimizer": "sgd",
    "lr_schedule": "constant",
    "epochs": 1,
    "validation": 0,
    "scale": "none",
    "batch_size": "full",
}
IMAGES = np.random.default_rng(0).normal(size=(21, 9, 11, 2))
LABELS = np.arange(21) % 3
CONVOLUTIONS = "conv5x3,pool2,conv18x3s2p2,conv3x2p0,pool2,6"


def convolve(x, weight, stride, padding):
    x, size = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)]), weight.shape[-1]
    ys, xs = (range(0, length - size + 1, stride) for length in x.shape[2:])
    sums = [[np.einsum("nchw,ochw->no", x[:, :, i : i + size, j : j + size], weight) for j in xs] for i in ys]
    return np.transpose(sums, (2, 3, 0, 1))


def convolutional_outputs(model):
    """CONVOLUTIONS with tanh, written out."""
    h = IMAGES.transpose(0, 3, 1, 2)
    for i, (stride, padding, pool) in enumerate([(1, 1, 2), (2, 2, 1), (1, 0, 2)]):
        h = np.tanh(
            convolve(h, model[f"layers.{i}.weight"], stride, padding) + model[f"layers.{i}.bias"][:, None, None]
        )
        n, c, height, width = (*h.shape[:2], h.shape[2] // pool, h.shape[3] // pool)
        h = h[:, :, : height * pool, : width * pool].reshape(n, c, height, pool, width, pool).max(axis=(3, 5))
        yield h
    h = np.tanh(h.reshape(len(h), -1) @ model["layers.3.weight"].T + model["layers.3.bias"])
    yield h
    yield h @ model["layers.4.weight"].T + model["layers.4.bias"]


def assert_is_gradient(before, after, objective, names):
    random = np.random.default_rng(0)
    for name in names:
        direction = random.normal(size=before[name].shape)
        up, down = (objective(before | {name: before[name] + sign * 1e-6 * direction}, name) for sign in (1, -1))
        assert np.vdot(before[name] - after[name], direction) == pytest.approx((up - down) / 2e-6, rel=1e-5), name


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
@pytest.mark.parametrize("rule", ["backprop", "dfa"])
def test_convolution_and_pooling_match_finite_differences(device, rule):
    flags = {
        "layers": CONVOLUTIONS,
        "activation": "tanh",
        "rule": rule,
        "precision": "float64",
        "device": device,
        **ONE_STEP,
    }
    before, after = (dfa.fit(IMAGES, LABELS, lr=rate, **flags) for rate in (0, 1))
    logits = [*convolutional_outputs(before.tensors)][-1]
    np.testing.assert_allclose(before.outputs(IMAGES), logits, atol=1e-12)
    error = (reference.softmax(logits) - np.eye(3)[LABELS]) / len(LABELS)

    def objective(model, name):
        """Under DFA a layer descends the product of its output with B e."""
        outputs, layer = [*convolutional_outputs(model)], int(name.split(".")[1])
        if rule == "dfa" and layer < 4:
            return np.vdot(outputs[layer], np.einsum("...o,no->n...", model[f"layers.{layer}.feedback"], error))
        return np.vdot(outputs[-1], error)

    assert_is_gradient(
        before.tensors, after.tensors, objective, [name for name in before.tensors if "feedback" not in name]
    )


@settings(max_examples=15)
@given(
    st.tuples(st.integers(6, 14), st.integers(6, 14), st.integers(1, 20)),
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 5), st.integers(1, 2)), min_size=1, max_size=2),
    st.integers(1, 3),
    st.sampled_from(["dfa", "backprop"]),
)
def test_any_pooled_convolution_matches_numpy(shape, filters, first_pool, rule):
    """Thin inputs take the matmul, and the others only their winners."""
    pools = [first_pool] + [pool for _, _, pool in filters[1:]]
    words = [
        f"conv{width}x{size}p{size // 2},pool{pool}" for (width, size, _), pool in zip(filters, pools, strict=True)
    ]
    x, y = np.random.default_rng(0).normal(size=(37, *shape)), np.arange(37) % 3
    flags = {"layers": ",".join(words), "rule": rule, "lr": 0.1, "precision": "float64", **ONE_STEP}
    expected = dfa.fit(x, y, device="numpy", **flags).tensors
    assert_close(dfa.fit(x, y, device="opencl:cpu", threads=2, micro_batches=2, **flags).tensors, expected, 1e-10)


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
def test_equality_in_a_formula(device):
    @extend.activation
    def rectified(a):
        return a * (abs(a) == a) + a * (a != a)

    own, built_in = (
        dfa.fit(
            IMAGES, LABELS, layers=[9], activation=name, initialiser="he", lr=0.1, device=device, **ONE_STEP
        ).tensors
        for name in ("rectified", "relu")
    )
    assert_close(own, built_in, 1e-6)


def test_pooling_follows_an_activation_that_falls():
    @extend.activation
    def valley(a):
        return a * a

    flags = {"layers": "conv5x3,pool2", "activation": "valley", "lr": 0.1, **ONE_STEP}
    expected = dfa.fit(IMAGES, LABELS, device="numpy", **flags).tensors
    assert_close(dfa.fit(IMAGES, LABELS, device="opencl:cpu", **flags).tensors, expected, 1e-4)


def test_a_formula_that_calls_numpy_is_told_what_it_may_use():
    @extend.activation
    def wave(a):
        return np.sin(a)

    with pytest.raises(dfa.DfaError, match="wave may use only"):
        dfa.fit(IMAGES, LABELS, activation="wave", device="numpy")


def test_a_callback_gets_a_convolutions_delta_for_every_pixel():
    seen = []
    flags = {"layers": "conv5x3,pool2", "activation": "tanh", "precision": "float64", "device": "numpy", **ONE_STEP}
    dfa.fit(IMAGES, LABELS, lr=1, callback=seen.append, **flags)
    delta = seen[0].deltas[0].reshape(21, 9, 11, 5)
    assert (np.count_nonzero(delta[:, :8, :10].reshape(21, 4, 2, 5, 2, 5), axis=(2, 4)) == 1).all()
    np.testing.assert_allclose(-delta.sum(axis=(0, 1, 2)), seen[0].biases[0])


@pytest.mark.slow
def test_everything_at_once_on_every_device_and_on_several_ranks():
    np.savez("images.npz", x_train=np.tile(IMAGES, (4, 1, 1, 1)), y_train=np.tile(LABELS, 4))
    common = {
        "data": "images.npz",
        "layers": "conv20x7,pool2,conv18x3,pool2,conv5x3s2,33",
        "activation": "tanh",
        "optimizer": "sgd",
        "epochs": 2,
    }
    common |= {"batch_size": 13, "dropout": 0.2, "flip": True, "crop": 2}
    rules = {"dfa": {"delay": 2}, "dkp": {"micro_batches": 2}, "backprop": {"micro_batches": 2}, "fa": {}, "frozen": {}}
    configurations = [common | {"rule": rule} | flags for rule, flags in rules.items()]
    for flags, *folders in zip(
        configurations, train_many(2, configurations), train_many(8, configurations), strict=True
    ):
        alone = tensors(train_here(**flags, threads=2))
        for folder in folders:
            assert_close(tensors(folder), alone, 1e-4) if flags["rule"] in ("backprop", "fa") else assert_identical(
                tensors(folder), alone
            )
        for other in {"device": "numpy"}, {"kernels": "gpu"}:
            assert_close(tensors(train_here(**flags | other)), alone, 2e-4)


LOSSES = {
    "squared-error": lambda z, y: ((z - y) ** 2).sum() / 2,
    "binary-cross-entropy": lambda z, y: (np.logaddexp(0, z) - y * z).sum(),
    "hinge": lambda z, y: np.maximum(0, 1 - (2 * y - 1) * z).sum(),
    "cross-entropy": lambda z, y: -(y * np.log(reference.softmax(z))).sum(),
    "focal": lambda z, y: -(y * (1 - reference.softmax(z)) ** 2 * np.log(reference.softmax(z))).sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_with_smoothing_and_l2_match_finite_differences(loss):
    x, model, y = IMAGES[:, 0, :, 0], reference.random_model([11, 7, 3]), np.eye(3)[LABELS] * 0.85 + 0.05
    save_file(model, "init.safetensors")
    flags = {
        "layers": [7],
        "activation": "tanh",
        "rule": "backprop",
        "loss": loss,
        "label_smoothing": 0.15,
        "l2": 0.3,
        "lr": 1,
        **ONE_STEP,
    }
    fitted = dfa.fit(x, LABELS, init="init.safetensors", precision="float64", device="numpy", **flags)

    def data_loss(model):
        return LOSSES[loss](reference.forward(model, ["tanh"], x)[1][-1], y) / len(x)

    assert fitted.metrics[0]["train_loss"] == pytest.approx(data_loss(model))
    assert_is_gradient(
        model,
        fitted.tensors,
        lambda m, name: data_loss(m) + 0.15 * (m[name] ** 2).sum() * ("weight" in name),
        fitted.tensors,
    )
    assert_close(
        dfa.fit(x, LABELS, init="init.safetensors", device="opencl:cpu", **flags).tensors, fitted.tensors, 1e-5
    )


def momentum(w, g, state, rate, t):
    state["v"] = 0.9 * state.get("v", 0) + g
    return w - rate * state["v"]


def rmsprop(w, g, state, rate, t):
    state["v"] = 0.99 * state.get("v", 0) + 0.01 * g**2
    return w - rate * g / (np.sqrt(state["v"]) + 1e-8)


def adamw(w, g, state, rate, t):
    return reference.adam(w * (1 - rate * 0.5 * (w.ndim > 1)), g, state, rate, t)


def rprop(w, g, state, rate, t):
    turn = g * state.get("g", 0)
    state["size"] = np.clip(state.get("size", rate) * np.select([turn > 0, turn < 0], [1.2, 0.5], 1), 1e-9, 10)
    state["g"] = np.where(turn < 0, 0, g)
    return w - np.sign(state["g"]) * state["size"]


def lion(w, g, state, rate, t):
    direction, state["m"] = np.sign(0.9 * state.get("m", 0) + 0.1 * g), 0.99 * state.get("m", 0) + 0.01 * g
    return w - rate * direction


@pytest.mark.parametrize("step", [momentum, rmsprop, adamw, rprop, lion])
def test_optimizers_match_their_definitions(step):
    x, model = IMAGES[:, 0, :, 0], reference.random_model([11, 19, 3])
    save_file(model, "init.safetensors")
    flags = ONE_STEP | {"optimizer": step.__name__, "epochs": 8, "lr": 0.02, "l2": 0.5 * (step is adamw)}
    expected = reference.train(model, ["tanh"], [[(x, LABELS)]] * 8, "dfa", step, 0.02)
    for device in "numpy", "opencl:cpu":
        assert_close(
            dfa.fit(x, LABELS, layers=[19], activation="tanh", init="init.safetensors", device=device, **flags).tensors,
            expected,
            1e-4,
        )


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
@pytest.mark.parametrize("rule", ["fa", "dkp", "drtp", "frozen"])
def test_rules_match_their_equations(rule, device):
    x, flags = IMAGES[:, 0, :, 0], {"layers": [19], "activation": "tanh", "rule": rule, "device": device, **ONE_STEP}
    before, after = (dfa.fit(x, LABELS, lr=rate, **flags).tensors for rate in (0, 1))
    (_, h, _), (a, z) = reference.forward(before, ["tanh"], x)
    y = np.eye(3)[LABELS]
    error = (reference.softmax(z) - y) / len(x)
    signal = {
        "fa": lambda: error @ before["layers.1.backward"],
        "dkp": lambda: error @ before["layers.0.feedback"].T,
        "drtp": lambda: -y / len(x) @ before["layers.0.feedback"].T,
        "frozen": lambda: 0,
    }[rule]()
    steps = {"layers.0.weight": (signal / np.cosh(a) ** 2).T @ x, "layers.1.weight": error.T @ h}
    steps |= {"layers.0.feedback": 0.1 * h.T @ error} if rule == "dkp" else {}
    assert_close(after, {name: before[name] - steps.get(name, 0) for name in before if "bias" not in name}, 1e-5)


def test_dropout_drops_its_share_and_scales_the_rest():
    seen, x = [], np.random.default_rng(0).normal(size=(300, 5))
    flags = {"layers": [200], "activation": "identity", "lr": 0, **ONE_STEP, "epochs": 2}
    model = dfa.fit(x, np.arange(300) % 3, dropout=0.3, callback=seen.append, **flags)
    kept = [epoch.deltas[0] != 0 for epoch in seen]
    assert [np.mean(kept[0]), np.mean(kept[0] & kept[1])] == pytest.approx([0.7, 0.49], abs=0.01)
    assert kept[0].mean(axis=0).min() > 0.55 and kept[0].mean(axis=1).max() < 0.85
    np.testing.assert_allclose(
        seen[0].deltas[0], kept[0] / 0.7 * (seen[0].deltas[1] @ seen[0].feedback[0].T), atol=1e-7
    )
    np.testing.assert_allclose(
        model.outputs(x), reference.forward(model.tensors, [], x)[1][0] @ model.tensors["layers.1.weight"].T, atol=1e-5
    )


def test_images_are_shifted_and_mirrored():
    image = np.arange(1.0, 7).reshape(1, 2, 3, 1)
    assert numpy_images.moved(image, np.array([[1, -1, 0]])).ravel().tolist() == [0, 0, 0, 2, 3, 0]
    assert numpy_images.moved(image, np.array([[0, 0, 1]])).ravel().tolist() == [3, 2, 1, 6, 5, 4]


formulas = st.recursive(
    st.sampled_from([lambda a: a, lambda a: a * a, lambda a: 0.3 - a]),
    lambda inner: st.one_of(
        st.builds(lambda f, g: lambda a: f(a) + g(a), inner, inner),
        st.builds(lambda f, g: lambda a: f(a) / (2 + g(a) ** 2), inner, inner),
        st.builds(lambda f, g: lambda a: expr.maximum(f(a), 0.37 * g(a) + 0.011), inner, inner),
        st.builds(lambda f, g: lambda a: (1.5 + expr.tanh(f(a))) ** expr.tanh(g(a)), inner, inner),
        st.builds(lambda f: lambda a: expr.log(1 + expr.exp(-abs(f(a)))) * (a <= 0.1), inner),
        st.builds(lambda f: lambda a: expr.sqrt(1 + f(a) ** 2), inner),
    ),
    max_leaves=5,
)


@given(formulas)
def test_derivatives_match_finite_differences_and_survive_storing(formula):
    a, x = expr.variable("a"), np.array([-1.23, -0.41, 0.77, 1.9])
    value = restore(store(formula))(a)
    up, down = (expr.evaluate([formula(a)], {a: x + step})[0] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(expr.evaluate([expr.derivative(value, a)], {a: x})[0], (up - down) / 2e-6, atol=1e-6)


def test_a_plugin_trains_on_ranks_and_its_model_needs_no_plugin():
    flags = (
        "--layers",
        "rows16x3,40",
        "--activation",
        "elu,softplus",
        "--loss",
        "focal",
        "--optimizer",
        "lion",
        "--rule",
        "ternary",
    )
    succeed("dfa.train", "--plugin", PLUGIN, *flags, "--epochs", 3, "--out", "run", ranks=3)
    assert summary("run")["test_accuracy"] > 0.7
    assert f"{summary('run')['test_accuracy']:.2%}" in succeed(
        "dfa.predict", "run", "--data", "mnist14", "--device", "numpy"
    )


@given(st.integers(2, 40))
def test_equilateral_corners_are_a_regular_simplex(count):
    corners = Targets(list(range(count)), "equilateral").corners
    assert corners.shape == (count, count - 1)
    np.testing.assert_allclose(corners @ corners.T, np.eye(count) * count / (count - 1) - 1 / (count - 1), atol=1e-12)


def test_diagnostics_give_the_angle_to_the_true_gradient(blobs):
    flags = {
        "data": blobs,
        "layers": [30, 20],
        "epochs": 2,
        "validation": 0,
        "scale": "none",
        "batch_size": "full",
        "diagnostics": True,
    }
    (folder,) = train_many(5, [flags])
    model, data = tensors(folder), np.load(blobs)
    own, true = (
        reference.gradients(model, ["relu"] * 2, data["x_train"], data["y_train"], rule) for rule in ("dfa", "backprop")
    )
    outputs = reference.forward(model, ["relu"] * 2, data["x_train"])[0]
    for layer, row in enumerate(RunFolder(folder).metrics(DIAGNOSTICS)[-3:]):
        one, other = own[name := f"layers.{layer}.weight"], true[name]
        cosine = np.vdot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)
        assert np.cos(np.radians(row["angle"])) == pytest.approx(cosine, abs=1e-4)
        assert row["weight_norm"] == pytest.approx(np.linalg.norm(model[name]))
        assert row["dead"] == (np.mean(~outputs[layer + 1].any(axis=0)) if layer < 2 else 0)
    assert_identical(model, tensors(train_here(**flags | {"diagnostics": False})))


@pytest.mark.parametrize(("layers", "least"), [("20x64", 0.91), ("400,20,400,16,300,24,500,17", 0.92)])
def test_deep_and_abrupt_networks_train_by_default(layers, least):
    assert dfa.fit(layers=layers, epochs=4).summary["val_accuracy"] > least


@pytest.mark.parametrize(
    ("name", "deviation"), [("lecun", 0.05), ("he", 0.0707), ("glorot", 0.0577), ("orthogonal", 0.05)]
)
def test_initialisers(name, deviation):
    weight = dfa.fit(np.eye(400), np.arange(400) % 2, layers=[200], initialiser=name, lr=0, epochs=1).tensors[
        "layers.0.weight"
    ]
    assert weight.std() == pytest.approx(deviation, rel=0.02)
    assert np.allclose(weight @ weight.T, np.eye(200), atol=1e-5) == (name == "orthogonal")
