"""For tests of how the CPU cuts up its matmuls."""

import numpy as np

from dfa.devices.opencl import cpu_plan, cpu_threads
from dfa.engine import lowering

SMALL_CACHES = [
    (cpu_threads, "STAYS_IN_CACHE", 0),
    (cpu_threads, "WORTH_A_THREAD", 2000),
    (cpu_plan, "DEPTH_BLOCK", 96),
    (cpu_plan, "LEFT_BLOCK", 4096),
    (cpu_plan, "BATCH_BLOCK", 24),
    (lowering, "TALLEST", 24),
]


def save_samples(rows, inputs, filled, outputs=3):
    random = np.random.default_rng(0)
    shape = np.append(rows, inputs)
    x = random.integers(1, 256, shape, np.uint8) * (random.random(shape) < filled)
    np.savez("data.npz", x_train=x, y_train=np.arange(rows) % outputs)
    return {"data": "data.npz", "epochs": 2, "validation": 0}
