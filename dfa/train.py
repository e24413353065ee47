"""Trains a feed-forward network with Direct Feedback Alignment or backprop, alone or under mpiexec."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dfa.command import Parser, run_command

if TYPE_CHECKING:
    from dfa.parallel.world import World


def main(world: World) -> None:
    from dfa.config.sources import add_flags, resolve
    from dfa.training.console import Console
    from dfa.training.run import print_plan
    from dfa.training.trainer import train

    parser = Parser("train", __doc__)
    add_flags(parser)
    parser.add_argument("--plan", type=int, metavar="RANKS", help="print the placement on this many ranks, and stop")
    given = vars(parser.parse_args())
    plan, console = given.pop("plan"), Console(world.rank == 0)
    settings = world.from_root(lambda: resolve(given))
    if plan is None:
        train(world, settings, console)
    else:
        print_plan(world, settings, plan, console)


if __name__ == "__main__":
    run_command(main)
