"""For tests of how the CPU cuts up its matmuls."""

import numpy as np

from dfa.devices import profile

SMALL_CACHES = {"cached_weights": 0, "work_a_thread": 2000, "depth_block": 96, "left_block": 4096, "batch_block": 24}


def use_profile(patch, **constants):
    patch.setattr(profile, "this_machine", lambda: profile.Profile(**constants))


def save_samples(rows, inputs, filled, outputs=3):
    random = np.random.default_rng(0)
    shape = np.append(rows, inputs)
    x = random.integers(1, 256, shape, np.uint8) * (random.random(shape) < filled)
    np.savez("data.npz", x_train=x, y_train=np.arange(rows) % outputs)
    return {"data": "data.npz", "epochs": 2, "validation": 0}
