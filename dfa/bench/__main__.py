"""Measures and predicts speed. Results go to results/HARDWARE/, as JSON, tables and plots.

  speedup   (the default) trains on several rank counts, against one process
  simulate  predicts the speed-up on other machines, and recommends settings
  peers     times JAX, PyTorch and scikit-learn on the same work

Each has its own --help.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dfa.command import Parser, run_command
from dfa.errors import DfaError, SharedError

if TYPE_CHECKING:
    from dfa.parallel.world import World

T = TypeVar("T")


def _parser(mode: str, about: str | None) -> Parser:
    parser = Parser(f"bench {mode}", about)
    parser.add_argument("--out", metavar="DIR", help="default: results/HARDWARE")
    parser.add_argument("--name", default=mode, help="of the result's files")
    return parser


def _training_parser(mode: str, about: str | None, ranks: str) -> Parser:
    from dfa.config.sources import add_flags

    parser = _parser(mode, about)
    parser.add_argument("--ranks", default=ranks, metavar="N,N…", help="default: %(default)s")
    parser.add_argument("--launcher", metavar="COMMAND", help="such as 'srun -n {ranks}' (default: mpiexec)")
    add_flags(parser, without=["out", "rule", "micro_batches", "delay"])
    return parser


def _take(given: dict[str, Any], name: str, parse: Callable[[str], T]) -> tuple[T, ...]:
    from dfa.config.settings import flag
    from dfa.config.values import list_of

    try:
        return list_of(parse)(given.pop(name))
    except ValueError as error:
        raise DfaError(f"each of {flag(name)} must be {error}") from None


def _finish(path: Path, kind: str, result: dict[str, Any]) -> None:
    from dfa.bench.jobs import save_result
    from dfa.plots.results import plot_result

    save_result(path, kind, result)
    print("saved", path, *plot_result(path, path.parent), sep="\n  ")


def speedup(arguments: list[str]) -> None:
    from dfa.bench import jobs, speedup
    from dfa.bench.prediction import Plan
    from dfa.config.sources import chosen
    from dfa.config.values import integer, one_of

    parser = _training_parser("speedup", __doc__, "2,3,5,15")
    parser.add_argument("--rule", default="dfa,backprop", metavar="RULE,…", help="default: %(default)s")
    parser.add_argument("--micro-batches", default="1", metavar="M,M…", help="schedules to add")
    parser.add_argument("--delay", default="0", metavar="D,D…", help="schedules to add")
    parser.add_argument("--repeats", default="3", metavar="N")
    given = vars(parser.parse_args(arguments))
    ranks, rules = _take(given, "ranks", integer(1, 4096)), _take(given, "rule", one_of(["dfa", "backprop"]))
    schedules = [(count, 0) for count in (1, *_take(given, "micro_batches", integer(1, 256)))]
    schedules += [(1, delay) for delay in _take(given, "delay", integer(0, 1024))]
    repeats, launcher, out, name = _take(given, "repeats", integer(1))[0], *map(given.pop, ["launcher", "out", "name"])
    settings = {"epochs": 3} | chosen(given)
    plans = [
        Plan(count, rule, micro_batches, delay, settings.get("placement", "paper"))
        for rule, (micro_batches, delay), count in product(rules, dict.fromkeys(schedules), ranks)
        if not (delay and rule == "backprop")
    ]
    result = speedup.measure(settings, plans, repeats, launcher)
    path = jobs.result_path(out, name)
    path.with_suffix(".md").write_text(speedup.as_table(result) + "\n", encoding="utf-8")
    print(speedup.as_table(result))
    _finish(path, "speedup", result)


def simulate(arguments: list[str]) -> None:
    from dfa.bench import jobs, simulated
    from dfa.bench.prediction import NETWORKS, Forecaster, Wires
    from dfa.config.sources import resolve
    from dfa.config.values import integer, one_of, positive
    from dfa.parallel.simulator import Wire

    parser = _training_parser("simulate", simulated.__doc__, "1,2,4,8,16,32,64,128,256")
    machines: dict[str, Wire | None] = {"shared-memory": None, **NETWORKS}
    parser.add_argument("--machine", default=",".join(machines), metavar="NAME,…", help="default: %(default)s")
    parser.add_argument("--ranks-a-host", default="16", metavar="N", help="on a network (default: %(default)s)")
    parser.add_argument(
        "--link", metavar="MICROSECONDS,GB/S", help="also simulate a network with this latency and bandwidth"
    )
    given = vars(parser.parse_args(arguments))
    machines = {name: machines[name] for name in _take(given, "machine", one_of(machines))}
    if given["link"]:
        link = _take(given, "link", positive)
        if len(link) != 2:
            raise DfaError("--link needs a latency and a bandwidth, such as 5,3.1")
        machines["your link"] = Wire(link[0] * 1e-6, link[1] * 1e9)
    ranks, (ranks_a_host, *_) = _take(given, "ranks", integer(1, 1024)), _take(given, "ranks_a_host", integer(1))
    launcher, out, name = map(given.pop, ["launcher", "out", "name"])
    settings = resolve({key: value for key, value in given.items() if key != "link"})
    result = simulated.simulate_curves(
        Forecaster(settings), Wires.measure(settings.device, launcher), machines, ranks, ranks_a_host
    )
    print(*simulated.recommendations(result), sep="\n")
    _finish(jobs.result_path(out, name), "simulated", result)


def peers(arguments: list[str]) -> None:
    from dfa.bench import jobs, peers, peers_table

    parser = _parser("peers", peers.__doc__)
    parser.add_argument("--mnist", default="mnist", metavar="NAME|PATH")
    parser.add_argument("--cifar10", default="cifar10", metavar="NAME|PATH")
    parser.add_argument(
        "--parts", default=",".join(peers.PARTS), help="the others keep their saved results (default: %(default)s)"
    )
    parser.add_argument(
        "--device", default="opencl:cpu", choices=["opencl:cpu", "opencl:gpu"], help="a GPU is timed beside CUDA"
    )
    given = vars(parser.parse_args(arguments))
    from dfa.config.values import one_of

    path = jobs.result_path(given["out"], given["name"] + "-gpu" * (given["device"] == "opencl:gpu"))
    result = peers.run(path, _take(given, "parts", one_of(peers.PARTS)), given)
    path.with_suffix(".md").write_text(peers_table.tables(result), encoding="utf-8")
    print(peers_table.tables(result))
    _finish(path, "peers", result)


def main(world: World) -> None:
    if world.size > 1:
        raise SharedError("run dfa.bench without mpiexec: it launches its own jobs")
    modes = {"speedup": speedup, "simulate": simulate, "peers": peers}
    arguments = sys.argv[1:]
    modes[arguments.pop(0) if arguments and arguments[0] in modes else "speedup"](arguments)


if __name__ == "__main__":
    run_command(main)
