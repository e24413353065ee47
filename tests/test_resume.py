"""Runs survive kills, signals and full disks."""

import functools
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import assert_identical, finish, refuse, start, succeed, summary, tensors, train_here, train_many
from safetensors.numpy import load_file

import dfa
from dfa.errors import DfaError
from dfa.runs.folder import RunFolder

LONG = {"layers": "300,200,100", "epochs": 14, "dropout": 0.1}


def flags(given):
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]


def checkpoints():
    return sorted(path.name for path in Path("run").glob("checkpoints/0*"))


def until(condition, job):
    deadline = time.monotonic() + 60
    while not condition() and job.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def ranks_of(job):
    processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    return [process for process in processes if "python" in process.name()]


def kill_and_resume(given, kills):
    """Checkpoints follow each other without a pause, and every other kill waits for a save to be under way."""
    draw, replicas = random.Random(0), given.get("replicas", 1)
    expected = train_many(replicas, [given])[0] if replicas > 1 else train_here(**given)
    for kill in range(kills):
        before, words = (
            checkpoints(),
            ["--resume=run"] if kill else [*flags(given), "--out=run", "--checkpoint-seconds=0"],
        )
        job = start("-m", "dfa.train", *words, ranks=replicas * draw.choice([1, 2, 3, 5]))
        until(lambda before=before: checkpoints() != before, job)
        victim = draw.choice(ranks_of(job))
        time.sleep(draw.uniform(0, 0.05))
        until(lambda kill=kill: kill % 2 or any(Path("run").glob("checkpoints/.partial/*")), job)
        victim.kill()
        assert finish(job, timeout=10).returncode != 0
    succeed("dfa.train", "--resume=run", "--checkpoint-seconds=60", ranks=2)
    assert_identical(tensors("run"), tensors(expected))
    assert_identical(load_file("run/best.safetensors"), load_file(expected / "best.safetensors"))
    for row, wanted in zip(RunFolder(Path("run")).metrics(), RunFolder(expected).metrics(), strict=True):
        assert row | {"train_seconds": 0} == pytest.approx(wanted | {"train_seconds": 0})
    assert len(checkpoints()) == 2


@pytest.mark.parametrize("delay", [0, 1])
def test_kills_at_random_moments(delay):
    kill_and_resume(LONG | {"delay": delay}, 3)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "messages"])
def test_kills_in_any_replica(transport):
    kill_and_resume(LONG | {"replicas": 2, "delay": 1, "epochs": 8, "transport": transport}, 4)


@pytest.mark.system
@pytest.mark.parametrize("delay", [0, 1])
def test_twenty_kills(delay):
    kill_and_resume(LONG | {"delay": delay, "epochs": 80}, 20)


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGINT, 3), (signal.SIGTERM, 3)])
def test_a_signal_stops_with_a_checkpoint_and_the_folder_is_locked_until_then(number, ranks):
    job = start("-m", "dfa.train", "--epochs=100000", "--out=run", ranks=ranks)
    until(Path("run/metrics.csv").exists, job)
    with pytest.raises(DfaError, match="another job is writing"):
        dfa.fit(resume="run")
    job.send_signal(number)
    assert "stopped with a checkpoint" in finish(job, timeout=10).stdout
    assert summary("run")["status"] == "stopped"
    assert checkpoints()


def test_a_time_budget_stops_mid_epoch():
    train_here(epochs=2, max_seconds=1e-9, out="run")
    assert (summary("run")["epochs"], summary("run")["steps"]) == (0, 4)
    assert_identical(dfa.fit(resume="run").tensors, tensors(train_here(epochs=2)))


def test_a_finished_run_is_extended_and_other_changes_are_refused(blobs):
    given = {"data": blobs, "lr_schedule": "constant", "rule": "dkp"}
    train_here(**given, epochs=2, out="run")
    for changes, cause in [
        ({"lr": 1}, "keeps its --lr"),
        ({"epochs": 1}, "already trained"),
        ({"data": "mnist14 "}, "no such file"),
    ]:
        with pytest.raises(DfaError, match=cause):
            dfa.fit(resume="run", **changes)
    assert "not the same" in refuse("dfa.train", "--resume=run", "--data=mnist14")
    model = dfa.fit(resume="run", epochs=5)
    assert [row["epoch"] for row in model.metrics] == [1, 2, 3, 4, 5]
    assert_identical(model.tensors, tensors(train_here(**given, epochs=5)))


def test_one_changed_pixel_is_noticed():
    images, labels = np.random.default_rng(0).integers(0, 256, (5000, 30), np.uint8), np.arange(5000) % 3
    dfa.fit(images, labels, epochs=1, layers=[4], scale="none", lr=1e-5, out="run")
    images[4001, 7] ^= 1
    with pytest.raises(DfaError, match="not the same"):
        dfa.fit(images, labels, resume="run", epochs=2)


def test_early_stopping_keeps_the_best_model(blobs):
    folder = train_here(data=blobs, patience=3, epochs=500, lr=0.05, lr_schedule="constant")
    assert summary(folder)["epochs"] == summary(folder)["best_epoch"] + 3
    assert_identical(tensors(folder), load_file(folder / "best.safetensors"))


def test_a_write_that_fails_is_loud_and_leaves_the_last_checkpoint_whole():
    train_here(epochs=1, lr_schedule="constant", device="numpy", out="run")
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (200_000,) * 2)
    assert "shard-0.safetensors: File too large" in refuse("dfa.train", "--resume=run", "--epochs=2", preexec_fn=cap)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["000001"]
    assert_identical(
        dfa.fit(resume="run").tensors, tensors(train_here(epochs=2, lr_schedule="constant", device="numpy"))
    )
