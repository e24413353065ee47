"""Trains each of a JSON list of settings, on the ranks of one job. A plugin may follow."""

import json
import runpy
import sys

from dfa.cli.command import run_command


def main(world):
    from dfa.config.sources import resolve
    from dfa.training.console import Console
    from dfa.training.trainer import train

    if sys.argv[2]:
        runpy.run_path(sys.argv[2])
    for given in json.loads(sys.argv[1]):
        train(world, resolve(given), Console(False))


run_command(main)
