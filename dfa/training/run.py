"""Builds everything that a run needs, in the order config → data → placement → schedule → device."""

from __future__ import annotations

from dataclasses import dataclass

from dfa.config.settings import Settings
from dfa.data.dataset import Dataset, prepare
from dfa.data.sources import read_source
from dfa.devices.choose import open_device
from dfa.engine.costs import measure_costs
from dfa.engine.worker import Job, Sweep, Worker
from dfa.formulas.traced import Formulas
from dfa.network import Network
from dfa.parallel.paper_model import Costs
from dfa.parallel.placement import place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World
from dfa.runs.model_file import Description, ModelFile
from dfa.training.console import Console
from dfa.training.defaults import batch_rows, completed, layer_rates
from dfa.training.start import initialise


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
        """`given` stands in for reading `settings.data`. Only rank 0 uses it."""
        model = world.attempt(lambda: ModelFile(settings.init) if settings.init else None, [0])
        data = world.attempt(lambda: given or prepare(read_source(settings.data), settings), [0])
        outline = world.from_root(lambda: data.without_arrays())
        encoding, rows = outline.encoding, outline.training_rows
        network = Network.dense(encoding.features, settings.layers, encoding.outputs, settings.activation)
        settings = completed(settings, network, rows)
        description = Description(network, encoding, "cross-entropy", settings.precision)

        batch = batch_rows(settings, rows)
        formulas = Formulas(description.loss, settings.optimizer)
        device = open_device(world, settings, formulas, network.step_work(batch, trains=True), console.say)
        costs = world.from_root(lambda: measure_costs(device, network, batch, settings.rule))
        # Timings vary, so they decide the placement only where it cannot change the result.
        exact = settings.rule != "backprop" and all(world.gather_all(device.exact_slices))
        placement = place(network, world.size, costs.totals() if exact else None)
        schedule = Schedule(network, placement, batch, settings.rule, settings.micro_batches, settings.delay)
        jobs = [
            Job(schedule, rows, layer_rates(settings, network)),
            Job.forward(network, placement, max(1, outline.validation_rows, outline.test.rows), scored=True),
        ]
        worker = Worker(world, device, jobs, encoding.scaling, settings.transport)
        data = (data or outline).spread(world, placement)
        initialise(worker, settings, model)
        return Run(settings, data, description, costs, worker, *worker.sweeps)
