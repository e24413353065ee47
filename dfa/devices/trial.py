"""A first piece of work for a device, which shows whether its runtime can be trusted."""

import numpy as np

from dfa.devices.base import Device
from dfa.devices.memory import Arena
from dfa.devices.ops import Matmul
from dfa.errors import DfaError


def try_matmul(device: Device) -> None:
    """Multiplies two small matrices with the real kernels."""
    arena = Arena()
    a, b, out = arena.tensor(5, [7]), arena.panelled(7, device.panels(7, 9, 5)), arena.tensor(5, [9])
    device.allocate(arena)
    left, right = np.arange(35).reshape(5, 7), np.arange(63).reshape(7, 9)
    device.write(a, left)
    device.write(b, right)
    device.bind([Matmul(out, a, b)], 5)(0, 1, 0, 1)
    if not np.array_equal(device.read(out), left @ right):
        raise DfaError(f"{device.name} multiplies wrongly")
