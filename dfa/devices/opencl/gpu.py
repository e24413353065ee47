"""The OpenCL device for GPUs, in memory of its own. Each program is one kernel, compiled for its shapes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dfa.devices.base import Program
from dfa.devices.memory import Arena
from dfa.devices.opencl.device import OpenclDevice, set_launch
from dfa.devices.opencl.gpu_attention import largest_head
from dfa.devices.opencl.gpu_costs import MEETING
from dfa.devices.opencl.gpu_layout import RUN
from dfa.devices.opencl.gpu_plan import Planner, stage_time
from dfa.devices.opencl.gpu_source import plan_source
from dfa.devices.opencl.gpu_tiles import Gpu
from dfa.devices.opencl.gpu_warpgroups import WarpgroupRoutine
from dfa.devices.opencl.gpu_work import Plan
from dfa.devices.opencl.records import pack_launch
from dfa.devices.opencl.runtime import cl, compiling_many_barriers, is_gpu, is_pocl, nvidia_generation
from dfa.devices.ops import Op
from dfa.errors import DfaError
from dfa.formulas.traced import Formulas

_VOLTA, _AMPERE, _HOPPER = 7, 8, 9
_HOPPER_ONLY = "-cl-nv-arch", "sm_90a"
"""This target has the warp-group instructions, and more than 48 KiB of local memory."""
_SPARE_BYTES = 1 << 28
_POCL_WITH_MANY_BARRIERS = 4
_ITEM_CALLS_ON_A_CPU = 8000
"""PoCL keeps each work-item's variables for each call on a thread's stack, which overflowed at twice this."""
_TEAM_COUNTERS = 128
_SPARE_LOCAL_BYTES = 64  # NVIDIA's runtime keeps a few for itself
_FILLED_AT_ONCE = 1 << 30  # NVIDIA's fill fails from 2 GiB


class StagedProgram(Protocol):
    """A program that can run some of its stages alone, to time them."""

    def __call__(self, first_tick: int, end_tick: int, first_step: int, end_step: int, stages: range = ...) -> None: ...


class GpuDevice(OpenclDevice):
    shares_memory = False
    compiles_programs = True

    def __init__(self, device: cl.Device, formulas: Formulas, precision: str, plan_for: Gpu | None = None) -> None:
        """`plan_for` is for tests, which run a large GPU's plans on whatever is at hand."""
        super().__init__(device, formulas, precision)
        if is_pocl(device) and int(device.driver_version.partition(".")[0]) < _POCL_WITH_MANY_BARRIERS:
            raise DfaError(f"the GPU kernels need PoCL {_POCL_WITH_MANY_BARRIERS} or later")
        if not is_gpu(device):
            self.name += " with the GPU kernels"
        generation, size = nvidia_generation(device), self.dtype.itemsize
        self.has_bf16 = self.rounds and generation >= _AMPERE
        self.gpu = plan_for or Gpu(
            device.max_compute_units,
            min(256 if is_gpu(device) else 32, device.max_work_group_size),
            (min(device.local_mem_size, 48 << 10) - _SPARE_LOCAL_BYTES) // (RUN * size),
            size,
            self.has_bf16,
            self.has_bf16 and generation == _HOPPER,
        )
        self.largest_head = largest_head(self.gpu)
        self.spare_numbers = min(_SPARE_BYTES, device.max_mem_alloc_size // 16) // size
        # OpenCL does not promise that work-groups see each other's writes within a launch. NVIDIA and PoCL do.
        self.resident = generation >= _VOLTA or (is_pocl(device) and not is_gpu(device))
        self._features = {
            "ON_GPU": is_gpu(device),
            "NVIDIA": generation >= _VOLTA,
            "ASYNC_COPIES": generation >= _AMPERE and size == 4,
        }
        self._counters = self._zeros(4 * _TEAM_COUNTERS)
        self._orders = self._nothing

    def allocate(self, arena: Arena) -> None:
        super().allocate(arena)  # the host's pages stay untouched, but for those that are copied through
        self._arena = self._zeros(self.host.nbytes)
        self._kernels.clear()

    def pull(self, span: slice) -> None:
        cl.enqueue_copy(self._queue, self.host[span], self._arena, src_offset=span.start * self.dtype.itemsize)

    def push(self, span: slice) -> None:
        cl.enqueue_copy(self._queue, self._arena, self.host[span], dst_offset=span.start * self.dtype.itemsize)

    def plan(self, todo: Sequence[Op]) -> Plan:
        plan = Planner(self.gpu, self._encoder).plan(todo)
        self._renew_tables()
        return plan

    def estimated_seconds(self, todo: Sequence[Op]) -> float:
        return sum(stage_time(stage, self.gpu.units) + MEETING for stage in self.plan(todo).stages) * 1e-9

    def bind(self, todo: Sequence[Op], batch: int) -> Program:
        return self.compiled(self.plan(todo), batch)

    def compiled(self, plan: Plan, batch: int) -> StagedProgram:
        if not is_gpu(self._device) and len(plan.calls) * self.gpu.group > _ITEM_CALLS_ON_A_CPU:
            raise DfaError("the network has too many layers for the GPU kernels on a CPU. Leave out --kernels gpu")
        wide = max(len(self.host), plan.scratch) >= 1 << 31
        defines = {"WIDTH": 1, "NATIVE": 0, "WIDE": wide, "RESIDENT": self.resident, **self._features}
        programs: list[StagedProgram] = []

        def first_launch(kernel: cl.Kernel) -> None:
            programs.append(self._replaying(kernel, plan, batch))
            programs[0](0, 1, 0, 0)

        with compiling_many_barriers():
            source = self._source(plan_source(plan, self.gpu), self._encoder.wants, **defines)
            is_for_hopper = any(isinstance(call.routine, WarpgroupRoutine) for call in plan.calls)
            self._build(source, first_launch, *(_HOPPER_ONLY if is_for_hopper else ()))
        return programs[0]

    def _replaying(self, kernel: cl.Kernel, plan: Plan, batch: int) -> StagedProgram:
        scratch = self._zeros(max(1, plan.scratch) * self.dtype.itemsize)
        jobs, group = [sum(work.jobs for work in stage) for stage in plan.stages], self.gpu.group
        lead = plan.lead_ticks

        def launch(groups: int, stages: range, *limits: int) -> None:
            set_launch(kernel, pack_launch(stages.start, stages.stop, batch, *self._pass, *limits))
            cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * group,), (group,))

        def program(
            first_tick: int, end_tick: int, first_step: int, end_step: int, stages: range = range(len(jobs))
        ) -> None:
            if not self._arguments_set:
                self._set_arguments()
            kernel.set_arg(6, scratch)
            kernel.set_arg(7, self._counters)
            limits = first_tick, end_tick, first_step, end_step
            if self.resident:
                launch(min(max(jobs), self.gpu.units), stages, *limits, 0)
            else:
                for tick in range(first_tick - lead, end_tick):
                    for stage in stages:
                        launch(jobs[stage], range(stage, stage + 1), *limits, tick)
            self._queue.finish()

        return program

    def _order_buffer(self, order: NDArray[np.int32]) -> cl.Buffer:
        """Making a buffer takes longer than a small network's epoch, so one is kept."""
        if self._orders is self._nothing or self._orders.size < order.nbytes:
            self._orders = cl.Buffer(self._context, cl.mem_flags.READ_ONLY, order.nbytes)
        cl.enqueue_copy(self._queue, self._orders, np.ascontiguousarray(order))
        return self._orders

    def _zeros(self, size: int) -> cl.Buffer:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        for first in range(0, size, _FILLED_AT_ONCE):
            length = min(_FILLED_AT_ONCE, size - first)
            cl.enqueue_fill_buffer(self._queue, buffer, np.zeros(1, np.int32), first, length).wait()
        return buffer
