"""Searches the ways to use some ranks, for `--advise`, and prints `--plan`."""

from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter

import numpy as np

from dfa.basics.parts import ceil_div
from dfa.config.settings import Settings, flag
from dfa.config.values import integer, list_of, positive
from dfa.errors import DfaError
from dfa.parallel.simulator import Wire
from dfa.parallel.world import World
from dfa.planning.forecast import NETWORKS, Forecaster, Hosts, Plan
from dfa.rules import Rules
from dfa.training.console import Console
from dfa.training.effects import check_batches, check_replicas

WORTH_IT = 1.05
"""A more elaborate plan is advised only for this much gain."""
MOST_RANKS = 1024
"""That are simulated."""
_REHEARSED_SECONDS = 2
"""Of a whole step, above which one process is not timed: it may not even fit in memory."""
_PROBE_BYTES = 1 << 21


def candidates(forecaster: Forecaster, given: Plan, hosts: Hosts, stale: bool) -> Iterator[Plan]:
    """From the plainest to the most elaborate. Only with `stale` may one change the weights by more than rounding."""
    network, routes = forecaster.network, Rules(given.rule).routes
    may_delay = stale and "direct" in routes and "layerwise" not in routes
    if network.mixes_samples:  # its statistics depend on how a batch is cut
        counts = [given.replicas]
    else:
        counts = [count for count in range(1, min(given.ranks, forecaster.batch) + 1) if given.ranks % count == 0]
    for replicas in counts:
        ranks, rows = given.ranks // replicas, forecaster.batch // replicas
        stages = min(ranks, len(network.layers) + 1)
        placements = ["paper"]
        if 1 < ranks <= len(network.layers) and given.ranks > hosts.ranks_each:
            placements.append("layers")
        if len(network.layers) < ranks <= 2 * len(network.layers):
            placements.append("balanced")
        parts = [1] if stages == 1 else sorted({1, min(rows, stages, 8), min(rows, 2 * stages, 16)})
        for placement in placements:
            plain = given._replace(replicas=replicas, placement=placement)
            yield from (
                plain._replace(micro_batches=n) for n in ([given.micro_batches] if network.mixes_samples else parts)
            )
            if may_delay and stages > 1:
                yield from (plain._replace(delay=delay) for delay in sorted({ceil_div(stages, 2), stages}))


def best_plan(forecaster: Forecaster, plans: Iterator[Plan], hosts: Hosts) -> tuple[Plan, float]:
    """With its seconds a step."""
    best = next(plans)
    shortest = forecaster.forecast(best, hosts).step
    for plan in plans:
        if (step := forecaster.forecast(plan, hosts).step) * WORTH_IT < shortest:
            best, shortest = plan, step
    return best, shortest


def as_flags(plan: Plan) -> str:
    """Those that differ from the defaults."""
    changed = {name: value for name, value in plan.settings().items() if value != getattr(Settings, name)}
    return " ".join(f"{flag(name)} {value}" for name, value in changed.items())


def advised(world: World, settings: Settings, stale: bool, console: Console) -> Settings:
    """For this job's own ranks, hosts and link."""
    world.attempt(lambda: check_replicas(settings, world.size), [0])
    hosts = Hosts(len(world.neighbours), world.node_cores)
    if world.spans_hosts:
        hosts = hosts._replace(link=_measured_link(world))

    def search() -> Plan:
        alone = World()
        alone.own_cores, alone.spans_hosts = world.own_cores, world.spans_hosts  # so the run can use the same pool
        return _advice(Forecaster(settings, alone), Plan.of(settings, world.size), hosts, stale, console)

    return replace(settings, **world.from_root(search).settings())


def described_link(text: str) -> Wire:
    try:
        latency, bandwidth = list_of(positive)(text)
    except ValueError:
        raise DfaError("--link needs a latency in µs and a bandwidth in GB/s, such as 5,3.1") from None
    return Wire(latency * 1e-6, bandwidth * 1e9)


def described_hosts(ranks: int, hosts: str, link: str | None) -> Hosts:
    """From --plan's flags. The ranks are shared evenly."""
    if not 1 <= ranks <= 100_000:
        raise DfaError("--plan must be a number of ranks from 1 to 100,000")
    try:
        numbers = list_of(integer(1))(hosts)
        count, cores = numbers if len(numbers) > 1 else (*numbers, World().own_cores)
    except ValueError:
        raise DfaError("--hosts needs a number of hosts, and may add the cores of each, such as 4,16") from None
    return Hosts(ceil_div(ranks, count), cores, described_link(link) if link else NETWORKS["ethernet"])


def print_plan(settings: Settings, ranks: int, hosts: Hosts, advise: str | None, console: Console) -> None:
    check_replicas(settings, ranks)
    forecaster, plan = Forecaster(settings), Plan.of(settings, ranks)
    check_batches(settings, forecaster.outline.description, forecaster.batch)
    console.say(f"network  {forecaster.network}, {forecaster.network.parameters:,} parameters")
    if advise:
        plan = _advice(forecaster, plan, hosts, advise == "stale", console)
    schedule = forecaster.schedule(plan)
    forecast = forecaster.forecast(plan, hosts) if ranks <= MOST_RANKS else None
    for rank in range(ranks):
        work = f"{forecast.busy[rank] * 1e6:10,.1f} µs of work  " if forecast else ""
        console.say(f"rank {rank:<3} {work}{schedule.placement.describe(rank)}")
    if forecast:
        working = sum(forecast.busy) / forecast.step / ranks
        console.say(
            f"forecast {forecast.step * 1e6:,.1f} µs a step, simulated, with ranks at work for {working:.0%} of it"
        )
        if ranks > 1 and sum(forecast.busy) < _REHEARSED_SECONDS:
            alone = forecaster.forecast(Plan(1, plan.rule), Hosts(1, 1))
            console.say(f"         {alone.step / forecast.step:.2f}x the speed of one thread")
        link = f", and {hosts.link.latency * 1e6:g} µs and {hosts.link.bandwidth / 1e9:g} GB/s between hosts"
        console.say(f"assuming {hosts}, each core like this machine's{link if ranks > hosts.ranks_each else ''}")
    console.ideal_bound(forecaster.ideal_bound(plan), ranks)


def _advice(forecaster: Forecaster, given: Plan, hosts: Hosts, stale: bool, console: Console) -> Plan:
    if given.ranks > MOST_RANKS:
        raise DfaError(f"--advise takes up to {MOST_RANKS:,} ranks")
    kept = {name: value for name, value in given.settings().items() if name in forecaster.outline.settings.flagged}
    plans = dict.fromkeys(plan._replace(**kept) for plan in candidates(forecaster, given, hosts, stale))
    plan, step = best_plan(forecaster, iter(plans), hosts)
    console.say(f"advice   {as_flags(plan) or 'the default flags'}: {step * 1e6:,.0f} µs a step, simulated")
    return plan


def _measured_link(world: World) -> Wire:
    """Between rank 0 and the first rank of another host."""
    far = next(rank for rank, host in enumerate(world.nodes) if host != world.nodes[0])

    def one_way(size: int) -> float:
        began = perf_counter()
        world.move(world.move(np.zeros(size, np.uint8), 0, far), far, 0)
        return (perf_counter() - began) / 2

    small, large = (min(one_way(size) for _ in range(3)) for size in (1, _PROBE_BYTES))
    return Wire(small, _PROBE_BYTES / max(large - small, 1e-6))
