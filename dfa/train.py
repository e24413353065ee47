"""Trains a feed-forward network with Direct Feedback Alignment or backprop, alone or under mpiexec."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command

if TYPE_CHECKING:
    from dfa.parallel.world import World


def main(world: World) -> None:
    from dfa.config.sources import add_flags, chosen
    from dfa.extend import load_plugin
    from dfa.training.console import Console
    from dfa.training.precedent import starting_settings
    from dfa.training.trainer import resume, train

    world.sole_run = True
    parser = Parser("train", __doc__)
    add_flags(parser)
    parser.add_argument(
        "--resume", metavar="DIR", help="continue a run from its last checkpoint, on any number of ranks"
    )
    parser.add_argument(
        "--plan", type=int, metavar="RANKS", help="print the placement and a forecast for this many ranks, and stop"
    )
    parser.add_argument("--hosts", default="1", metavar="N[,CORES]", help="for --plan (default: this machine alone)")
    parser.add_argument(
        "--link", metavar="MICROSECONDS,GB/S", help="for --plan: between hosts (default: gigabit Ethernet)"
    )
    parser.add_argument(
        "--advise",
        nargs="?",
        const="exact",
        choices=["exact", "stale"],
        help="choose --replicas, --placement and --micro-batches by their forecasts; stale may add a --delay too",
    )
    parser.add_argument("--plugin", metavar="FILE.py", help="run this file first, to add your own formulas")
    given = vars(parser.parse_args())
    (folder, plan, plugin), console = map(given.pop, ["resume", "plan", "plugin"]), Console(world.rank == 0)
    hosts, link, advise = map(given.pop, ["hosts", "link", "advise"])
    if plan is None and (link or hosts != "1"):
        parser.error("--hosts and --link need --plan. A run finds its own")
    if folder and advise:
        parser.error("--advise cannot go with --resume. Plan with --config, and give the advised flags")
    if folder and plan is not None:
        parser.error("--plan cannot go with --resume. To plan that run, give its config.toml as --config")
    if plugin:
        world.attempt(lambda: load_plugin(plugin))
    if plan is not None:
        from dfa.planning.advice import described_hosts, print_plan

        settings = world.from_root(lambda: starting_settings(given))
        world.attempt(lambda: print_plan(settings, plan, described_hosts(plan, hosts, link), advise, console), [0])
        return
    if folder:
        outcome = resume(world, folder, world.from_root(lambda: chosen(given)), console)
    else:
        settings = world.from_root(lambda: starting_settings(given))
        if advise:
            from dfa.planning.advice import advised

            settings = advised(world, settings, advise == "stale", console)
        outcome = train(world, settings, console)
    if outcome.signal:
        raise SystemExit(128 + outcome.signal)


if __name__ == "__main__":
    run_command(main)
