"""Measures the most that CPU cores can compute and move."""

from time import perf_counter

import numpy as np

from dfa.devices.opencl.runtime import build, cl, find_devices, is_gpu, is_inline, is_pocl, vector_bytes
from dfa.devices.opencl.source import kernel_text

_CHAINS = 12


class CoreLimits:
    def __init__(self, cores: int = 1) -> None:
        device = min(find_devices(), key=lambda device: (is_gpu(device), is_inline(device) != (cores == 1)))
        self._cores = cores
        self._width = vector_bytes(device) // 4
        self._chains = _CHAINS * (2 if self._width == 4 else 1)  # some NEON cores have four pipes
        defines = (
            f"#define DOUBLE 0\n#define WIDTH {self._width}\n#define CHAINS {self._chains}\n"
            f"#define NATIVE {is_pocl(device):d}\n"
        )
        self._queue = cl.CommandQueue(cl.Context([device]))
        program = build(self._queue.context, defines + kernel_text("common.cl", "limits.cl"))
        self._kernels = {name: cl.Kernel(program, name) for name in ("arithmetic", "traffic")}

    def flop_a_second(self) -> float:
        turns = 3_000_000 if self._cores == 1 else 30_000_000  # threads take milliseconds to spread out
        flop = 2 * turns * self._chains * self._width * self._cores
        return flop / self._best("arithmetic", 1024, np.int32(turns))

    def bytes_a_second(self, size: int) -> float:
        """For one core: read plus written, on an array of this many bytes."""
        numbers = max(1, size // 64) * 16
        turns = max(2, 20_000_000 // numbers)
        return 8 * numbers * turns / self._best("traffic", numbers, np.int32(turns), np.int64(numbers))

    def _best(self, name: str, numbers: int, *arguments: np.generic) -> float:
        data = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.full(numbers, 0.5, np.float32))
        kernel, times = self._kernels[name], []
        kernel.set_arg(0, data)
        for index, argument in enumerate(arguments, 1):
            kernel.set_arg(index, argument)
        for _ in range(5):
            began = perf_counter()
            cl.enqueue_nd_range_kernel(self._queue, kernel, (self._cores,), (1,)).wait()
            times.append(perf_counter() - began)
        return min(times)
