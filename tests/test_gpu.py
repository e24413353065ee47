"""The GPU's plans and kernels, as a large GPU would get them. The kernels run on whatever OpenCL has here."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import refuse
from hypothesis import given, settings
from hypothesis import strategies as st

from dfa.bench.workloads import CONVOLUTIONAL, STANDARD
from dfa.config.settings import Settings
from dfa.devices import choose
from dfa.devices.numpy_device import NumpyDevice
from dfa.devices.opencl import gpu_plan, runtime
from dfa.devices.opencl.encoder import Encoder
from dfa.devices.opencl.gpu import GpuDevice
from dfa.devices.opencl.gpu_attention import attention_works, largest_head
from dfa.devices.opencl.gpu_costs import job_time
from dfa.devices.opencl.gpu_plan import Planner
from dfa.devices.opencl.gpu_routines import MatmulRoutine
from dfa.devices.opencl.gpu_tiles import Gpu, Method
from dfa.devices.opencl.gpu_warpgroups import WarpgroupRoutine
from dfa.devices.opencl.records import Attention, Operand
from dfa.devices.opencl.source import KERNELS
from dfa.engine.learning import Learning
from dfa.engine.sweep import Job
from dfa.engine.worker import Worker
from dfa.errors import DfaError
from dfa.formulas.traced import Formulas
from dfa.network.initial import Draws
from dfa.network.layers import build_network
from dfa.parallel.placement import place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World
from dfa.rules import RULES

LARGE = Gpu(132)
NARROW = LARGE._replace(group=128)  # which a CPU has the stack for
STEPS = 3


def prepared(device, network, batch, rule, **schedule):
    """A worker, its sweep, and the operations of a tick. The last batch is short."""
    rows, layers = STEPS * batch - batch // 2, range(len(network.layers))
    learning = Learning([0.05] * len(layers), dropout=0.1, rounded=layers if device.rounds else ())
    job = Job(Schedule(network, place(network, 1), batch, rule, **schedule), rows, learning)
    worker = Worker(World(), device, [job], np.array([[1 / 255], [-0.5]]).repeat(network.inputs, 1))
    for name in worker.tensor_names:
        worker.draw(name, Draws(network, 0, 1, 0, 1))
    (sweep,), order = worker.sweeps, np.arange(rows, dtype=np.int32)
    inputs = np.random.default_rng(0).integers(0, 256, (rows, network.inputs), np.uint8)
    sweep.begin(inputs, (order[:, None] % network.outputs).astype(device.dtype), order)
    sweep.set_rates(0, np.ones(STEPS))
    return worker, sweep, [op for task in sweep.schedule.tasks[0] for op in sweep.ops[task]]


def weights(worker):
    views = [tensor.values for own in worker.parameters.values() for tensor in own.tensors.values()]
    return np.concatenate([worker.device.read(view).ravel() for view in views])


def changes(device, *arguments):
    worker, sweep, _ = prepared(device, *arguments)
    before = weights(worker)
    sweep.run(range(STEPS))
    return weights(worker) - before


def plan_for(gpu, device, todo):
    return Planner(gpu, Encoder(device.formulas, device.dtype)).plan(todo)


def gpu_kernels(formulas, precision="float32", gpu=NARROW):
    return GpuDevice(max(runtime.find_devices(), key=lambda d: d.max_compute_units), formulas, precision, gpu)


@settings(max_examples=30)
@given(
    convolutions=st.sampled_from([[], [], ["conv4x3", "pool2", "conv3x3"]]),
    hidden=st.lists(st.sampled_from([3, 40, 700]), max_size=3),
    batch=st.sampled_from([1, 9, 300]),
    rule=st.sampled_from(list(RULES)),
    micro_batches=st.integers(1, 3),
    delay=st.integers(0, 2),
    shuffler=st.randoms(),
)
def test_the_work_of_a_stage_may_run_in_any_order(convolutions, hidden, batch, rule, micro_batches, delay, shuffler):
    network = build_network((6, 6, 2), [*convolutions, *hidden], 5, ["tanh"])
    schedule = {"micro_batches": micro_batches, "delay": delay if RULES[rule].route == "direct" else 0}
    device = NumpyDevice(Formulas(optimizer="momentum", signal=RULES[rule].signal), "float32", 1)
    worker, sweep, _ = prepared(device, network, batch, rule, **schedule)
    sweep.run(range(STEPS))
    expected = weights(worker)

    worker, sweep, todo = prepared(device, network, batch, rule, **schedule)
    reordered = []
    for stage in plan_for(LARGE, device, todo).stages:
        for work in shuffler.sample(stage, len(stage)):
            unordered = [[]]  # links of a chain, between its waits
            for call in work.calls:
                if call.waits:
                    unordered.append([])
                leaves_parts = isinstance(call.routine, MatmulRoutine) and call.routine.tile.parts > 1
                if not call.job_offset and not leaves_parts:
                    unordered[-1].append([replace(node.op, lag=node.op.lag - node.ahead) for node in call.nodes])
            reordered += [op for links in unordered for ops in shuffler.sample(links, len(links)) for op in ops]
    assert len(reordered) == len(todo)
    device.bind(reordered, batch)(-1, STEPS + 4, 0, STEPS)
    np.testing.assert_array_equal(weights(worker), expected)


@pytest.fixture
def odd_tiles(monkeypatch):
    """Makes the planner's estimates wrong at random, so that it tries tiles of every kind."""

    def forget():
        gpu_plan._options.cache_clear()
        gpu_plan._row_option.cache_clear()
        gpu_plan._adding_option.cache_clear()

    def seed(number):
        def noisy(tile, *others):
            return job_time(tile, *others) * random.Random(f"{number} {tile}").uniform(0.1, 2)

        monkeypatch.setattr(gpu_plan, "job_time", noisy)
        forget()

    yield seed
    forget()


@pytest.mark.parametrize(
    ("shape", "layers", "batch", "rule", "precision"),
    [
        ((70,), [45, 130], 37, "dfa", "float32"),
        ((1301,), [18, 1100], 5, "backprop", "float32"),
        ((9,), [21], 1500, "dkp", "float64"),
        ((130,), [141], 40, "backprop", "bf16"),
        ((12, 11, 3), ["conv8x3", "pool2", "conv5x3s2", 9], 20, "backprop", "float32"),
    ],
)
@pytest.mark.slow
def test_any_tiles_give_numpys_step(odd_tiles, shape, layers, batch, rule, precision):
    odd_tiles(batch)
    formulas, work = Formulas(optimizer="momentum"), (build_network(shape, layers, 37, ["tanh"]), batch, rule)
    gpu = NARROW._replace(number_bytes=8, room=LARGE.room // 2) if precision == "float64" else NARROW
    expected = changes(NumpyDevice(formulas, precision, 1), *work)
    error = changes(gpu_kernels(formulas, precision, gpu), *work) - expected
    tolerance = {"float32": 1e-4, "float64": 1e-12, "bf16": 5e-4}[precision]
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "layers", "batch", "rule"),
    [
        ((37, 6), ["transformer18h2"], 3, "dfa"),
        ((9, 8, 2), ["resconv5x3", "avgpool"], 21, "dfa"),
        ((11,), ["600+norm"], 5, "dfa"),
    ],
)
@pytest.mark.slow
def test_blocks_give_numpys_step(shape, layers, batch, rule):
    formulas, work = Formulas(optimizer="momentum"), (build_network(shape, layers, 4, ["tanh"]), batch, rule)
    expected = changes(NumpyDevice(formulas, "float32", 1), *work)
    error = changes(gpu_kernels(formulas, gpu=Gpu(7, 32)), *work) - expected
    assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(("rule", "micro_batches"), [("dfa", 1), ("backprop", 2)])
@pytest.mark.slow
def test_copies_in_bf16_stay_in_step(monkeypatch, rule, micro_batches):
    """The host changes the weights between two launches, and dropout rewrites what a matmul has copied."""
    monkeypatch.setattr(gpu_plan, "_time_by_warpgroups", lambda *_: 0)
    formulas, network = Formulas(optimizer="momentum"), build_network((70,), [261, 66], 5, ["tanh"])
    gpu, results = Gpu(2, 128, warpgroups=True), []
    for device in NumpyDevice(formulas, "bf16", 1), gpu_kernels(formulas, "bf16", gpu):
        worker, sweep, todo = prepared(device, network, 140, rule, micro_batches=micro_batches)
        sweep.run(range(1))
        worker.draw("weight", Draws(network, 1, 1, 0, 1))
        before = weights(worker)
        sweep.run(range(1, STEPS))
        results.append(weights(worker) - before)
    assert any(isinstance(call.routine, WarpgroupRoutine) for call in device.plan(todo).calls)
    assert np.linalg.norm(results[1] - results[0]) < 1e-3 * np.linalg.norm(results[0])


@pytest.mark.slow
def test_a_launch_for_each_stage_gives_the_same_bits_as_staying():
    """The staying kernel invites 132 work-groups here, of which only as many as there are cores can run at once."""
    formulas, work = Formulas(), (build_network((50,), [60], 4, ["relu"]), 33, "dfa")
    staying, leaving = gpu_kernels(formulas), gpu_kernels(formulas)
    assert staying.resident
    leaving.resident = False
    np.testing.assert_array_equal(changes(staying, *work), changes(leaving, *work))


@pytest.mark.parametrize("workload", [*STANDARD, CONVOLUTIONAL], ids=str)
def test_large_stages_fill_a_large_gpu(workload):
    device = NumpyDevice(Formulas(optimizer=workload.optimizer), "float32", 1)
    plan = plan_for(LARGE, device, prepared(device, workload.network, workload.batch, "dfa")[2])
    for stage in plan.stages:
        routines = [call.routine for work in stage for call in work.calls if isinstance(call.routine, MatmulRoutine)]
        assert all(each.tile.room(each.product, LARGE) <= LARGE.room for each in routines)
        products = [each.product for each in routines if each.tile.method != Method.ADD_PARTS]
        if any(product.rows * product.columns * product.depth > 1e7 for product in products):
            assert sum(work.jobs for work in stage) >= 0.75 * LARGE.units


def test_the_papers_step_has_two_barriers():
    device = NumpyDevice(Formulas(optimizer="sgd"), "float32", 1)
    for rule in "dfa", "backprop":
        assert len(plan_for(LARGE, device, prepared(device, STANDARD[0].network, 32, rule)[2]).stages) == 2


def test_no_gpu_kernel_has_a_macro_that_nvidias_driver_535_refuses():
    for path in KERNELS.glob("*.cl"):
        assert path.name.startswith("cpu") or "__VA_ARGS__" not in path.read_text(encoding="utf-8"), path.name


@given(st.sampled_from([2044, 3068]), st.sampled_from([4, 8]), st.integers(0, 200), st.integers(1, 3000))
def test_every_head_that_a_gpu_accepts_fits_its_local_memory(room, number_bytes, less, positions):
    gpu = LARGE._replace(room=room * 4 // number_bytes, number_bytes=number_bytes)
    size, operand = max(1, largest_head(gpu) - less), Operand(0, 1024, 1)
    assert largest_head(gpu) >= 44
    for cotangent in Operand(), operand:
        record = Attention(2, positions, size, size, 0, 1, True, operand, operand, cotangent)
        assert all(work.calls[0].routine.room(gpu) <= gpu.room for work in attention_works(None, record, 0, gpu))


@pytest.mark.parametrize("units", [114, 132])
def test_the_trial_runs_each_warpgroup_instruction(units):
    class Planning(NumpyDevice):
        def bind(self, todo, batch):
            routines = [call.routine for call in plan_for(gpu, self, todo).calls]
            wide = [routine for routine in routines if isinstance(routine, WarpgroupRoutine)]
            assert len({(each.across, each.product.a_along, each.product.b_along) for each in wide}) == 6
            return super().bind(todo, batch)

    gpu = Gpu(units, tensor_cores=True, warpgroups=True)
    choose.try_rounded_matmuls(Planning(Formulas(), "bf16", 1))


def test_warpgroups_are_given_up_if_their_trial_fails():
    class Wrong(NumpyDevice):
        gpu = LARGE._replace(tensor_cores=True, warpgroups=True)

        def bind(self, todo, batch):
            routines = {type(call.routine) for call in plan_for(self.gpu, self, todo).calls}
            return super().bind(todo[:-1] if is_broken and WarpgroupRoutine in routines else todo, batch)

    for is_broken in False, True:
        device, notes = Wrong(Formulas(), "bf16", 1), []
        choose._try_warpgroups(device, notes.append)
        assert (device.gpu.warpgroups, len(notes)) == (not is_broken, is_broken)


def test_ranks_take_cards_in_turn_and_flags_overrule_that():
    kinds = runtime.cl.device_type
    cpu, built_in, one, two = (
        SimpleNamespace(name=name, type=kinds.CPU if name == "cpu" else kinds.GPU, host_unified_memory=shared)
        for name, shared in [("cpu", True), ("built in", True), ("one", False), ("two", False)]
    )
    found = [cpu, built_in, one, two]
    assert [runtime.gpus_for(turn, found)[0] for turn in range(3)] == [one, two, one]
    assert runtime.gpus_for(1, found) == [two, one, built_in]
    assert [runtime.gpus_for(turn, found, [2, 0]) for turn in range(3)] == [[two], [built_in], [two]]
    with pytest.raises(DfaError, match="there is no GPU 3: this host has 3"):
        runtime.gpus_for(0, found, [3])


def test_what_cannot_run_is_refused():
    assert "there is no GPU 99" in refuse("dfa.train", "--gpus", 99)
    assert "too many layers" in refuse("dfa.train", "--kernels", "gpu", "--layers", "100x8")
    assert "cannot go with --device numpy" in refuse("dfa.train", "--gpus", 0, "--device", "numpy")


def test_auto_says_why_it_leaves_a_failing_gpu_for_the_cpu(monkeypatch):
    def fail(*_):
        raise DfaError("it cannot compile")

    card, notes, is_gpu = object(), [], runtime.is_gpu
    monkeypatch.setattr(runtime, "gpus_for", lambda *_: [card])
    monkeypatch.setattr(runtime, "is_gpu", lambda device: device is card or is_gpu(device))
    monkeypatch.setattr(GpuDevice, "__init__", fail)
    choose.open_device(World(), Settings(), Formulas(), choose.Demand(1e6, 1e9), notes.append)
    assert not notes  # a short run never asks for the GPU
    device = choose.open_device(World(), Settings(), Formulas(), choose.Demand(1e8, 1e13), notes.append)
    assert notes == [f"note     falling back to {device.name}: it cannot compile"]
    assert device.shares_memory
