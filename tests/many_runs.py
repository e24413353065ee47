"""Trains each of a JSON list of settings, on the ranks of one job."""

import json
import sys

from dfa.cli.command import run_command


def main(world):
    from dfa.config.sources import resolve
    from dfa.training.console import Console
    from dfa.training.trainer import train

    for given in json.loads(sys.argv[1]):
        train(world, resolve(given), Console(False))


run_command(main)
