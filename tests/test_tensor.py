"""`dfa.tensor` against NumPy and finite differences, on random graphs and on every device."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_cases import NUMPY, STEPS, chained, fixed

from dfa import passes, tensor
from dfa.errors import DfaError
from dfa.tensor import grad, jit, jvp

DEVICES = {
    "numpy": {"device": "numpy"},
    "cpu": {"device": "opencl:cpu"},
    "gpu kernels": {"device": "opencl:cpu", "kernels": "gpu"},
}
SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 9), st.sampled_from([1, 2, 7, 16, 17, 35]))
GRAPHS = st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4)


def assert_near(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(actual - expected).max() <= tolerance * max(1, np.abs(expected).max())


def scalar(m, names):
    function = chained(m, names)
    return lambda x: m.sum(function(x) * fixed(*function(x).shape))


def check_graph(names, shape, seed, dtype, device):
    """The value against NumPy's, the tangent against differences, and the gradient against the tangent."""
    x, direction = np.random.default_rng(seed).normal(size=(2, *shape)).astype(dtype)

    def everything(x, direction):
        return jvp(chained(tensor, names), (x,), (direction,)), grad(scalar(tensor, names))(x)

    (value, tangent), gradient = jit(everything, **DEVICES[device])(x, direction)
    assert value.dtype == tangent.dtype == gradient.dtype == dtype
    plain, x, direction = chained(NUMPY, names), x.astype(float), direction.astype(float)
    rounding = 1e-4 if dtype == np.float32 else 1e-11
    assert_near(value, plain(x), rounding)
    assert_near(tangent, (plain(x + 1e-7 * direction) - plain(x - 1e-7 * direction)) / 2e-7, max(rounding, 1e-5))
    assert_near(np.sum(gradient * direction), np.sum(tangent * fixed(*tangent.shape)), 10 * rounding)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("name", STEPS)
def test_each_operation_and_its_two_derivatives(name, device):
    check_graph([name], (3, 5, 18), 0, np.float64, device)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@settings(max_examples=100)
@given(GRAPHS, SHAPES, st.integers(0, 99), st.sampled_from([np.float32, np.float64]))
def test_random_graphs(device, names, shape, seed, dtype):
    check_graph(names, shape, seed, dtype, device)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(STEPS), 2))
def test_every_operation_with_the_gpu_kernels(first):
    """Each graph is a program to compile, so operations go two at a time."""
    check_graph(
        list(STEPS)[first : first + 2], (2, 3, 5), first, [np.float32, np.float64][first % 4 // 2], "gpu kernels"
    )


@settings(max_examples=40)
@given(GRAPHS, SHAPES, st.integers(0, 99))
def test_second_derivatives(names, shape, seed):
    x, direction = np.random.default_rng(seed).normal(size=(2, *shape))
    slope = grad(scalar(tensor, names))
    forward = jit(lambda x: jvp(slope, (x,), (direction,))[1], "opencl:cpu")(x)
    backward = jit(grad(lambda x: (slope(x) * direction).sum()), "opencl:cpu")(x)
    slope = jit(slope, "numpy")
    assert_near(forward, (slope(x + 1e-7 * direction) - slope(x - 1e-7 * direction)) / 2e-7, 1e-5)
    assert_near(backward, forward, 1e-10)


def step(weights, x, labels):
    def loss(weights):
        hidden = tensor.relu(x @ weights["hidden"][0] + weights["hidden"][1])
        return -tensor.log(tensor.softmax(hidden @ weights["out"], 1)[np.arange(len(x)), labels]).mean()

    change = grad(loss)(weights)
    hidden = [w - 0.1 * g for w, g in zip(weights["hidden"], change["hidden"], strict=True)]
    return {"hidden": hidden, "out": weights["out"] - 0.1 * change["out"]}


def problem(rows, inputs, width):
    weights = {"hidden": [fixed(inputs, width) / inputs**0.5, fixed(width)], "out": fixed(width, 7) / width**0.5}
    return weights, fixed(rows, inputs), np.arange(rows) % 7


@pytest.mark.parametrize(("rows", "inputs", "width"), [(1, 30, 200), (33, 20, 9), (300, 700, 530), (2100, 90, 70)])
def test_a_training_step_matches_the_hand_written_one_on_any_threads(rows, inputs, width):
    weights, x, labels = problem(rows, inputs, width)
    sums = x @ weights["hidden"][0] + weights["hidden"][1]
    error = (NUMPY.softmax(NUMPY.relu(sums) @ weights["out"], 1) - np.eye(7)[labels]) / rows
    alone, shared = (jit(step, "opencl:cpu", threads=threads)(weights, x, labels) for threads in (1, 2))
    assert_near(alone["hidden"][0], weights["hidden"][0] - 0.1 * x.T @ (error @ weights["out"].T * (sums > 0)), 1e-12)
    assert_near(alone["out"], weights["out"] - 0.1 * NUMPY.relu(sums).T @ error, 1e-12)
    for one, other in zip([*alone["hidden"], alone["out"]], [*shared["hidden"], shared["out"]], strict=True):
        assert one.tobytes() == other.tobytes()


@pytest.mark.parametrize(
    "left_out",
    [
        passes.fold_views,
        passes.work_before_broadcasting,
        passes.merge_duplicates,
        passes.fuse_bias,
        passes.fuse_multiply_add,
    ],
    ids=lambda rewrite: rewrite.__name__,
)
def test_each_pass_changes_the_graph_and_not_the_result(monkeypatch, left_out):
    arguments = problem(6, 5, 4)
    texts, expected = jit(step).graphs(*arguments), jit(step, "numpy")(*arguments)
    names = list(texts)
    assert texts[left_out.__name__] != texts[names[names.index(left_out.__name__) - 1]]
    monkeypatch.setattr(passes, "PASSES", [rewrite for rewrite in passes.PASSES if rewrite is not left_out])
    assert_near(jit(step, "numpy")(*arguments)["hidden"][0], expected["hidden"][0], 1e-14)


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
@settings(max_examples=30)
@given(st.lists(st.sampled_from(["go on", "keep", "keep a view", "change", "start again", "swap"]), max_size=12))
def test_results_are_the_callers_own_whatever_it_does_between_calls(device, moves):
    def function(a, b, rate):
        return a * rate + b, a[:, ::-1], (a + b).sum()

    compiled, kept = jit(function, device), []
    a, b = fixed(20, 19), fixed(20, 19) + 1
    for move in moves:
        expected = function(a.copy(), b.copy(), 0.5)
        a, b, total = compiled(a, b, 0.5)
        assert a.flags.c_contiguous
        assert all(np.allclose(*pair) for pair in zip((a, b, total), expected, strict=True))
        if move.startswith("keep"):
            kept.append((b if move == "keep" else b[3:].T, b.copy() if move == "keep" else b[3:].T.copy()))
        elif move == "change":
            a[0] = 7
        elif move != "go on":
            a, b = (b, a) if move == "swap" else (a + 1, b)
    assert all(np.array_equal(array, copy) for array, copy in kept)


@pytest.mark.parametrize("channels", [3, 32])
def test_the_gradient_through_a_kernel_that_covers_its_image(channels):
    x, weights = fixed(1, 2, 3, channels), fixed(5, channels, 2, 3)
    slope = jit(grad(lambda x: tensor.conv2d(x, weights).sum()), "opencl:cpu")(x)
    assert_near(slope, weights.sum(axis=0).transpose(1, 2, 0)[None], 1e-12)


@pytest.mark.parametrize(
    "key",
    [
        (1, slice(None), None, slice(4, 0, -2)),
        (Ellipsis, [0, 0, 3]),
        (slice(None), np.array([True, False, True, True])),
        ([[0], [2]], slice(1, 3), [1, -1]),
        (slice(None), [[0], [2]], [1, -1]),
        (0, slice(None), [1, 2]),
        (None, Ellipsis),
    ],
    ids=str,
)
def test_indexing_is_numpys_with_fixed_and_traced_indices(key):
    x = fixed(3, 4, 5)
    np.testing.assert_array_equal(jit(lambda x: x[key], "numpy")(x), x[key])
    lists = {place: np.array(part) for place, part in enumerate(key) if isinstance(part, list)}
    traced = jit(lambda x, lists: x[tuple(lists.get(place, part) for place, part in enumerate(key))], "numpy")
    np.testing.assert_array_equal(traced(x, lists), x[key])


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_is_the_same_on_every_device_and_in_its_gradient(device):
    def both(x, seed):
        return tensor.dropout(x, 0.25, seed + 1), grad(lambda x: tensor.dropout(x, 0.25, seed + 1).sum())(x)

    x, compiled = np.ones((100, 70), np.float32), jit(both, **DEVICES[device])
    dropped, gradient = compiled(x, 4)
    assert np.unique(dropped).tolist() == pytest.approx([0, 4 / 3])
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.02)
    assert (dropped == gradient).all() and (dropped == tensor.dropout(x, 0.25, 5)).all()
    assert np.mean((compiled(x, 5)[0] == 0) & (dropped == 0)) == pytest.approx(1 / 16, abs=0.02)


def test_transformations_compose_and_take_plain_values():
    assert grad(grad(lambda x: x**3))(2.0) == 12
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0) == 1  # the two derivatives are not confused
    assert grad(jit(lambda a, b: a * b * b), argnums=(0, 1))(3.0, 2.0) == (4, 12)
    assert tensor.value_and_grad(lambda x, name: x * len(name))(2.0, "abc") == (6, 3)
    assert grad(lambda x: (x * tensor.stop_gradient(x), x + 1), has_aux=True)(3.0) == (3, 4)
    assert tensor.sum([1.0, 2.0]) == jit(np.sum, "numpy")(np.array([1.0, 2.0])) == 3
    largest, positive, same = jit(lambda x: (x.argmax(), x > 0, x), "numpy")(np.float32([1, 5, 5, -1]))
    assert (largest, largest.dtype, positive.dtype, same.dtype) == (1, np.int64, np.bool, np.float32)
    np.testing.assert_allclose(tensor.sigmoid(np.float32([-50, 0, 200])), [np.exp(-50), 0.5, 1], rtol=1e-6)
    many = fixed(200, 3, 3)
    assert_near(jit(lambda x: x @ x, "numpy")(many), many @ many, 1e-12)


@pytest.mark.parametrize("device", ["numpy", "opencl:cpu"])
def test_nans_zeros_and_large_logits_are_as_in_numpy_and_jax(device):
    def awkward(m, x):
        return x == x, x != x, x >= 0, m.maximum(0, x), m.max(x), m.argmax(x), m.sqrt(x), m.exp(x[:3])

    x = np.float32([1, np.nan, -np.inf, np.inf, -2, 0])
    with np.errstate(all="ignore"):
        for found, expected in zip(jit(lambda x: awkward(tensor, x), device)(x), awkward(np, x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert jit(grad(lambda x: (x ** np.arange(3)).sum() + abs(x) + 0.0 ** (x + 2)), device)(0.0) == 2
    assert jit(grad(lambda z: -tensor.log_softmax(z)[1]), device)(np.float32([0, -120])).tolist() == [1, -1]


def test_a_new_number_or_another_thread_needs_no_new_trace():
    traces = []
    scaled = jit(lambda x, factor: traces.append(x) or x * factor, "opencl:cpu")
    first = scaled(np.ones(40, np.float32), 2.0)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda factor: scaled(np.ones(40, np.float32), float(factor))[0], range(300)))
    assert (found, len(traces), first[0]) == (list(range(300)), 1, 2)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda x: x + x.T, r"\(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda x: x @ x, "cannot be multiplied"),
        (lambda x: x.reshape(4, -1), "cannot be reshaped"),
        (lambda x: tensor.sum(x, 2), "axis 2"),
        (lambda x: x[2], "out of bounds"),
        (lambda x: x[x > 0], "use dfa.tensor.where"),
        (lambda x: tensor.concatenate([x, x.T]), "differ off axis 0"),
        (lambda x: tensor.conv2d(x, x), "conv2d takes"),
        (lambda x: grad(lambda y: y)(x), "one number"),
    ],
)
def test_a_shape_mistake_names_the_users_line(mistake, cause):
    with pytest.raises(
        tensor.ShapeError, match=f"test_tensor.py, line {inspect.getsourcelines(mistake)[1]}: .*{cause}"
    ):
        jit(mistake)(np.ones((2, 3)))


def test_what_cannot_be_traced_is_refused():
    for function, argument, cause in [
        (jit(lambda x: x if x > 0 else -x), 1.0, "cannot branch"),
        (jit(lambda x: np.sort(x)), np.ones(3), "in place of NumPy's"),
        (grad(lambda x: x * x), 2, "Write 2.0"),
        (jit(lambda x: x & 1), 2, "take truth values"),
        (jit(lambda n: tensor.reshape(np.ones(4), (n, -1))), 2, "close over it"),
        (jit(lambda x: x), "text", "real numbers"),
        (jit(lambda x: x), (np.float32(1), 2**24 + 1), "16,777,216"),
    ]:
        with pytest.raises(DfaError, match=cause):
            function(argument)
