"""Builds everything that a run needs, in the order config → data → placement → schedule → device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from dfa.basics.parts import ceil_div
from dfa.config.settings import Settings
from dfa.data.dataset import Dataset, Fingerprint, Zeros
from dfa.data.preparation import Precedent, load
from dfa.devices.base import Device
from dfa.devices.choose import Demand, open_device
from dfa.engine.learning import Learning, rounded_layers
from dfa.engine.parameters import state_names
from dfa.engine.sweep import Job, Sweep
from dfa.engine.worker import Worker
from dfa.parallel.paper_model import Costs
from dfa.parallel.placement import Placement, place
from dfa.parallel.schedule import Schedule
from dfa.parallel.world import World
from dfa.rules import Rules
from dfa.runs.checkpoints import Checkpoint
from dfa.runs.description import Description
from dfa.training import tracking
from dfa.training.console import Console
from dfa.training.defaults import batch_rows, completed, layer_rates
from dfa.training.effects import check_batches, check_effects, check_outputs, check_replicas
from dfa.training.precedent import precedent
from dfa.training.start import initialise, restore

_LATE_OFFSETS_FROM = 8
"""The smallest batch that repays adding the inputs' offsets late, which costs about as much as two samples."""
_ROUNDED_ABOVE = 0.4
"""The share of inputs that are not zero, above which bf16 gains more than skipping the zeros does."""
JUDGED_ROWS = 512
"""Training samples that show whether a run with no validation data has learnt anything."""
Loader = Callable[[Settings, Precedent], Dataset]


class Outline(NamedTuple):
    """What is known of a run before it is placed on ranks. Only rank 0's data has arrays."""

    settings: Settings
    data: Dataset
    description: Description
    batch: int
    device: Device
    demand: Demand
    zeros: Zeros

    @staticmethod
    def draw_up(
        world: World,
        settings: Settings,
        console: Console,
        loader: Loader = load,
        checkpoint: Checkpoint | None = None,
    ) -> Outline:
        world.attempt(lambda: check_replicas(settings, world.size), [0])
        earlier = world.attempt(lambda: precedent(settings, checkpoint), [0])
        data = world.attempt(lambda: loader(settings, earlier), [0])
        bare = world.from_root(lambda: data.without_arrays())
        settings, description = world.from_root(lambda: completed(settings, bare.encoding, bare.training_rows))
        network, batch = description.network, batch_rows(settings, bare.training_rows)

        def check() -> None:
            if checkpoint is None:  # a stored run may finish as it began
                check_outputs(settings, description)
            check_batches(settings, description, batch)
            check_effects(settings, description, inherits=bool(earlier.encoding) and not earlier.own)

        world.attempt(check, [0])
        formulas = description.formulas(
            loss=settings.loss,
            optimizer=settings.optimizer,
            signal=Rules(settings.rule).signal,
            output_activation=settings.output_activation,
            smoothing=(settings.label_smoothing, network.outputs),
            dense_targets=bare.encoding.targets.dense,
        )
        samples = settings.steps * batch if settings.steps else bare.training_rows * (settings.epochs or 1)
        total = 2 * network.sample_work * samples
        share = ceil_div(batch, settings.replicas)
        demand = Demand(network.step_work(share, trains=True), total)
        device = open_device(world, settings, formulas, demand, console.say)
        plain = not (settings.flip or settings.crop or network.layers[0].input_frame)
        zeros = world.from_root(lambda: data.zeros() if data and plain and batch >= _LATE_OFFSETS_FROM else Zeros())
        if device.rounds and zeros.filled > _ROUNDED_ABOVE:
            zeros = Zeros()
        return Outline(settings, data or bare, description, batch, device, demand, zeros)

    @property
    def costs(self) -> Costs:
        share, states = ceil_div(self.batch, self.settings.replicas), self.device.formulas.states
        return Costs.counted(self.description.network, self.settings.rule, share, states, self.zeros.filled)

    def placement(self, ranks: int) -> Placement:
        settings, network, rules = self.settings, self.description.network, Rules(self.settings.rule)
        # A readout and a gradient's norm each concern a whole layer.
        whole = [
            index
            for index in range(len(network.layers))
            if settings.clip or settings.placement == "layers" or (index < network.last and "local" in rules.routes)
        ]
        costs, balanced = self.costs.totals(), settings.placement == "balanced"
        return replace(place(network, ranks // settings.replicas, costs, balanced, whole), replicas=settings.replicas)

    def schedule(self, placement: Placement) -> Schedule:
        settings, network = self.settings, self.description.network
        return Schedule(
            network, placement, self.batch, settings.rule, settings.micro_batches, settings.delay, splits=True
        )


@dataclass(frozen=True)
class Run:
    """One rank's part of a run that is ready for its next step."""

    settings: Settings
    data: Dataset
    fingerprint: Fingerprint
    description: Description
    costs: Costs
    worker: Worker
    training: Sweep
    evaluation: Sweep
    probes: list[Sweep]
    """For diagnostics: they find the rule's gradient and the true one, and step nothing."""
    tracker: Sweep | None

    @staticmethod
    def build(
        world: World, settings: Settings, console: Console, loader: Loader = load, checkpoint: Checkpoint | None = None
    ) -> Run:
        """Only rank 0 calls the loader, or has the checkpoint."""
        outline = Outline.draw_up(world, settings, console, loader, checkpoint)
        settings, data, network = outline.settings, outline.data, outline.description.network
        placement, shape = outline.placement(world.size), data.encoding.shape
        schedule = outline.schedule(placement)
        moved = (shape[0], shape[1]) if settings.flip or settings.crop else None
        rates = layer_rates(settings, network)
        rounded = rounded_layers(outline.device, network, outline.batch, outline.zeros.filled)
        stream = network.stream if settings.feedback == "aligned" and settings.feedback_scale == 1 else ()
        learning = Learning(
            rates, settings.l2, settings.dropout, moved, settings.feedback_rate, rounded, settings.clip, stream
        )
        scored_rows = max(data.validation_rows, data.test.rows, min(data.training_rows, JUDGED_ROWS))
        jobs = [
            Job(schedule, data.training_rows, learning, keeps_outputs=data.encoding.targets.labels is not None),
            Job.forward(network, placement, scored_rows, scored=True),
        ]
        for rule in [settings.rule, "backprop"] if settings.diagnostics else []:
            jobs.append(Job(replace(schedule, rule=rule, micro_batches=1, delay=0, splits=False), outline.batch))
        tracks = settings.feedback == "tracking" and schedule.rules.has_feedback
        if tracks:
            jobs.append(tracking.probing(schedule, data.training_rows))
        jobs = [
            job._replace(late_offsets=outline.zeros.late_offsets, bounds=data.encoding.device_bounds) for job in jobs
        ]
        worker = Worker(world, outline.device, jobs, data.encoding.device_scaling, settings.transport)
        fingerprint = world.from_root(data.fingerprint)
        training, evaluation, *probes = worker.sweeps
        tracker = probes.pop() if tracks else None
        run = Run(
            settings,
            data.spread(world, placement, all_score="local" in schedule.rules.routes),
            fingerprint,
            outline.description,
            outline.costs,
            worker,
            training,
            evaluation,
            probes,
            tracker,
        )
        if world.from_root(lambda: checkpoint is not None):
            restore(worker, run.saved_names, checkpoint, fingerprint)
        else:
            initialise(worker, settings, data)
        return run

    @property
    def has_feedback(self) -> bool:
        return self.worker.network.last > 0 and Rules(self.settings.rule).has_feedback

    @property
    def saved_names(self) -> list[str]:
        """The tensors of a checkpoint."""
        worker = self.worker
        return worker.tensor_names + state_names(worker.network, self.settings.rule, worker.device.formulas.states)
