"""The `dfa` command: `dfa train ...` is `python -m dfa.train ...`."""

import argparse
import runpy
import sys
from importlib.metadata import version

COMMANDS = ("train", "predict", "generate", "plot", "bench", "export", "demo", "doctor")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dfa", description="Direct Feedback Alignment on MPI and OpenCL.")
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    parser.add_argument("--version", action="version", version=version("dfa-trainer"))
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    runpy.run_module(f"dfa.{command}", run_name="__main__")


if __name__ == "__main__":
    main()
