"""The ranks of an MPI job. Only this file imports mpi4py."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from dfa.basics.arrays import Array
from dfa.errors import DfaError
from dfa.parallel.actions import DIRECT_READERS
from dfa.parallel.launcher import launched_ranks
from dfa.parallel.world import Batch, Route, World

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # mpi4py only warns of a mismatched launcher; MpiWorld refuses it
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise DfaError(
        f"{launched_ranks()} ranks were launched, but mpi4py finds no MPI library ({str(error).splitlines()[0]}). "
        "Load your cluster's MPI module, or `pip install mpich`"
    ) from error

T = TypeVar("T")
_CHUNK = 1 << 30  # bytes in one message, safely under MPI's 32-bit counts
_MOVE_TAG = 32767
_YIELDING_SECONDS = 0.002
_POLLING_SECONDS, _POLLS = 0.0005, 4


def library() -> str:
    return " ".join(MPI.Get_library_version().splitlines()[0].split()).strip("\0")


class _Broadcast:
    """A value with many readers goes down MPI's own tree, in logarithmic depth."""

    def __init__(self, comm: MPI.Comm, buffer: Array) -> None:
        self._comm, self._buffer = comm, buffer
        self.request = MPI.Request()

    def start(self) -> None:
        self.request = self._comm.Ibcast(self._buffer, 0)


class _Poller:
    """Most MPI libraries move a large message only within their calls. So a thread makes some while kernels run.

    Whoever holds the lock may call MPI. That is the main thread, except while it computes.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm, self._lock = comm, threading.Lock()
        self._lock.acquire()
        threading.Thread(target=self._poll, daemon=True).start()

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *_: object) -> None:
        self._lock.acquire()

    def _poll(self) -> None:
        while True:
            time.sleep(_POLLING_SECONDS)
            with self._lock:
                for _ in range(_POLLS):
                    self._comm.Iprobe(tag=_MOVE_TAG)


class MpiWorld(World):
    def __init__(self) -> None:
        # Under Open MPI's launcher, MPICH would abort in Init with an error stack on every rank.
        foreign = "OMPI_COMM_WORLD_SIZE" in os.environ and library().startswith("MPICH")
        if not foreign and not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_SERIALIZED)
        if foreign or MPI.COMM_WORLD.size == 1 < launched_ranks():
            raise DfaError(
                f"the launcher that started these {launched_ranks()} processes does not belong to the MPI that Python "
                f"loaded ({library()}). Use that MPI's mpiexec, or srun with --mpi=pmi2 or --mpi=pmix"
            )
        self._comm = MPI.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size
        self._node = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._requests: list[MPI.Request] = []
        self._windows: list[MPI.Win] = []
        self._groups: list[MPI.Comm] = []
        self._trees: dict[tuple[int, ...], MPI.Comm] = {}
        self._send = self._comm.Ssend_init if os.environ.get("DFA_SYNCHRONOUS_SENDS") else self._comm.Send_init
        super().__init__(self.rank)
        self.polls = self.spans_hosts and MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        self._poller = _Poller(self._comm) if self.polls else None

    def _node_name(self) -> str:
        return f"{MPI.Get_processor_name()}:{self._node.bcast(self.rank)}"

    def gather_all(self, item: T) -> list[T]:
        return self._comm.allgather(item)

    def rest(self) -> None:
        request, began = self._comm.Ibarrier(), time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - began
            if waited > _YIELDING_SECONDS:
                time.sleep(min(waited / 8, 0.01))
            else:
                os.sched_yield()

    def largest(self, numbers: Array) -> Array:
        self._comm.Allreduce(MPI.IN_PLACE, numbers, MPI.MAX)
        return numbers

    def move(self, array: Array | None, source: int, destination: int) -> Array | None:
        if source == destination:
            return array if self.rank == source else None
        if self.rank == source:
            assert array is not None
            self._comm.send((array.shape, array.dtype.str), destination, _MOVE_TAG)
            for chunk in _chunks(np.ascontiguousarray(array)):
                self._comm.Send(chunk, destination, _MOVE_TAG)
        elif self.rank == destination:
            received: Array = np.empty(*self._comm.recv(source=source, tag=_MOVE_TAG))
            for chunk in _chunks(received):
                self._comm.Recv(chunk, source, _MOVE_TAG)
            return received
        return None

    def spread(self, array: Array | None, ranks: Sequence[int]) -> Array | None:
        layout = self._comm.bcast(None if array is None else (array.shape, array.dtype.str))
        if layout is None:
            return None
        hosts: dict[str, list[int]] = {}
        for rank in ranks:
            hosts.setdefault(self.nodes[rank], []).append(rank)
        arrived = [self.move(array, 0, sharers[0]) for sharers in hosts.values()]
        own = next((copy for copy in arrived if copy is not None), None)
        sharers = hosts.get(self.nodes[self.rank], [])
        shares = self.rank in sharers and len(sharers) > 1
        size = int(np.prod(layout[0])) * np.dtype(layout[1]).itemsize
        self.attempt(partial(_require_shared_room, size if shares else 0))
        comm = self._node.Split(0 if shares else MPI.UNDEFINED)
        if not shares:
            return own
        self._groups.append(comm)
        window = self._window(comm, size, None if own is None else own.reshape(-1).view(np.uint8))
        return np.ndarray(layout[0], layout[1], window)

    def shared_zeros(self, size: int) -> Array | None:
        if not all(self.gather_all(size < _shared_room())):
            return None
        return self._window(self._node, size, 0)

    def _window(self, comm: MPI.Comm, size: int, fill: Array | int | None) -> Array:
        """Page-aligned shared bytes, which the communicator's first rank fills."""
        assert isinstance(comm, MPI.Intracomm)
        window = MPI.Win.Allocate_shared(size + mmap.PAGESIZE if comm.rank == 0 else 0, 1, comm=comm)
        self._windows.append(window)
        memory: Any = window.Shared_query(0)[0]
        shared: Array = np.frombuffer(memory, np.uint8, size, -memory.address % mmap.PAGESIZE)
        window.Fence()
        if comm.rank == 0 and fill is not None:
            shared[:] = fill
        window.Fence()
        return shared

    def connect(self, route: Route) -> object:
        if len(route.destinations) > DIRECT_READERS:
            members = route.source, *route.destinations
            if members not in self._trees:
                self._trees[members] = self._comm.Create_group(self._comm.group.Incl(members))
            return _Broadcast(self._trees[members], route.buffer)
        if route.source == self.rank:
            requests = [self._send(route.buffer, destination, route.tag) for destination in route.destinations]
        else:
            requests = [self._comm.Recv_init(route.buffer, route.source, route.tag)]
        self._requests += requests
        return requests

    def batch(self, transfers: Sequence[Any]) -> Batch:
        requests = [request for transfer in transfers if isinstance(transfer, list) for request in transfer]
        broadcasts = [transfer for transfer in transfers if isinstance(transfer, _Broadcast)]
        if not broadcasts:
            return Batch(partial(MPI.Prequest.Startall, requests), partial(MPI.Request.Waitall, requests))

        def start() -> None:
            MPI.Prequest.Startall(requests)
            for broadcast in broadcasts:
                broadcast.start()

        return Batch(start, lambda: MPI.Request.Waitall(requests + [broadcast.request for broadcast in broadcasts]))

    def computing(self) -> AbstractContextManager[None]:
        return self._poller or super().computing()

    def release(self) -> None:
        while self._requests:
            self._requests.pop().Free()
        for window in self._windows:
            window.Free()
        for comm in *self._groups, *self._trees.values():
            comm.Free()
        self._windows, self._groups, self._trees = [], [], {}

    def abort(self) -> NoReturn:
        time.sleep(0.05)  # launchers drop the output that they have not yet forwarded
        self._comm.Abort(1)


def _chunks(array: Array) -> list[Array]:
    raw = array.reshape(-1).view(np.uint8)
    return [raw[start : start + _CHUNK] for start in range(0, len(raw), _CHUNK)]


def _shared_room() -> float:
    """Touching a window that /dev/shm cannot back kills the process with SIGBUS."""
    return shutil.disk_usage("/dev/shm").free - (1 << 20) if os.path.isdir("/dev/shm") else math.inf


def _require_shared_room(size: int) -> None:
    if size and size > _shared_room():
        raise DfaError(
            f"the ranks on a host share {size >> 20} MiB of data through /dev/shm, which has less free. "
            "In Docker, raise --shm-size"
        )
