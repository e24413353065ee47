"""Users' blocks and rules, against a training loop that calls their functions one sample at a time."""

import json
import math
import pickle
import re
import runpy
from functools import cache

import numpy as np
import onnxruntime
import pytest
import reference
from blocking import SMALL_CACHES, use_profile
from helpers import ROOT, assert_close, assert_identical, refuse, succeed, tensors, train_here, train_many
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

import dfa
from dfa import tensor
from dfa.basics.seeds import SHUFFLE, generator
from dfa.errors import DfaError
from dfa.extend import Rule, block, rule
from dfa.graph import Node
from dfa.graph.derivatives import PRIMITIVES, Primitive
from dfa.network.layers import BLOCKS

PLUGIN = ROOT / "tests/own_blocks.py"
runpy.run_path(PLUGIN)
ROWS, SHAPE, CLASSES = 23, (6, 4, 3), 4
NETWORKS = [
    "plain70,residual20,tied7",
    "19,gated18,factored5,torchlike9",
    "tokens6x8,attention2,mixer,residual5",
    "twoconv5,conv4x3,smooth",
    "conv3x3,twoconv17,gated3",
    "9,leftwards30",
]


@pytest.fixture
def flags():
    x = np.random.default_rng(0).normal(size=(ROWS, *SHAPE))
    np.savez("data.npz", x_train=x, y_train=np.arange(ROWS) % CLASSES)
    fixed = {"data": "data.npz", "validation": 0, "scale": "none", "activation": "tanh", "initialiser": "lecun"}
    return fixed | {"batch_size": 7, "epochs": 1, "optimizer": "sgd", "lr": 0.1, "lr_schedule": "constant"}


class Given:
    """Stands in for a block's `parts`."""

    activation = staticmethod(tensor.tanh)

    def __init__(self, parameters):
        self.parameter = lambda name, *_, **__: parameters[name]


@cache
def compiled(word):
    """A block's output, and the gradients of output · δ."""

    def forward(x, own):
        if word.startswith("conv"):
            return tensor.tanh(tensor.conv2d(x, own["weight"], padding=1) + own["bias"])
        if word.isdecimal() or word == "last":
            flat = x.transpose(x.ndim - 1, *range(x.ndim - 1)).reshape(-1)
            return (
                (own["weight"] @ flat + own["bias"])
                if word == "last"
                else tensor.tanh(own["weight"] @ flat + own["bias"])
            )
        function, found = next((BLOCKS[each], found) for each in BLOCKS if (found := re.fullmatch(each, word)))
        return function(x, Given(own), *map(int, found.groups()))

    backward = tensor.grad(lambda x, own, delta: (forward(x, own) * delta).sum(), (0, 1))
    return tensor.jit(forward, "numpy"), tensor.jit(backward, "numpy")


def gradients(model, words, samples, labels, rule):
    words, totals = [*words, "last"], {name: 0 for name in model if not name.endswith("feedback")}
    own = [
        {name.split(".")[2]: model[name] for name in totals if name.split(".")[1] == str(i)} for i in range(len(words))
    ]
    for x, label in zip(samples, labels, strict=True):
        inputs = [x.reshape(-1) if words[0].isdecimal() else x]
        for word, parameters in zip(words, own, strict=True):
            inputs.append(compiled(word)[0](inputs[-1], parameters))
        delta = error = (reference.softmax(inputs[-1][None])[0] - np.eye(CLASSES)[label]) / len(labels)
        for i in reversed(range(len(words))):
            if rule != "backprop" and words[i] != "last":
                delta = np.moveaxis(model[f"layers.{i}.feedback"] @ error, 0, -1)
                delta = np.tanh(20 * delta) / 20 if rule == "squashed" else delta
            delta, changes = compiled(words[i])[1](inputs[i], own[i], delta)
            for name, change in changes.items():
                totals[f"layers.{i}.{name}"] += change
    return totals


def expected_after_an_epoch(model, words, rule, delay):
    x, order = np.load("data.npz")["x_train"], generator(SHUFFLE, 0, 1).permutation(ROWS)
    batches, model, computed = [order[i : i + 7] for i in range(0, ROWS, 7)], dict(model), []
    for tick in range(len(batches) + delay):
        if tick < len(batches):
            computed.append(gradients(model, words, x[batches[tick]], batches[tick] % CLASSES, rule))
        for name in computed[0]:
            step = tick - math.ceil(delay * (len(words) - int(name.split(".")[1])) / len(words))
            if 0 <= step < len(batches):
                model[name] = model[name] - 0.1 * computed[step][name]
    return model


def check_against_the_loop(flags, **more):
    flags = flags | {"precision": "float64"} | more
    start = tensors(train_here(**flags | {"lr": 1e-300, "device": "numpy", "kernels": "auto"}))
    expected = expected_after_an_epoch(start, flags["layers"].split(","), flags["rule"], flags.get("delay", 0))
    assert all(np.abs(expected[name] - start[name]).max() > 1e-7 for name in start if "feedback" not in name)
    assert_close(tensors(train_here(**flags)), expected, 1e-9)


@pytest.mark.parametrize("layers", NETWORKS)
@pytest.mark.parametrize(
    "more",
    [
        {"rule": "dfa", "device": "numpy", "delay": 2},
        {"rule": "backprop", "device": "numpy", "micro_batches": 3},
        {"rule": "squashed", "device": "numpy"},
        pytest.param({"rule": "dfa", "threads": 2, "micro_batches": 2, "delay": 3}, marks=pytest.mark.slow),
        pytest.param({"rule": "backprop", "threads": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_blocks_train_as_the_plain_loop_does(monkeypatch, flags, layers, more):
    use_profile(monkeypatch, **SMALL_CACHES)
    check_against_the_loop(flags, layers=layers, **more)


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["residual5", "twoconv2"])
def test_with_the_gpu_kernels(flags, layers):
    check_against_the_loop(flags, layers=layers, rule="dfa", delay=1, kernels="gpu")


@pytest.mark.parametrize("rule_name", ["dfa", "backprop", "fa", "dkp", "drtp", "frozen"])
def test_a_users_dense_block_is_the_built_in_one(flags, rule_name):
    flags |= {"rule": rule_name, "activation": "relu", "optimizer": "adam", "lr": 0.01, "l2": 0.1, "initialiser": None}
    save_file(tensors(train_here(**flags, layers=[70, 33])), "start.safetensors")
    built_in, own = (
        train_here(**flags, layers=layers, init="start.safetensors") for layers in ("70,33", "torchlike70,torchlike33")
    )
    assert_identical(tensors(own), tensors(built_in))


def test_the_aligned_feedback_through_a_users_dense_block_is_the_built_in_ones(flags):
    flags |= {"rule": "backprop", "activation": "relu", "initialiser": None, "lr": 1e-300, "precision": "float64"}
    flags |= {"device": "numpy"}
    start = {name: values * ("weight" in name) for name, values in tensors(train_here(**flags, layers=[9, 8])).items()}
    save_file(start, "start.safetensors")
    flags |= {"rule": "dfa", "init": "start.safetensors"}
    built_in, own = (tensors(train_here(**flags, layers=layers)) for layers in ("9,8", "9,torchlike8"))
    np.testing.assert_allclose(own["layers.0.feedback"], built_in["layers.0.feedback"], atol=1e-12)


@pytest.mark.slow
def test_ranks_threads_micro_batches_and_resuming_keep_every_bit(monkeypatch, flags):
    flags |= {"optimizer": "adam", "lr": 0.01, "epochs": 2}
    runs = [flags | {"layers": layers} for layers in [*NETWORKS, "40,thinned30,40"]]
    runs += [runs[1] | {"rule": "dkp", "delay": 2}, runs[3] | {"rule": "dkp"}]
    expected = [tensors(train_here(**run, threads=1)) for run in runs]
    for folder, wanted in zip(
        train_many(7, [run | {"micro_batches": 3} for run in runs], plugin=PLUGIN), expected, strict=True
    ):
        assert_identical(tensors(folder), wanted)
    use_profile(monkeypatch, **SMALL_CACHES)
    for run, wanted in zip(runs, expected, strict=True):
        folder = train_here(**run | {"epochs": 1, "threads": 2})
        assert_identical(dfa.fit(resume=folder, epochs=2).tensors, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("rule_name", ["backprop", "fa"])
def test_cotangents_cross_between_blocks_and_slices(flags, rule_name):
    runs = [flags | {"layers": layers, "rule": rule_name, "precision": "float64"} for layers in NETWORKS]
    for run, folder in zip(
        runs, train_many(9, [run | {"micro_batches": 2} for run in runs], plugin=PLUGIN), strict=True
    ):
        assert_close(tensors(folder), tensors(train_here(**run, device="numpy")), 1e-9)


@pytest.mark.parametrize("layers", [*NETWORKS, "9,thinned7"])
def test_a_model_predicts_and_exports_without_its_functions(monkeypatch, flags, layers):
    model, x = dfa.load(train_here(**flags, layers=layers, device="numpy"), "numpy"), np.load("data.npz")["x_train"]
    expected = model.predict_proba(x)
    model.save("model.safetensors")
    for pattern in list(BLOCKS):
        monkeypatch.delitem(BLOCKS, pattern)
    loaded = pickle.loads(pickle.dumps(dfa.load("model.safetensors", "numpy")))
    np.testing.assert_allclose(
        np.vstack([loaded.predict_proba(x[i : i + 1]) for i in range(5)]), expected[:5], atol=1e-5
    )
    loaded.save("model.onnx")
    exported = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"input": loaded.features(x)})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-5)


@pytest.mark.parametrize("rule_name", ["dfa", "backprop"])
def test_only_direct_feedback_reaches_below_a_block_that_passes_no_gradient(flags, rule_name):
    flags |= {"layers": "plain9,binary5", "rule": rule_name, "device": "numpy"}
    assert tensors(train_here(**flags))["layers.0.bias"].any() == (rule_name == "dfa")


def test_feedback_alignment_mirrors_every_matrix_and_either_side_of_a_product_starts_alike(flags):
    found = tensors(train_here(**flags | {"lr": 1e-30}, layers="9,leftwards400,factored3", rule="fa", device="numpy"))
    assert {"layers.1.backward", "layers.2.left_backward", "layers.2.right_backward"} <= found.keys()
    assert found["layers.1.weight"].std() == pytest.approx(1 / 3, rel=0.05)


def test_a_rank_that_reads_none_of_its_messages(flags):
    flags |= {"layers": "smooth,smooth"}
    runs = [flags, flags | {"rule": "backprop", "transport": "messages"}]
    for run, folder in zip(runs, train_many(4, [run | {"device": "numpy"} for run in runs], PLUGIN), strict=True):
        assert_close(tensors(folder), tensors(train_here(**run, device="numpy")), 1e-5)


def test_dropout_within_a_block_changes_with_each_step(flags):
    """With one mask for all steps, the weights of half the units would never move."""
    flags |= {"layers": "9,thinned40", "batch_size": 1, "device": "numpy"}
    start, end = (tensors(train_here(**flags | {"lr": rate}))["layers.1.weight"] for rate in (1e-30, 0.1))
    assert (start != end).any(axis=0).all()


def problem(function, word, flags):
    block(word)(function)
    with pytest.raises(DfaError) as caught:
        train_here(**flags, layers=f"9,{word}", device="numpy")
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x, parts: x @ parts.parameter("w", (8, 3)),
            r"test_own_blocks.py, line \d+: shapes \(9,\) and \(8, 3\)",
        ),
        (lambda x, parts: [parts.parameter("w", 3), x][1], "never uses its parameter w"),
        (lambda x, parts: parts.parameter("w", 9) + parts.parameter("w", 9) * x, "two parameters called w"),
        (lambda x, parts: x * parts.parameter("feedback", 9), "cannot be called 'feedback'"),
        (lambda x, parts: x * parts.parameter("w", ()), "A single number has shape 1"),
        (lambda x, parts: x.sum(), "has an axis"),
        (lambda x, parts: parts.parameter("w", 3), "depends on its input"),
        (lambda x, parts: (x, x), "must return one tensor"),
        (lambda x, parts: np.tanh(x), "TypeError"),
        (lambda x, parts: x[:, 0], "too many indices"),
        (lambda x, parts: x.shape[1], r"one sample of shape \(9,\): .*test_own_blocks.py, line \d+: IndexError"),
    ],
)
def test_a_faulty_block_is_named_with_its_cause(flags, function, message):
    assert re.search(f"^--layers: faulty .*{message}", problem(function, "faulty", flags))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (Rule(cotangent=lambda given: given.error), "must have the block's shape"),
        (Rule(cotangent=lambda given: given.from_above[0]), "route='direct' must use"),
        (Rule("layerwise", cotangent=lambda given: given.feedback @ given.error), "route='layerwise' must use"),
    ],
)
def test_a_faulty_rule_is_refused(flags, definition, message):
    rule("faulty", definition)
    with pytest.raises(DfaError, match=message):
        train_here(**flags, layers=[9], rule="faulty", device="numpy")


@pytest.mark.parametrize(
    "fields", [{"route": "Direct"}, {"mirrored": True}, {"route": "layerwise", "learns_feedback": True}]
)
def test_a_rule_with_a_field_that_its_route_lacks_is_refused(fields):
    with pytest.raises(DfaError, match="route"):
        Rule(**fields)


def test_a_new_primitive_keeps_its_own_derivative_within_a_block(monkeypatch, flags):
    straight_through = Primitive(
        lambda node, place, d: d, expand=lambda node: (1.0 * (tensor.Tensor(node.inputs[0]) > 0)).node
    )
    monkeypatch.setitem(PRIMITIVES, "step_function", straight_through)
    block("stepped")(
        lambda x, parts: tensor.Tensor(Node("step_function", x.shape, ((x + parts.parameter("b", 9)).node,)))
    )
    folder = train_here(**flags, layers="9,stepped", device="numpy")
    monkeypatch.delitem(PRIMITIVES, "step_function")
    assert dfa.load(folder, "numpy").outputs(np.zeros((1, *SHAPE))).shape == (1, CLASSES)
    assert tensors(folder)["layers.1.b"].all()


@settings(max_examples=150)
@given(data=st.data())
def test_a_damaged_graph_is_refused_or_runs(data):
    path = ROOT / "tests/formats/2/run/model.safetensors"
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    architecture = json.loads(metadata["architecture"])
    rows = data.draw(st.sampled_from([layer["graph"] for layer in architecture["layers"] if "graph" in layer]))
    row, place = data.draw(st.sampled_from(rows)), data.draw(st.integers(0, 3))
    odd = st.sampled_from([None, -1, 10**12, [], [0], [10**6, 10**6], [1, 0], [1.5], "exec", [["input", ""]]])
    row[place] = data.draw(odd | st.sampled_from([each[place] for each in rows]))
    save_file(tensors(path.parent), "damaged.safetensors", metadata | {"architecture": json.dumps(architecture)})
    try:
        model = dfa.load("damaged.safetensors", "numpy")
    except DfaError as error:
        assert "damaged metadata" in str(error)
    else:
        assert model.outputs(np.zeros((2, *SHAPE))).shape == (2, CLASSES)


def test_the_commands_need_the_plugin_only_to_train(flags):
    words = "--data", "data.npz", "--layers", "plain9,residual5", "--epochs", 1, "--device", "numpy"
    succeed("dfa.train", "--plugin", PLUGIN, *words, "--diagnostics", "--out", "run")
    assert "--plugin" in refuse("dfa.train", "--resume", "run", "--epochs", 2)
    assert "--plugin" in refuse("dfa.train", "--init", "run", "--data", "data.npz")
    assert "accuracy" in succeed("dfa.predict", "run", "--data", "data.npz", "--device", "numpy")
