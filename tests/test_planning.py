"""The forecast and the advice, on clocks and task times that the tests supply."""

from itertools import chain, repeat

import pytest
from helpers import assert_close, refuse, succeed, tensors, train_here

from dfa.config.sources import resolve
from dfa.parallel.schedule import Task
from dfa.parallel.simulator import Wire
from dfa.planning import timing
from dfa.planning.advice import best_plan, candidates
from dfa.planning.forecast import Forecaster, Hosts, Plan


@pytest.mark.parametrize("slow_launches", [0, 4, 10])
def test_slow_first_launches_do_not_hide_small_tasks(monkeypatch, slow_launches):
    spent, launches = [], chain([300e-6] * slow_launches, repeat(40e-6))

    def program(first_tick, end_tick, first_step, end_step):
        spent.append(next(launches) + 2e-6 * (end_tick - first_tick))

    monkeypatch.setattr(timing, "perf_counter", lambda: sum(spent))
    assert timing.typical_seconds([program], [[Task("score", None, range(1))]]) == [pytest.approx(2e-6)]


@pytest.fixture
def forecaster(monkeypatch):
    """Four equal layers, each of which takes a tenth of a second forward and as long to update."""

    def counted(device, schedule, outline, rank):
        def seconds(task):
            works = task.kind in ("forward", "update") and task.piece.layer < 4
            return 0.1 * len(schedule.rows(task.micros)) / 64 * task.piece.width / 512 if works else 1e-9

        return {task: seconds(task) for task in schedule.tasks[rank]}

    monkeypatch.setattr(timing, "time_tasks", counted)
    monkeypatch.setattr(timing, "crowding_seconds_a_byte", lambda *_: 0)
    return Forecaster(resolve({"layers": "4x512", "batch_size": 64, "threads": 1}))


def test_ranks_that_share_cores_share_their_time(forecaster):
    plan = Plan(4, replicas=4)
    steps = [forecaster.forecast(plan, Hosts(4, cores)).step for cores in (4, 2, 1)]
    assert steps == pytest.approx([0.2, 0.4, 0.8], rel=0.02)


def test_bf16_halves_the_time_on_a_link_that_limits_the_step(forecaster):
    plan, slow = Plan(2, "local", placement="layers"), Hosts(1, 1, Wire(0, 1e4))
    whole, half = (forecaster.forecast(plan._replace(transport=name), slow).step for name in ("auto", "bf16"))
    assert (whole, half) == pytest.approx((64 * 528 * 4 / 1e4, 64 * 528 * 2 / 1e4), rel=0.1)


def test_replicas_are_advised_on_a_fast_link_and_layers_on_a_slow_one(forecaster):
    def advice(bandwidth):
        hosts = Hosts(1, 1, Wire(0, bandwidth))
        return best_plan(forecaster, candidates(forecaster, Plan(4), hosts, stale=False), hosts)[0]

    assert advice(1e12).replicas == 4
    assert (advice(3e6).replicas, advice(3e6).delay) == (1, 0)
    assert advice(3e6).micro_batches > 1
    for stale in False, True:
        assert any(plan.delay for plan in candidates(forecaster, Plan(4), Hosts(4, 4), stale)) == stale


def test_a_run_takes_the_advice_and_learns_the_same(blobs):
    flags = {"data": blobs, "epochs": 1, "activation": "tanh", "optimizer": "sgd"}
    words = [f"--{name}={value}" for name, value in flags.items()]
    assert "advice " in succeed("dfa.train", *words, "--advise", "--out", "run", ranks=2)
    assert_close(tensors("run"), tensors(train_here(**flags)), 1e-4)


def test_advice_keeps_the_flags_that_were_given(blobs):
    assert "--replicas 2" in succeed("dfa.train", "--data", blobs, "--plan", 2, "--replicas", 2, "--advise")


def test_a_plan_states_its_assumptions(blobs):
    printed = succeed("dfa.train", "--data", blobs, "--plan", 4, "--hosts", "2,8", "--link", "5,3.1")
    assert "assuming 2 ranks and 8 cores a host" in printed
    assert "5 µs and 3.1 GB/s between hosts" in printed
    assert "--link needs a latency" in refuse("dfa.train", "--plan", 4, "--link", "5")
    assert "--hosts needs a number" in refuse("dfa.train", "--plan", 4, "--hosts", "0")
    assert "need --plan" in refuse("dfa.train", "--hosts", "2")
