"""The CPU's plans for many threads: checked for races without running them, and run on real teams."""

import json
import runpy

import numpy as np
import pytest
import races
from blocking import SMALL_CACHES, save_samples, use_profile
from helpers import ROOT, assert_identical, python, tensors, train_here
from hypothesis import given, settings
from hypothesis import strategies as st

from dfa.bench import plans
from dfa.bench.workloads import STANDARD
from dfa.devices.opencl import records, runtime
from dfa.devices.opencl.cpu import CpuDevice
from dfa.devices.opencl.cpu_team import Team
from dfa.engine.learning import Learning
from dfa.engine.sweep import Job
from dfa.engine.worker import Worker
from dfa.formulas.traced import Formulas
from dfa.network.layers import build_network
from dfa.parallel.placement import place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World

runpy.run_path(ROOT / "tests/own_blocks.py")


def table_of(worker, threads):
    (sweep,), planner = worker.sweeps, worker.device.planner
    return planner.table(planner.plan([op for task in sweep.schedule.tasks[0] for op in sweep.ops[task]], threads))


def check(worker, table, grain=1):
    device = worker.device
    races.check(
        table, device._encoder.tables.joined(), len(device.host), device.formulas.states, device.shape.width, grain
    )


def worker_for(words, batch, threads, rule="dfa", blank_pixels=False, **schedule):
    network = build_network((8, 6, 3) if words[0] == "conv33x3" else (6, 4, 3), words, 5, ["relu"])
    formulas = Formulas(
        activations=[network.layers[0].formula] if str(words[0]).isdecimal() else [], images=True, for_tensors=True
    )
    device = CpuDevice(runtime.find_devices()[0], formulas, "float32", threads, only_plans=True)
    learning = Learning([0.1] * len(network.layers), dropout=0.1)
    job = Job(Schedule(network, place(network, 1), batch, rule, **schedule), 9 * batch, learning)
    job = job._replace(late_offsets=np.ones(network.inputs) if blank_pixels else None)
    return Worker(World(), device, [job], np.ones((2, network.inputs)))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    first=st.sampled_from(
        [[], [], [], ["conv13x3", "pool2", "conv5x3", "conv9x3", "pool2"], ["tokens6x8", "attention2"], ["twoconv5"]]
        + [["transformer96h6"], ["resconv9x3+batchnorm", "avgpool2"], ["conv33x3", "conv20x3", "resconv35x3"]]
    ),
    hidden=st.lists(st.sampled_from([9, 50, 100, 240, 400, "residual70", "res70"]), min_size=1, max_size=3),
    batch=st.sampled_from([1, 7, 32, 70]),
    threads=st.integers(1, 64),
    present=st.floats(0.3, 1) | st.just(1),
    rule=st.sampled_from(["dfa", "dfa", "dkp", "backprop", "local"]),
    micro_batches=st.integers(1, 2),
    delay=st.integers(0, 2),
    blank_pixels=st.booleans(),
    small_caches=st.booleans(),
)
def test_no_plan_has_a_race(
    first, hidden, batch, threads, present, rule, micro_batches, delay, blank_pixels, small_caches
):
    if first:  # such samples are many rows each, and the check follows every number
        batch, threads = min(batch, 7), min(threads, 24)
    schedule = {"micro_batches": min(batch, micro_batches), "delay": 0 if rule == "backprop" else delay}
    with pytest.MonkeyPatch.context() as patch:
        use_profile(patch, **SMALL_CACHES if small_caches else {})
        worker = worker_for([*first, *hidden], batch, threads, rule, blank_pixels, **schedule)
        check(worker, table_of(worker, max(1, round(present * threads))))


@pytest.mark.slow
@pytest.mark.parametrize("threads", range(1, 65))
def test_no_race_on_any_number_of_threads(threads):
    worker = worker_for([400, 240, 50], 64, threads)
    check(worker, table_of(worker, threads))


def test_the_check_notices_a_missing_wait():
    worker = worker_for([400, 240], 32, 4)
    table = table_of(worker, 4)
    for index in [index for index, entry in enumerate(table) if isinstance(entry.record, records.Wait)][:3]:
        careless = records.Entry(table[index].record._replace(threads=0))
        with pytest.raises(AssertionError, match="races with"):
            check(worker, [*table[:index], careless, *table[index + 1 :]])


@pytest.mark.slow
@pytest.mark.parametrize("workload", STANDARD[3:], ids=str)
def test_large_workloads_keep_many_threads_busy(monkeypatch, workload):
    """By the planner's estimates, for AVX-512."""
    monkeypatch.setenv("DFA_VECTOR_BYTES", "64")
    use_profile(monkeypatch)
    alone = plans.planned(workload, 1)[1].cycles_a_tick()
    for threads, least in (16, 14), (64, 45):
        assert alone / plans.planned(workload, threads)[1].cycles_a_tick() >= least


@pytest.mark.parametrize(
    "threads", [3, pytest.param(7, marks=pytest.mark.slow), pytest.param(16, marks=pytest.mark.slow)]
)
def test_real_teams_give_the_bits_of_one_thread(threads):
    flags = save_samples(200, (12, 12, 4), 0.2) | {"batch_size": 64, "epochs": 1}
    runs = [
        flags | {"layers": [500, 240, 240]},
        flags | {"layers": [500, 240], "rule": "backprop", "micro_batches": 2, "dropout": 0.1},
        flags | {"layers": [64] * 9, "delay": 2},
        flags | {"layers": "conv36x3,pool2,conv40x3,pool2,100", "rule": "backprop"},
        flags | {"layers": "resconv8x3s2+batchnorm,transformer48h6,res60", "batch_size": 4, "steps": 6, "epochs": None},
    ]
    teams = [
        run | {"threads": threads, "device": "opencl:cpu", "out": f"team{index}"} for index, run in enumerate(runs)
    ]
    done = python("-c", WHOLE_TEAMS, json.dumps(teams), env={"POCL_CPU_MAX_CU_COUNT": str(threads)})
    assert done.returncode == 0, done.stderr
    assert threads in json.loads(done.stdout)
    for run, team in zip(runs, teams, strict=True):
        assert_identical(tensors(team["out"]), tensors(train_here(**run, threads=1)))


WHOLE_TEAMS = """
import json, sys, dfa
from dfa.devices.opencl import cpu, cpu_team
cpu_team.Team.adapt = lambda *_: None
launch, answered = cpu.CpuDevice._launch, set()
def counting(device, *arguments):
    launch(device, *arguments)
    answered.add(int(device._counters["count"][1]))
cpu.CpuDevice._launch = counting
for run in json.loads(sys.argv[1]):
    dfa.fit(**run)
print(sorted(answered))
"""


def test_a_large_team_does_not_shrink_for_a_part_of_one_core():
    team = Team(64)
    for _ in range(5):
        team.adapt(63.4, 0.1, stalled=0.02)
    assert team.size == 64
