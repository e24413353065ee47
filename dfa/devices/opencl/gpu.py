"""The OpenCL device for GPUs: a launch for each operation, in memory of its own. Launches never wait."""

from collections.abc import Sequence

from dfa.devices.base import Program
from dfa.devices.memory import Arena, ceil_div, round_up
from dfa.devices.opencl.device import OpenclDevice, set_launch
from dfa.devices.opencl.gpu_tiles import Tile, Tuner
from dfa.devices.opencl.records import Kind, Record, pack_launch
from dfa.devices.opencl.runtime import cl, is_gpu
from dfa.devices.ops import Op
from dfa.formulas.traced import Formulas

Sizes = tuple[int, int]


class GpuDevice(OpenclDevice):
    shares_memory = False

    def __init__(self, device: cl.Device, formulas: Formulas, precision: str, tile: Tile | None = None) -> None:
        """Each matmul gets the tile that is fastest on this device, unless `tile` names one."""
        super().__init__(device, formulas, precision)
        if not is_gpu(device):
            self.name += " with the GPU kernels"
        self._entries, self._images, self._score = self._build(
            ["gpu.cl"], ["entries", "images", "score"], WIDTH=1, NATIVE=0
        )
        self._matmuls: dict[Tile, cl.Kernel] = {}
        self._tuner = Tuner(device, precision, lambda tile: GpuDevice(device, formulas, precision, tile))
        self._tile = tile
        self._line = min(64, device.max_work_group_size)

    def allocate(self, arena: Arena) -> None:
        super().allocate(arena)  # the host's pages stay untouched, but for those that are copied through
        self._arena = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, self.host.nbytes)
        cl.enqueue_fill_buffer(self._queue, self._arena, self.dtype.type(0), 0, self.host.nbytes).wait()

    def pull(self, span: slice) -> None:
        cl.enqueue_copy(self._queue, self.host[span], self._arena, src_offset=span.start * self.dtype.itemsize)

    def push(self, span: slice) -> None:
        cl.enqueue_copy(self._queue, self._arena, self.host[span], dst_offset=span.start * self.dtype.itemsize)

    def bind(self, todo: Sequence[Op], batch: int) -> Program:
        records = [self._encoder.encode(op) for op in todo]
        launches = [
            (index, record.lag, *self._launch(record))
            for index, record in zip(self._keep(records), records, strict=True)
        ]
        queue, launch = self._queue, cl.enqueue_nd_range_kernel

        def program(first_tick: int, end_tick: int, first_step: int, end_step: int) -> None:
            if not self._arguments_set:
                self._set_arguments()
            for tick in range(first_tick, end_tick):
                for index, lag, kernel, whole, group in launches:
                    if first_step <= tick - lag < end_step:
                        set_launch(kernel, pack_launch(index, 0, batch, *self._pass, 0, 0, tick - lag, 0))
                        launch(queue, kernel, whole, group)
            queue.flush()

        return program

    def _launch(self, record: Record) -> tuple[cl.Kernel, Sizes, Sizes]:
        if record.kind != Kind.MATMUL:
            places = record.picture.cells_down * record.picture.cells_across
            kernel = self._score if record.kind == Kind.SCORE else self._images if places else self._entries
            items = (
                record.rows * (places or 1) * (1 if record.kind in (Kind.SCORE, Kind.GATHER_IMAGES) else record.columns)
            )
            return kernel, (round_up(items, self._line), 1), (self._line, 1)
        tile = self._tile or self._tuner.best(record.rows, record.columns, record.depth, bool(record.a_transposed))
        if tile not in self._matmuls:
            defines = {name.upper(): value for name, value in tile._asdict().items()}
            (self._matmuls[tile],) = self._build(["gpu_matmul.cl"], ["matmul"], WIDTH=1, NATIVE=0, **defines)
        across, down = tile.group
        whole = ceil_div(record.columns, tile.tile_columns) * across, ceil_div(record.rows, tile.tile_rows) * down
        return self._matmuls[tile], whole, tile.group
