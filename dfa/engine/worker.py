"""One rank's share of a network, on its device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.basics.parts import LINE, ceil_div, even_parts, round_up, row_stride
from dfa.devices.base import Device
from dfa.devices.memory import Arena
from dfa.engine.links import Links, open_links
from dfa.engine.parameters import Parameters, tensor_names
from dfa.engine.sweep import Job, Sweep
from dfa.errors import DfaError
from dfa.network import Slice
from dfa.parallel.actions import ring_slots
from dfa.parallel.world import World

Source = Callable[[str, Slice], Array]
"""source(name, slice): those neurons' rows of one of a layer's tensors, as a model file has them."""

_PORTION = 1 << 22  # numbers that a rank loads, sends or saves at a time
_COPIES_FOR_REPLICAS = 8  # of a gradient: as made, sent, arrived and summed, and two slots of mail each way
_LARGEST_BUFFER = 2**31 - 1  # kernels address a batch's activations with 32 bits


class Worker:
    def __init__(
        self, world: World, device: Device, jobs: Sequence[Job], scaling: Array, transport: str = "auto"
    ) -> None:
        """All jobs share the first one's network and placement, and its weights."""
        self.world, self.device = world, device
        first = jobs[0].schedule
        self.network, self.placement = first.network, first.placement
        self.is_helper = first.placement.helps(world.rank)
        self.tensor_names = tensor_names(first.network, first.rule)
        world.attempt(lambda: self._check_memory(jobs), world.neighbours[:1])
        world.attempt(lambda: self._allocate(jobs))
        links = open_links(world, device, [sweep.buffers for sweep in self.sweeps], transport)
        self.links = links[0]
        world.attempt(lambda: self._bind(scaling, links))

    def portions(self, name: str, pieces: Iterable[Slice] | None = None) -> Iterator[tuple[Slice, Slice]]:
        """Each slice that has this tensor, with each part of it that is small enough to handle at once."""
        for piece in self.placement.owner if pieces is None else pieces:
            shape, share = self.network.tensor_shape(name, piece.layer), self.network.share(name, piece)
            if shape and share:
                numbers = share.width * math.prod(shape[1:]) if self.network.is_by_neuron(name, piece.layer) else 1
                for part in even_parts(share.neurons, ceil_div(numbers, _PORTION), LINE):
                    yield piece, Slice(piece.layer, part.start, part.stop)

    def draw(self, name: str, source: Source) -> None:
        """Fills tensors from a source that every rank can consult."""
        for piece, part in self.portions(name, self.parameters):
            self.parameters[piece].load(name, part, source(name, part))

    def scatter(self, name: str, source: Source | None, pieces: Iterable[Slice] | None = None) -> None:
        """Fills tensors from a source that only rank 0 has."""
        for piece, part in self.portions(name, pieces):
            rows = source(name, part) if source else None
            for owner in self.placement.twins(self.placement.owner[piece]):
                if (values := self.world.move(rows, 0, owner)) is not None:
                    self.parameters[piece].load(name, part, values)

    def collect(self, name: str, pieces: Iterable[Slice], destination: int = 0) -> Iterator[Array]:
        """Streams these slices' rows of a tensor to one rank. Their owners must run this to its end too."""
        for piece, part in self.portions(name, pieces):
            owner = self.placement.owner[piece]
            own = self.parameters[piece].fetch(name, part) if owner == self.world.rank else None
            values = self.world.move(own, owner, destination)
            if values is not None:
                yield values

    def _allocate(self, jobs: Sequence[Job]) -> None:
        arena, rank = Arena(), self.world.rank
        self.parameters = {
            piece: Parameters(self.device, arena, jobs[0].schedule, piece) for piece in self.placement.pieces(rank)
        }
        self.parameter_bytes = arena.size * self.device.dtype.itemsize
        self.sweeps = [Sweep(job, rank, self.device, arena, self.parameters) for job in jobs]
        self.device.allocate(arena)

    def _bind(self, scaling: Array, links: Sequence[Links]) -> None:
        for sweep, link in zip(self.sweeps, links, strict=True):
            sweep.bind(scaling, link)

    def _check_memory(self, jobs: Sequence[Job]) -> None:
        """An estimate for this host's ranks together, made before anything of that size is laid out."""
        numbers, network, first = 0, self.network, jobs[0].schedule
        copies = 1 + self.device.formulas.states if first.rule else 1
        if first.micro_batches > 1:
            copies += 1  # the gradient so far
        if first.sharers > 1:
            copies += _COPIES_FOR_REPLICAS
        for rank in self.world.neighbours:
            rows = sum(job.schedule.batch * ring_slots(job.schedule, rank) for job in jobs)
            for piece in self.placement.pieces(rank):
                layer = network.layers[piece.layer]
                shape = network.tensor_shape("feedback", piece.layer) if "direct" in first.rules.routes else None
                feedback = math.prod(shape[1:]) if shape else 0
                numbers += round_up(piece.width, LINE) * (layer.parameter_count // layer.width * copies + feedback)
                stored = layer.numbers // layer.width + network.stored_rows(piece.layer + 1)
                numbers += rows * row_stride(layer.width) * stored
        advice = " on this host. Use smaller layers or batches, or more hosts"
        machine.require_memory(numbers * self.device.dtype.itemsize, f"the network {network}", advice)
        widest = max(
            row_stride(layer.width) * network.stored_rows(i + 1) * len(self.placement.layers[i])
            for i, layer in enumerate(network.layers)
        )
        if first.batch * max(widest, row_stride(network.inputs)) > _LARGEST_BUFFER:
            raise DfaError(f"a batch of {first.batch:,} is too large for the network {network}: lower --batch-size")
