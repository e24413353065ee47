"""Runs every kernel on ragged shapes, small enough for Oclgrind, and checks the results against NumPy's."""

import sys

import numpy as np

from dfa.devices.numpy_device import NumpyDevice
from dfa.devices.opencl.cpu import CpuDevice
from dfa.devices.opencl.gpu import GpuDevice
from dfa.devices.opencl.gpu_tiles import Gpu
from dfa.devices.opencl.runtime import find_devices
from dfa.engine.learning import Learning
from dfa.engine.sweep import Job
from dfa.engine.worker import Worker
from dfa.formulas.traced import Formulas
from dfa.network import Network
from dfa.network.initial import Draws
from dfa.network.layers import build_network
from dfa.parallel.placement import place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World


def trained(device, network, rule):
    batch, rows = (18, 21) if sys.argv[1] == "sparse" else (6, 9)
    jobs = [
        Job(
            Schedule(network, place(network, 1), batch, rule, 2),
            rows,
            Learning([0.01] * len(network.layers), dropout=0.2, rounded=[1] * device.rounds),
        )
    ]
    jobs.append(Job.forward(network, jobs[0].schedule.placement, rows, scored=False))
    late = None if network.layers[0].input_frame else np.full(network.inputs, -0.5)
    jobs = [job._replace(late_offsets=late) for job in jobs]
    worker = Worker(World(), device, jobs, np.array([[1 / 255], [-0.5]]).repeat(network.inputs, 1))
    for name in worker.tensor_names:
        worker.draw(name, Draws(network, 0, 1, 0, 1))
    inputs = np.random.default_rng(0).integers(0, 255, (rows, network.inputs), np.uint8)
    inputs[inputs > 50] = 0
    order = np.arange(rows, dtype=np.int32)
    worker.sweeps[0].set_rates(0, np.ones(2))
    worker.sweeps[0].run_all(inputs, (order[:, None] % 3).astype(np.float32), order)
    return worker.sweeps[1].run_all(inputs, None, order)


found, formulas = find_devices()[0], Formulas("cross-entropy", "adam")
print(found.name)
dense = Network.dense(35, [18], 3, ["tanh"])
if sys.argv[1] == "sparse":
    cases = [(CpuDevice(found, formulas, "float32", 1), Network.dense(70, [35], 3, ["tanh"]), "dfa")]
elif sys.argv[1] == "bf16":
    cases = [(CpuDevice(found, formulas, "bf16", 1), Network.dense(5, [19, 7], 3, ["tanh"]), "backprop")]
elif sys.argv[1] == "attention":
    cases = [
        (CpuDevice(found, formulas, "float32", 1), build_network((3, 4), ["transformer4h2"], 3, ["tanh"]), "local")
    ]
elif sys.argv[1] == "gpu-blocks":
    network = build_network((3, 4), ["transformer6h2"], 3, ["tanh"])
    cases = [(GpuDevice(found, formulas, "float32", Gpu(2, 32, 1000)), network, "dfa")]
elif sys.argv[1] == "winograd":
    cases = [(CpuDevice(found, formulas, "float32", 1), build_network((8, 6, 9), ["conv3x3"], 3, ["tanh"]), "dfa")]
elif sys.argv[1] == "cpu":
    cases = [(CpuDevice(found, formulas, "float32", 1), dense, rule) for rule in ("dfa", "backprop")]
    cases.append((cases[0][0], build_network((4, 5, 4), ["conv2x3", "pool2"], 3, ["tanh"]), "dfa"))
    cases.append((cases[0][0], build_network((3, 5, 1), ["conv2x1", "conv2x3", "pool2"], 3, ["tanh"]), "backprop"))
else:
    cases = [(GpuDevice(found, formulas, "float32", Gpu(132, 64, 1000)), dense, "backprop")]
    cases.append((GpuDevice(found, formulas, "float32", Gpu(2, 64, 1000)), dense, "dfa"))
if sys.argv[1] not in ("bf16", "attention", "winograd", "gpu-blocks"):
    cases.append((cases[0][0], build_network((5, 7, 1), ["conv3x3", "pool2", "conv2x3s2", 4], 3, ["tanh"]), "backprop"))
for device, network, rule in cases:
    expected = trained(NumpyDevice(formulas, "bf16" if device.rounds else "float32", 1), network, rule)
    np.testing.assert_allclose(trained(device, network, rule), expected, atol=1e-4)
