"""Real MPI jobs."""

import csv
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_identical, succeed, summary, tensors, train_here, train_many


def test_the_default_job_learns_and_is_the_same_on_any_rank_count():
    printed = succeed("dfa.train", "--out", "15", ranks=15)
    assert "rank 14  helper" in printed
    assert len(re.findall(r"^epoch", printed, re.MULTILINE)) == 10
    assert "the paper's model predicts" in printed
    result = summary("15")
    assert (result["ranks"], result["steps"], result["rule"]) == (15, 2500, "dfa")
    assert result["device"].startswith("opencl")
    assert result["test_accuracy"] >= 0.945
    assert ("ranks share" in printed) == (result["cores"] < 15)
    assert float(list(csv.DictReader(Path("15/metrics.csv").read_text().splitlines()))[1]["val_accuracy"]) >= 0.9
    for ranks in 1, 2, 3, 5:
        succeed("dfa.train", "--out", ranks, ranks=ranks)
        assert_identical(tensors(str(ranks)), tensors("15"))

    printed = succeed("dfa.predict", "15", "--data", "mnist14", "--out", "alone.csv")
    assert f"accuracy {result['test_accuracy']:.2%}" in printed
    succeed("dfa.predict", "15/model.safetensors", "--data", "mnist14", "--out", "ranks.csv", ranks=6)
    assert Path("alone.csv").read_text().split()[:4] == ["prediction", "7", "2", "1"]
    assert Path("alone.csv").read_text() == Path("ranks.csv").read_text()


def drawn(seed, count, data):
    draw = random.Random(seed)
    for _ in range(count):
        rule = draw.choice(["dfa", "dfa", "backprop"])
        yield {
            "data": data,
            "layers": [draw.choice([1, 3, 17, 40, 150]) for _ in range(draw.randint(0, 5))],
            "activation": "tanh",
            "optimizer": "sgd",
            "rule": rule,
            "batch_size": draw.choice([5, 16, 50]),
            "epochs": 2,
            "micro_batches": draw.choice([1, 1, 2, 5]),
            "delay": draw.choice([0, 1, 3]) * (rule == "dfa"),
            "placement": draw.choice(["paper", "balanced"]),
            "transport": draw.choice(["auto", "messages"]),
        }


@pytest.mark.parametrize("ranks", [2, 3, 7, pytest.param(20, marks=pytest.mark.slow)])
def test_random_jobs_match_one_process_with_synchronous_sends(blobs, ranks):
    """Twenty ranks are enough to send the error down a tree."""
    configurations = list(drawn(ranks, 10 if ranks < 20 else 4, blobs))
    configurations[0] |= {"layers": [150, 40], "rule": "dfa", "transport": "messages"}
    for given, folder in zip(
        configurations, train_many(ranks, configurations, env={"DFA_SYNCHRONOUS_SENDS": "1"}), strict=True
    ):
        alone = tensors(train_here(**given | {"micro_batches": 1}))
        assert_identical(tensors(folder), alone) if given["rule"] == "dfa" else assert_close(
            tensors(folder), alone, 1e-4
        )


def test_wide_messages_threads_and_the_other_devices(blobs):
    base = {
        "data": blobs,
        "layers": [1500, 700],
        "epochs": 1,
        "batch_size": 64,
        "optimizer": "sgd",
        "activation": "tanh",
    }
    exact = [{"threads": 2}, {"threads": 2, "transport": "messages", "micro_batches": 2}]
    close = [
        {"device": "numpy"},
        {"kernels": "gpu", "layers": [40, 20]},
        {"rule": "backprop", "threads": 2, "micro_batches": 2},
    ]
    folders = train_many(3, [base | flags for flags in exact + close])
    for flags, folder in zip(exact + close, folders, strict=True):
        alone = tensors(train_here(**base | {key: flags[key] for key in flags.keys() & {"rule", "layers"}}))
        assert_identical(tensors(folder), alone) if flags in exact else assert_close(tensors(folder), alone, 1e-4)


def test_activations_may_travel_as_bf16(blobs):
    base = {"data": blobs, "layers": [70, 33], "epochs": 1, "activation": "tanh", "optimizer": "sgd"}
    jobs = [base | {"delay": 1}, base | {"rule": "backprop", "micro_batches": 2}]
    for flags, folder in zip(jobs, train_many(3, [flags | {"transport": "bf16"} for flags in jobs]), strict=True):
        rounded, exact = tensors(folder), tensors(train_here(**flags))
        assert_close(rounded, exact, 2e-2)
        assert np.abs(rounded["layers.1.weight"] - exact["layers.1.weight"]).max() > 1e-6


def test_a_rank_holds_only_its_share(blobs):
    given = {"data": blobs, "layers": [512] * 5, "epochs": 1}
    (whole,) = summary(train_here(**given))["rank_seconds"]
    shares = [rank["parameter_bytes"] for rank in summary(train_many(4, [given])[0])["rank_seconds"]]
    assert sum(shares) == pytest.approx(whole["parameter_bytes"], rel=0.01)
    assert max(shares) < 0.4 * whole["parameter_bytes"]


@pytest.mark.parametrize("transport", ["auto", "messages"])
def test_a_trace_shows_each_rank_and_changes_nothing(blobs, transport):
    given = {"data": blobs, "epochs": 2, "delay": 1, "transport": transport}
    (folder,) = train_many(3, [given | {"trace": 4}])
    spans = [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {event["tid"] for event in spans} == {0, 1, 2}
    assert {event["cat"] for event in spans} == {"forward", "score", "update", "communication", "waiting"}
    assert np.min([event["dur"] for event in spans]) >= 0
    assert_identical(tensors(folder), tensors(train_here(**given)))
