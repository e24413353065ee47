"""Builds everything that a run needs, in the order config → data → placement → schedule → device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dfa.config.settings import Settings
from dfa.data.dataset import Dataset, prepare
from dfa.data.sources import read_source
from dfa.devices.base import Device
from dfa.devices.choose import open_device
from dfa.engine.costs import measure_costs
from dfa.engine.worker import Job, Sweep, Worker
from dfa.errors import SharedError
from dfa.formulas.traced import Formulas
from dfa.parallel.paper_model import Costs
from dfa.parallel.placement import Placement, place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World
from dfa.runs.model_file import Description, ModelFile
from dfa.training.console import Console
from dfa.training.defaults import batch_rows, completed, layer_rates, network_for
from dfa.training.start import initialise


class Outline(NamedTuple):
    """What is known of a run before it is placed on ranks. Only rank 0's data has arrays."""

    settings: Settings
    data: Dataset
    description: Description
    batch: int
    device: Device
    costs: Costs
    placing_costs: list[float] | None

    @staticmethod
    def draw_up(world: World, settings: Settings, console: Console, given: Dataset | None = None) -> Outline:
        """`given` stands in for reading `settings.data`, on rank 0."""
        data = world.attempt(lambda: given or prepare(read_source(settings.data), settings), [0])
        bare = world.from_root(lambda: data.without_arrays())
        network = network_for(settings, bare.encoding)
        description = Description(network, bare.encoding, "cross-entropy", settings.precision)
        batch = batch_rows(settings, bare.training_rows)
        formulas = Formulas(description.loss, settings.optimizer)
        device = open_device(world, settings, formulas, network.step_work(batch, trains=True), console.say)
        costs = world.from_root(lambda: measure_costs(device, network, batch, settings.rule))
        # Timings vary, so they decide the placement only where it cannot change the result.
        exact = settings.rule != "backprop" and all(world.gather_all(device.exact_slices))
        full = completed(settings, network, bare.training_rows)
        return Outline(full, data or bare, description, batch, device, costs, costs.totals() if exact else None)

    def placement(self, ranks: int) -> Placement:
        return place(self.description.network, ranks, self.placing_costs, self.settings.placement == "balanced")


@dataclass(frozen=True)
class Run:
    """One rank's part of a run that is ready for its next step."""

    settings: Settings
    data: Dataset
    description: Description
    costs: Costs
    worker: Worker
    training: Sweep
    evaluation: Sweep

    @staticmethod
    def build(world: World, settings: Settings, console: Console, given: Dataset | None = None) -> Run:
        model = world.attempt(lambda: ModelFile(settings.init) if settings.init else None, [0])
        outline = Outline.draw_up(world, settings, console, given)
        settings, data, network = outline.settings, outline.data, outline.description.network
        placement = outline.placement(world.size)
        schedule = Schedule(network, placement, outline.batch, settings.rule, settings.micro_batches, settings.delay)
        jobs = [
            Job(schedule, data.training_rows, layer_rates(settings, network)),
            Job.forward(network, placement, max(1, data.validation_rows, data.test.rows), scored=True),
        ]
        worker = Worker(world, outline.device, jobs, data.encoding.scaling, settings.transport)
        initialise(worker, settings, model)
        return Run(settings, data.spread(world, placement), outline.description, outline.costs, worker, *worker.sweeps)


def print_plan(world: World, settings: Settings, ranks: int, console: Console) -> None:
    if not 1 <= ranks <= 100_000:
        raise SharedError("--plan must be a number of ranks from 1 to 100,000")
    outline = Outline.draw_up(world, settings, console)
    console.plan(outline.costs, outline.placement(ranks))
