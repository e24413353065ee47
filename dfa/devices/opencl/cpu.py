"""The OpenCL device for CPUs: one kernel, working in the host's own memory."""

import platform
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.basics.parts import LINE
from dfa.devices import profile
from dfa.devices.base import Program, paged_zeros
from dfa.devices.memory import Arena, Panel
from dfa.devices.opencl.cpu_plan import Planner
from dfa.devices.opencl.cpu_shares import CpuShape
from dfa.devices.opencl.cpu_team import Team
from dfa.devices.opencl.device import OpenclDevice, set_launch
from dfa.devices.opencl.records import pack_launch
from dfa.devices.opencl.runtime import cl, is_pocl, vector_bytes
from dfa.devices.opencl.source import kernel_text
from dfa.devices.ops import COUNTER_INTS, RUN_GROUP, Op
from dfa.formulas.traced import Formulas
from dfa.network import Network


class CpuDevice(OpenclDevice):
    exact_slices = True
    skips_losers = True

    def __init__(self, device: cl.Device, formulas: Formulas, precision: str, threads: int) -> None:
        super().__init__(device, formulas, precision)
        self.threads = min(threads, device.max_compute_units)
        self._team = Team(self.threads)
        self._shape = CpuShape.of(vector_bytes(device), self.dtype.itemsize, self.threads, profile.this_machine())
        self._team_lines = paged_zeros((2 + self.threads) * COUNTER_INTS, np.int32)
        self.skips_zeros = self._shape.skips_zeros
        self.has_bf16 = (
            self.rounds and is_pocl(device) and self._shape.width == 16 and machine.has_feature("avx512_bf16")
        )
        self._lines: list[list[int]] = []
        self._mail = self._nothing
        self._team_buffer = self._wrap(self._team_lines, cl.mem_flags.READ_WRITE)
        self._clock = np.zeros(3, np.int64)  # ticks in all, copying mail, and waiting for it
        self._clock_buffer = cl.Buffer(self._context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self._clock)
        self.does_mail = is_pocl(device) and sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
        self._compile()

    def _compile(self) -> None:
        """One kernel runs all programs. It is compiled again if one of them brings a formula that it lacks."""
        device, self._compiled = self._device, self._formulas_wanted()
        matmuls = ["cpu_bf16.cl", "cpu_matmul.cl"] if self.rounds else ["cpu_matmul.cl"]
        if self.skips_zeros:
            matmuls += ["cpu_zeros.cl", "cpu_sparse.cl"]
        self._kernels.clear()
        self._renew_tables()
        self._build(
            kernel_text(
                "cpu_vectors.cl", *matmuls, "cpu_pooled.cl", "cpu_rows.cl", "cpu_team.cl", "cpu_mail.cl", "cpu.cl"
            ),
            self._first_launch,
            WIDTH=self._shape.width,
            PANEL=self._shape.panel,
            SKIPS_ZEROS=self.skips_zeros,
            MOST_PANELS=self._shape.sparse_panels,
            BF16=self.rounds,
            HAS_BF16=self.has_bf16,
            NATIVE=is_pocl(device),
            LINUX=sys.platform == "linux",
            AMD="AMD" in device.vendor,
            LINE=LINE,
            RUN_GROUP=RUN_GROUP,
            LINE_INTS=COUNTER_INTS,
        )

    def _formulas_wanted(self) -> tuple[int, bool]:
        return len(self._encoder.activations), self._encoder.tensors

    def _first_launch(self, kernel: cl.Kernel) -> None:
        self._kernel = kernel
        for index, buffer in enumerate([self._team_buffer, self._mail, self._clock_buffer], 6):
            kernel.set_arg(index, buffer)
        self._program(range(0), 1, 1)(0, 0, 0, 0)

    def panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        return self._shape.panels(inputs, width, batch)

    def serving_panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        return self._shape.serving_panels(inputs, width, batch)

    def relay_parts(self, network: Network, batch: int, filled: float) -> int:
        shape = self._shape
        return min(4, shape.profile.relayed_from // shape.width) if shape.relays(network, batch, filled) else 0

    def relaying_panels(self, width: int) -> list[Panel]:
        return self._shape.panels_of(1, range(width))

    def input_copies(self, inputs: int, panels: Sequence[Panel], batch: int) -> int:
        """A thread gathers samples faster than it could fetch them from another. A large batch goes block by block."""
        if batch * inputs > self._shape.profile.gathered_whole:
            return 0
        return self.threads if len({panel.thread for panel in panels}) > 1 else 1

    def images_at_once(self, numbers: int) -> int:
        return self.threads * max(1, self._shape.profile.left_block // numbers)

    def allocate(self, arena: Arena) -> None:
        self._planner = Planner(self._shape, self._encoder, arena, self.rounds)
        super().allocate(arena)
        self._lines = []
        self._arena = self._wrap(self.host, cl.mem_flags.READ_WRITE)

    def use_mail(self, window: Array) -> None:
        self._mail = self._wrap(window, cl.mem_flags.READ_WRITE)
        self._kernel.set_arg(7, self._mail)

    def mail_shares(self) -> tuple[float, float]:
        before = self._clock.copy()
        cl.enqueue_copy(self._queue, self._clock, self._clock_buffer)
        total, copying, waiting = (self._clock - before).tolist()
        return copying / max(total, 1), waiting / max(total, 1)

    def bind(self, todo: Sequence[Op], batch: int) -> Program:
        lines, first = self._planner.plan(todo), len(self._lines)
        self._lines += [line.numbers() for line in lines]
        self._renew_tables()
        if self._compiled != self._formulas_wanted():
            self._compile()
        threads = 1 + max((line.thread for line in lines), default=0)
        return self._program(range(first, len(self._lines)), batch, threads)

    def _set_arguments(self) -> None:
        if self._tables is None:
            self._line_buffer = self._copy(np.array(self._lines or [[0]], np.int64))
            self._kernel.set_arg(9, self._line_buffer)
        super()._set_arguments()

    def _program(self, lines: range, batch: int, threads: int) -> Program:
        queue, launch = self._queue, cl.enqueue_nd_range_kernel
        first, end = lines.start, lines.stop

        def program(first_tick: int, end_tick: int, first_step: int, end_step: int) -> None:
            if not self._arguments_set:
                self._set_arguments()
            ticks = pack_launch(first, end, batch, *self._pass, first_tick, end_tick, first_step, end_step, 0)
            set_launch(self._kernel, ticks)
            if threads == 1:
                launch(queue, self._kernel, (1,), (1,))
                queue.finish()
            else:
                self._launch_team(threads, end_tick - first_tick)

        return program

    def _launch_team(self, threads: int, ticks: int) -> None:
        self._team_lines.fill(0)
        # Short launches say nothing about the cores that a team would get.
        with self._team if threads == self.threads and ticks > 4 else nullcontext():
            cl.enqueue_nd_range_kernel(self._queue, self._kernel, (min(threads, self._team.size),), (1,))
            self._queue.finish()
