"""What the CPU and GPU devices share: buffers, samples and the arguments of their kernels."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dfa.basics.arrays import Array
from dfa.devices.base import Device
from dfa.devices.memory import Arena
from dfa.devices.opencl.encoder import Encoder, Wants
from dfa.devices.opencl.kernel_cache import launch_first
from dfa.devices.opencl.offsets import Tables
from dfa.devices.opencl.runtime import cl, context_of, describe
from dfa.devices.opencl.source import program_source
from dfa.errors import DfaError
from dfa.formulas.traced import Formulas

_KEPT_ARRAYS = 4  # the inputs and targets of the training and test sets


def set_launch(kernel: cl.Kernel, packed: bytes) -> None:
    """`set_arg` finds the type by trial and error, which takes several times as long as a launch on PoCL."""
    kernel._set_arg_buf(5, packed)  # type: ignore[attr-defined]


class OpenclDevice(Device):
    def __init__(self, device: cl.Device, formulas: Formulas, precision: str) -> None:
        super().__init__(formulas, precision)
        self.name = f"opencl {describe(device)}"
        if self.dtype == np.float64 and "cl_khr_fp64" not in device.extensions:
            raise DfaError(f"{describe(device)} has no float64")
        self._device = device
        self._context = context_of(device)
        self._queue = cl.CommandQueue(self._context)
        self._encoder = Encoder(formulas, self.dtype)
        self._nothing = self._copy(np.zeros(64, np.int64))
        self._arena = self._inputs = self._targets = self._order = self._nothing
        self._pass = 0, 0, 0, False
        self.largest_buffer = device.max_mem_alloc_size
        self._fed: list[tuple[Array, cl.Buffer]] = []
        self._kernels: list[cl.Kernel] = []
        self._tables: cl.Buffer | None = None
        self._arguments_set = False

    def allocate(self, arena: Arena) -> None:
        self._check_size("this rank's share of the network", arena.size * self.dtype.itemsize)
        super().allocate(arena)
        self._encoder.tables = Tables()
        self._renew_tables()

    def feed(
        self, inputs: Array | None, targets: Array | None, order: NDArray[np.int32], first: int = 0, total: int = 0
    ) -> None:
        if total:  # a stretch's samples are never needed again
            self._fed.clear()
        self._inputs, self._targets = self._resident(inputs), self._resident(targets)
        self.fed, self._order = inputs, self._order_buffer(order)
        self._pass = first, total or len(order), first + len(order), inputs is not None and inputs.dtype == np.uint8
        self._arguments_set = False

    def forget_samples(self) -> None:
        self._fed.clear()
        super().forget_samples()

    def finish(self) -> None:
        self._queue.finish()

    def _source(self, text: str, wants: Wants, **defines: int) -> str:
        return program_source(text, {**defines, "DOUBLE": self.dtype == np.float64}, self.formulas, wants)

    def _build(self, source: str, first_launch: Callable[[cl.Kernel], None], *nvidia_options: str) -> None:
        """Hands the program's kernel, `run`, to `first_launch`."""

        def launch(program: cl.Program) -> None:
            self._kernels.append(cl.Kernel(program, "run"))
            self._arguments_set = False
            first_launch(self._kernels[-1])

        launch_first(self._context, source, launch, *nvidia_options)

    def _renew_tables(self) -> None:
        """For when the encoder's tables may have changed. The next launch uploads them."""
        self._tables, self._arguments_set = None, False

    def _set_arguments(self) -> None:
        if self._tables is None:
            self._tables = self._copy(self._encoder.tables.joined())
        for kernel in self._kernels:
            for index, buffer in enumerate([self._arena, self._tables, self._inputs, self._targets, self._order]):
                kernel.set_arg(index, buffer)
        self._arguments_set = True

    def _order_buffer(self, order: NDArray[np.int32]) -> cl.Buffer:
        return self._copy(order)

    def _resident(self, array: Array | None) -> cl.Buffer:
        """The device's buffer for some samples. They are uploaded at most once."""
        if array is None:
            return self._nothing
        for known, buffer in self._fed:
            if known is array:
                return buffer
        self._check_size("the data", array.nbytes)
        buffer = self._wrap(array, cl.mem_flags.READ_ONLY) if self.shares_memory else self._copy(array)
        self._fed = [(array, buffer), *self._fed[: _KEPT_ARRAYS - 1]]
        return buffer

    def _check_size(self, what: str, size: int) -> None:
        limit = self.largest_buffer
        if size > limit:
            raise DfaError(
                f"{what} needs {size / 2**30:.1f} GiB in one piece, and {describe(self._device)} allows "
                f"{limit / 2**30:.1f} GiB. Use more ranks for a large network, or --device numpy"
            )

    def _copy(self, array: Array) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    def _wrap(self, array: Array, access: int) -> cl.Buffer:
        return cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
