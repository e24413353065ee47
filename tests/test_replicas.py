"""Copies of the pipeline that share each batch."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_identical, python, refuse, succeed, summary, tensors, train_here, train_many

SMOOTH = {"activation": "tanh", "optimizer": "momentum", "epochs": 2, "batch_size": 37, "layers": [70, 33]}
IMAGES = {"data": "images.npz", "batch_size": 12}
TEXT = {"data": "text.txt", "task": "language", "context": 6, "batch_size": 7, "epochs": 1}
EXACT = [
    {"dropout": 0.2, "diagnostics": True, "threads": 2},  # the first job sizes the process's pool
    {"delay": 2, "rule": "dkp", "threads": 2, "layers": [600, 300]},
    {"delay": 2, "micro_batches": 2, "transport": "messages", "layers": [40, 20, 30]},
    {"rule": "local", "clip": 0.05, "micro_batches": 3},
    {"rule": "frozen", "transport": "messages"},
    IMAGES | {"layers": "conv4x3,pool2,9", "flip": True, "crop": 1, "rule": "dkp"},
    TEXT | {"layers": "2xtransformer8h2", "dropout": 0.1, "bias": False},
]
CLOSE = [{"rule": "backprop", "micro_batches": 2}, {"feedback": "tracking"}, {"device": "numpy"}]


@pytest.fixture
def base(blobs):
    random = np.random.default_rng(0)
    np.savez("images.npz", x_train=random.integers(0, 256, (90, 6, 6, 2), np.uint8), y_train=np.arange(90) % 3)
    Path("text.txt").write_text("".join(random.choice(list("abcde "), 900)))
    return SMOOTH | {"data": blobs}


def column(folder, name, file="metrics.csv"):
    return [float(row[name]) for row in csv.DictReader((folder / file).read_text().splitlines())]


@pytest.mark.parametrize("replicas", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_replicas_match_one_process_and_give_the_same_bits_on_any_ranks(base, replicas):
    jobs = [base | flags | {"replicas": replicas} for flags in EXACT + CLOSE]
    few, many = (train_many(ranks * replicas, jobs, env={"DFA_SYNCHRONOUS_SENDS": "1"}) for ranks in (1, 3))
    for flags, one, other in zip(EXACT + CLOSE, few, many, strict=True):
        alone = train_here(**base | flags)
        for folder in one, other:
            assert_close(tensors(folder), tensors(alone), 1e-4)
            for name in "train_loss", "train_accuracy", "val_loss":
                assert column(folder, name) == pytest.approx(column(alone, name), rel=1e-4)
        if flags in EXACT:
            assert_identical(tensors(one), tensors(other))
    norms = [column(run, "weight_norm", "diagnostics.csv") for run in (many[0], train_here(**base | EXACT[0]))]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_replicas_stay_alike_when_their_gradients_travel_as_bf16(base):
    """Only the first replica is saved, so resuming would change the second if it had drifted."""
    flags = base | {"replicas": 2, "transport": "bf16", "lr_schedule": "constant"}
    whole, half = train_many(2, [flags, flags | {"epochs": 1}])
    succeed("dfa.train", "--resume", half, "--epochs", 2, ranks=2)
    assert_identical(tensors(half), tensors(whole))
    assert_close(tensors(whole), tensors(train_here(**base, lr_schedule="constant")), 2e-2)


def test_each_replica_normalises_its_share_as_a_micro_batch_would(base):
    flags = base | {"layers": "20+batchnorm,9", "batch_size": 24, "bias": False}
    (folder,) = train_many(2, [flags | {"replicas": 2}])
    assert_close(tensors(folder), tensors(train_here(**flags, micro_batches=2)), 1e-4)


def test_a_large_mapped_batch_is_shared_too():
    """It is read from its file a stretch at a time, and gathered within the matmuls."""
    Path("data").mkdir()
    np.save("data/x_train.npy", np.random.default_rng(0).normal(size=(700, 900)).astype(np.float32))
    np.save("data/y_train.npy", np.arange(700) % 4)
    flags = SMOOTH | {"data": "data", "batch_size": 201, "threads": 1}
    (folder,) = train_many(2, [flags | {"replicas": 2}])
    assert_close(tensors(folder), tensors(train_here(**flags)), 1e-4)


def test_a_callback_gets_the_whole_last_batch():
    script = """
import numpy as np, sys, dfa
x = np.random.default_rng(0).normal(size=(int(sys.argv[2]), 5))
def keep(epoch):
    np.save(f"{sys.argv[1]}.npy", epoch.deltas[0])
dfa.fit(x, np.arange(len(x)) % 2, epochs=1, validation=0, batch_size=9, replicas=int(sys.argv[1]), callback=keep)
"""
    for rows in 25, 20:  # the second replica has a part of the last batch, or none
        for replicas in 1, 2:
            done = python("-c", script, replicas, rows, ranks=replicas)
            assert done.returncode == 0, done.stderr
        np.testing.assert_allclose(np.load("2.npy"), np.load("1.npy"), atol=1e-6)


def test_a_run_resumes_on_other_ranks_to_the_bit(blobs):
    flags = "--data", blobs, "--replicas", 2, "--lr-schedule", "constant"
    succeed("dfa.train", *flags, "--epochs", 2, "--out", "whole", ranks=2)
    assert "replica 1, layers 0-3, helper" in succeed("dfa.train", *flags, "--epochs", 1, "--out", "run", ranks=2)
    assert "needs a multiple of 2 ranks" in refuse("dfa.train", "--resume", "run", "--epochs", 2, ranks=3)
    succeed("dfa.train", "--resume", "run", "--epochs", 2, ranks=4)
    assert_identical(tensors("run"), tensors("whole"))
    succeed("dfa.train", "--resume", "run", "--epochs", 3, "--replicas", 1)
    assert summary("run")["epochs"] == 3


def test_batches_that_cannot_be_shared_are_refused(blobs):
    flags = "--data", blobs, "--plan", 3, "--replicas", 3
    assert "cannot share a batch of 2" in refuse("dfa.train", *flags, "--batch-size", 2)
    assert "a multiple of --replicas" in refuse("dfa.train", *flags, "--layers", "9+batchnorm")
