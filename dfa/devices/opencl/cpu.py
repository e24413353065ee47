"""The OpenCL device for CPUs: one kernel, working in the host's own memory."""

import hashlib
import math
import platform
import sys
from collections.abc import Sequence
from functools import partial
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.basics.parts import LINE, even_parts, round_up
from dfa.devices import profile
from dfa.devices.base import Program, paged_zeros
from dfa.devices.memory import Arena, Panel
from dfa.devices.opencl import cpu_variants
from dfa.devices.opencl.cpu_crews import Left, best_crews, best_panels, members_of
from dfa.devices.opencl.cpu_plan import Planner
from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.opencl.cpu_shares import layer_sharers
from dfa.devices.opencl.cpu_source import cpu_text
from dfa.devices.opencl.cpu_team import Team
from dfa.devices.opencl.device import OpenclDevice, set_launch
from dfa.devices.opencl.encoder import Wants
from dfa.devices.opencl.records import Entry, Worklist, pack_launch
from dfa.devices.opencl.runtime import cl, is_inline, is_pocl, vector_bytes
from dfa.devices.opencl.source import program_source
from dfa.devices.ops import COUNTER_INTS, RUN_GROUP, Op
from dfa.formulas.traced import Formulas

_PROCESSORS = 1024
_COUNTER = np.dtype(
    {"names": ["count", "sleepers", "core", "stalled"], "formats": ["i4"] * 4, "itemsize": 4 * COUNTER_INTS}
)
"""As in cpu_team.cl, which also says whose each counter is."""
_SHORT_LAUNCH = 4
"""Ticks that say nothing about the cores that a team would get."""
_SHARED_BATCH = 1 << 22
"""The most numbers of a batch that is gathered whole for many threads."""
_IDLE = Entry(Worklist(0, 0, 0))


class _Bound(NamedTuple):
    first_entry: int
    threads: int


class CpuDevice(OpenclDevice):
    skips_losers = True
    scatters = True
    largest_head = math.inf

    def __init__(
        self, device: cl.Device, formulas: Formulas, precision: str, threads: int, only_plans: bool = False
    ) -> None:
        """With `only_plans`, it may have more threads than the runtime, and runs nothing."""
        super().__init__(device, formulas, precision)
        self.threads = threads if only_plans else min(threads, device.max_compute_units)
        self._team = Team(self.threads)
        serves = not (formulas.trains or formulas.for_tensors)
        self.shape = CpuShape.of(
            vector_bytes(device), self.dtype.itemsize, self.threads, profile.this_machine(), serves
        )
        self.skips_zeros = self.shape.skips_zeros
        self._can_pair = is_pocl(device) and self.shape.width == 16 and machine.has_feature("avx512_bf16")
        self.has_bf16 = self.rounds and self._can_pair
        self.does_mail = is_pocl(device) and sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
        self.holds_the_interpreter = is_inline(device)
        self._table, self._mail = [_IDLE.numbers()], self._nothing
        self._counters = paged_zeros(2 + 2 * self.threads, _COUNTER)
        self._team_buffer = self._wrap(self._counters.view(np.int32), cl.mem_flags.READ_WRITE)
        self._cores = self._copy(np.array(machine.core_numbers(_PROCESSORS), np.int32))
        self._clock = np.zeros(3, np.int64)  # ticks in all, copying mail, and waiting for it
        self._clock_buffer = cl.Buffer(self._context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self._clock)
        self._compile(numbered=0)

    def _compile(self, numbered: int) -> None:
        """One kernel runs all programs. It is compiled again if one of them brings a formula that it lacks."""
        shape, device, wants = self.shape, self._device, self._encoder.wants
        defines = {
            "WIDTH": shape.width,
            "PANEL": shape.panel,
            "SKIPS_ZEROS": shape.skips_zeros,
            "MOST_PANELS": shape.sparse_panels,
            "HAS_BF16": self._can_pair,
            "NATIVE": is_pocl(device),
            "LINUX": sys.platform == "linux",
            "AMD": "AMD" in device.vendor,
            "LINE": LINE,
            "RUN_GROUP": RUN_GROUP,
            "LINE_INTS": COUNTER_INTS,
            "DOUBLE": self.dtype == np.float64,
        }
        family = program_source(cpu_text(shape, rounds=True), defines, Formulas(), Wants(tensors=True))
        training = program_source("", defines, self.formulas, Wants())
        wanted = cpu_variants.Variant(wants, self.rounds, hashlib.sha256(training.encode()).hexdigest())

        def source() -> str:
            return self._source(cpu_text(shape, self.rounds), wants, BF16=self.rounds, **defines)

        variant, text = cpu_variants.chosen(device, family, wanted, numbered, source)
        self._compiled = self._encoder.wants = variant.wants._replace(trains=wants.trains)
        self._kernels.clear()
        self._renew_tables()
        self._build(text, self._first_launch)

    def _first_launch(self, kernel: cl.Kernel) -> None:
        self._kernel = kernel
        for index, buffer in {6: self._team_buffer, 7: self._mail, 8: self._clock_buffer, 10: self._cores}.items():
            kernel.set_arg(index, buffer)
        self._launch(_Bound(0, 1), 1, 0, 0, 0, 0)

    def panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        panels = best_panels(width, Left(batch, inputs), self._sharers(inputs, width, batch), self.shape)
        return [Panel(len(panel), round_up(len(panel), self.shape.width)) for panel in panels]

    def serving_panels(self, inputs: int, width: int, batch: int) -> list[Panel]:
        """A lone sample wants long rows."""
        if batch > 1:
            return self.panels(inputs, width, batch)
        shares = even_parts(range(width), self._sharers(inputs, width, 1), self.shape.line)
        return [Panel(len(share), round_up(len(share), LINE)) for share in shares]

    def _sharers(self, inputs: int, width: int, batch: int) -> int:
        return layer_sharers((inputs + 1) * round_up(width, LINE), batch, self.shape)

    def input_copies(self, inputs: int, width: int, batch: int) -> int:
        """A few threads each gather for themselves, and a large batch block by block. Many share one gathering."""
        threads, constants = self._sharers(inputs, width, batch), self.shape.profile
        left = Left(batch, inputs)
        crews = best_crews(best_panels(width, left, threads, self.shape), left, threads, self.shape)
        is_small = batch * inputs <= constants.gathered_whole
        readers = members_of(crews) if is_small else len(crews)
        if readers > constants.own_copies and batch * inputs <= _SHARED_BATCH:
            return 1
        return self.threads if is_small else 0

    def images_at_once(self, numbers: int) -> int:
        return self.threads * max(1, self.shape.profile.left_block // numbers)

    def allocate(self, arena: Arena) -> None:
        self.planner = Planner(self.shape, self._encoder, arena, self.rounds, self.formulas.states)
        super().allocate(arena)
        self._table = [_IDLE.numbers()]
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
        full = self._planned(todo, self.threads)
        plans = {self.threads: full}
        counters, stalls = self._counters.view(np.int32), self._counters["stalled"][2::2]

        def together(first_tick: int, end_tick: int, first_step: int, end_step: int) -> None:
            """If some threads fail to come, nothing has run, and those that came get a plan of their own."""
            size = self._team.size
            while True:
                if size not in plans:
                    plans[size] = self._planned(todo, size)
                bound = plans[size]
                counters.fill(0)
                began, busy = perf_counter(), process_time()
                self._launch(bound, batch, first_tick, end_tick, first_step, end_step)
                if end_tick - first_tick > _SHORT_LAUNCH:
                    stalled = sum(stalls[: bound.threads].tolist()) / bound.threads / 100
                    self._team.launched(bound.threads, perf_counter() - began, process_time() - busy, stalled)
                size = counters.item(COUNTER_INTS)  # how many answered the roll
                if bound.threads in (1, size):
                    return

        return partial(self._launch, full, batch) if full.threads == 1 else together

    def _planned(self, todo: Sequence[Op], threads: int) -> _Bound:
        plan, first = self.planner.plan(todo, threads), len(self._table)
        self._table += [entry.numbers() for entry in self.planner.table(plan)]
        self._renew_tables()
        if self._compiled != self._encoder.wants:
            self._compile(numbered=len(self._encoder.wants.activations))
        return _Bound(first, len(plan.lists))

    def _set_arguments(self) -> None:
        if self._tables is None:
            self._table_buffer = self._copy(np.array(self._table, np.int64))
            self._kernel.set_arg(9, self._table_buffer)
        super()._set_arguments()

    def _launch(
        self, bound: _Bound, batch: int, first_tick: int, end_tick: int, first_step: int, end_step: int
    ) -> None:
        if not self._arguments_set:
            self._set_arguments()
        first_entry, threads = bound
        launch = pack_launch(first_entry, 0, batch, *self._pass, first_tick, end_tick, first_step, end_step, 0)
        set_launch(self._kernel, launch)
        cl.enqueue_nd_range_kernel(self._queue, self._kernel, (threads,), (1,))
        self._queue.finish()
