"""Predicts with a saved model, alone or under mpiexec. Prints the score when the data has targets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command

if TYPE_CHECKING:
    from dfa.parallel.world import World


def main(world: World) -> None:
    from dfa.cli.predictions import DEVICE_SETTINGS, predict_file
    from dfa.config.sources import add_flags

    world.sole_run = True
    parser = Parser("predict", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run folder or a model file")
    parser.add_argument("--data", required=True, metavar="NAME|PATH", help="anything that dfa.train reads")
    parser.add_argument(
        "--split", choices=["test", "train"], help="which part of the data (default: test, if it has one)"
    )
    parser.add_argument("--out", metavar="FILE.csv", help="one row an input, in order")
    parser.add_argument("--probabilities", action="store_true", help="add a column to --out for each class")
    parser.add_argument("--confusion", metavar="FILE.csv", help="write the confusion matrix")
    add_flags(parser, ["header", *DEVICE_SETTINGS])
    predict_file(world, parser.parse_args())


if __name__ == "__main__":
    run_command(main)
