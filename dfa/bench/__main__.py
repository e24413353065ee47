"""Measures and predicts speed. Results go to results/HARDWARE/, as JSON, tables and plots.

  speedup     (the default) trains on several rank counts, against one process
  scaling     the same as a full report: strong and weak, by layers and by replicas
  simulate    predicts the speed-up on other machines, and recommends settings
  links       times two hosts with a slow link, beside PyTorch
  peers       times JAX, PyTorch and scikit-learn on the same work
  blocks      checks and times transformers and residual networks, beside JAX and PyTorch
  gpu         checks a GPU's results, and times it beside JAX and PyTorch
  threads     times one process on 1, 2, 4… cores, beside JAX and PyTorch
  accuracy    trains the presets that match published results
  depth       trains transformers, residual and deep networks under each rule, beside frozen controls
  bf16        compares --precision bf16 with float32, and with the peers' bf16
  stability   trains random architectures and tasks, and measures what a delay costs
  gestures    compares the stroke features
  interfaces  times table loading, the estimators and users' formulas
  tensor      times a step written with dfa.tensor, beside JAX
  startup     times the default job cold, on 15 ranks, and beside busy programs
  plans       computes what the CPU's plans allow on up to 64 threads
  profile     varies each of the CPU's tuning constants

Each has its own --help.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dfa.cli.command import Parser, run_command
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
    add_flags(parser, without=["out", "rule", "micro_batches", "delay", "replicas"])
    return parser


def _take(given: dict[str, Any], name: str, parse: Callable[[str], T]) -> tuple[T, ...]:
    from dfa.config.settings import flag
    from dfa.config.values import list_of

    try:
        return list_of(parse)(given.pop(name))
    except ValueError as error:
        raise DfaError(f"each of {flag(name)} must be {error}") from None


def _finish(path: Path, kind: str, result: dict[str, Any], text: str) -> None:
    from dfa.bench.jobs import save_result
    from dfa.figures.results import plot_result

    save_result(path, kind, result)
    path.with_suffix(".md").write_text(text.rstrip() + "\n", encoding="utf-8")
    print(text, "saved", sep="\n\n", end=" ")
    print(path, path.with_suffix(".md"), *plot_result(path, path.parent), sep=", ")


def _data_parser(mode: str, about: str | None, parts: Collection[str] = (), cifar10: bool = False) -> Parser:
    parser = _parser(mode, about)
    parser.add_argument("--mnist", default="mnist", metavar="NAME|PATH")
    if cifar10:
        parser.add_argument("--cifar10", default="cifar10", metavar="NAME|PATH")
        parser.add_argument("--fashion-mnist", default="fashion-mnist", metavar="NAME|PATH")
    if parts:
        parser.add_argument(
            "--parts", default=",".join(parts), help="the others keep their saved results (default: %(default)s)"
        )
    return parser


def _saved(path: Path) -> dict[str, Any]:
    from dfa.basics.files import read_json

    return read_json(path) if path.exists() else {}


def scaling(arguments: list[str]) -> None:
    from dfa.basics.machine import own_core_count

    cores = max(2, own_core_count())
    ranks = ",".join(map(str, sorted({cores, *(2**power for power in range(1, cores.bit_length()))})))
    report = ["--name=scaling", "--rule=dfa", "--micro-batches=4", f"--delay={cores // 2}", "--replicas", "--weak"]
    speedup([f"--ranks={ranks}", *report, *arguments])


def speedup(arguments: list[str]) -> None:
    from dfa.bench import jobs, speedup
    from dfa.config.sources import chosen
    from dfa.config.values import integer, one_of
    from dfa.planning.forecast import Plan

    parser = _training_parser("speedup", __doc__, "2,3,5,15")
    parser.add_argument("--rule", default="dfa,backprop", metavar="RULE,…", help="default: %(default)s")
    parser.add_argument("--micro-batches", default="1", metavar="M,M…", help="schedules to add")
    parser.add_argument("--delay", default="0", metavar="D,D…", help="schedules to add")
    parser.add_argument("--replicas", action="store_true", help="add data parallelism, with a replica a rank")
    parser.add_argument("--weak", action="store_true", help="repeat all with a batch that grows with the ranks")
    parser.add_argument("--repeats", default="3", metavar="N")
    given = vars(parser.parse_args(arguments))
    ranks, rules = _take(given, "ranks", integer(1, 4096)), _take(given, "rule", one_of(["dfa", "backprop"]))
    schedules = [(count, 0) for count in (1, *_take(given, "micro_batches", integer(1, 256)))]
    schedules += [(1, delay) for delay in _take(given, "delay", integer(0, 1024))]
    repeats, launcher, out, name = _take(given, "repeats", integer(1))[0], *map(given.pop, ["launcher", "out", "name"])
    replicas, weak = given.pop("replicas"), given.pop("weak")
    settings = chosen(given)
    if not settings.get("steps"):
        settings.setdefault("epochs", 3)
    common = {name: settings[name] for name in ("placement", "transport") if name in settings}
    plans = [
        Plan(count, rule, micro_batches, delay, **common)
        for rule, (micro_batches, delay), count in product(rules, dict.fromkeys(schedules), ranks)
        if not (delay and rule == "backprop")
    ]
    if replicas:
        plans += [Plan(count, rule, replicas=count, **common) for rule, count in product(rules, ranks)]
    result = speedup.measure(settings, plans, repeats, launcher, weak)
    _finish(jobs.result_path(out, name), "speedup", result, speedup.as_table(result))


def simulate(arguments: list[str]) -> None:
    from dfa.bench import jobs, simulated
    from dfa.config.sources import resolve
    from dfa.config.values import integer, one_of
    from dfa.parallel.simulator import Wire
    from dfa.planning.advice import described_link
    from dfa.planning.forecast import NETWORKS, Forecaster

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
        machines["your link"] = described_link(given["link"])
    ranks, (ranks_a_host, *_) = _take(given, "ranks", integer(1, 1024)), _take(given, "ranks_a_host", integer(1))
    _, _, out, name = map(given.pop, ["link", "launcher", "out", "name"])
    result = simulated.simulate_curves(Forecaster(resolve(given)), machines, ranks, ranks_a_host)
    _finish(jobs.result_path(out, name), "simulated", result, simulated.as_table(result))


def links(arguments: list[str]) -> None:
    from dfa.bench import jobs, links

    parser = _parser("links", links.__doc__)
    parser.add_argument("--fashion-mnist", default="fashion-mnist", metavar="NAME|PATH")
    parser.add_argument("--text", default="shakespeare.txt", metavar="PATH", help="Tiny Shakespeare")
    launcher = "scripts/two_hosts.sh {rate} mpiexec -n {ranks}"
    parser.add_argument("--launcher", default=launcher, metavar="COMMAND", help="default: %(default)s")
    request = parser.parse_args(arguments)
    result = links.measure(vars(request), request.launcher)
    _finish(jobs.result_path(request.out, request.name), "links", result, links.as_table(result))


def peers(arguments: list[str]) -> None:
    from dfa.bench import jobs, peers, peers_table
    from dfa.config.values import one_of

    parser = _data_parser("peers", peers.__doc__, peers.PARTS, cifar10=True)
    given = vars(parser.parse_args(arguments))
    path = jobs.result_path(given["out"], given["name"])
    result = peers.run(path, _saved(path), _take(given, "parts", one_of(peers.PARTS)), given)
    _finish(path, "peers", result, peers_table.tables(result))


def gpu(arguments: list[str]) -> None:
    from dfa.bench import gpu, gpu_table, jobs
    from dfa.config.values import one_of

    parser = _data_parser("gpu", gpu.__doc__, gpu.PARTS, cifar10=True)
    given = vars(parser.parse_args(arguments))
    path = jobs.result_path(given["out"], given["name"], gpu.card().name)
    result = gpu.run(path, _saved(path), _take(given, "parts", one_of(gpu.PARTS)), given)
    _finish(path, "gpu", result, gpu_table.tables(result))


def threads(arguments: list[str]) -> None:
    from dfa.bench import jobs, threads

    parser = _data_parser("threads", threads.__doc__, cifar10=True)
    given = vars(parser.parse_args(arguments))
    result = threads.measure(given)
    _finish(jobs.result_path(given["out"], given["name"]), "threads", result, threads.as_table(result))


def plans(arguments: list[str]) -> None:
    from dfa.bench import jobs, plans

    request, result = _parser("plans", plans.__doc__).parse_args(arguments), plans.measure()
    _finish(jobs.result_path(request.out, request.name), "plans", result, plans.as_table(result))


def blocks(arguments: list[str]) -> None:
    from dfa.bench import blocks, jobs

    request, result = _parser("blocks", blocks.__doc__).parse_args(arguments), blocks.measure()
    _finish(jobs.result_path(request.out, request.name), "blocks", result, blocks.as_table(result))


def startup(arguments: list[str]) -> None:
    from dfa.bench import jobs, startup

    request, result = _parser("startup", startup.__doc__).parse_args(arguments), startup.measure()
    _finish(jobs.result_path(request.out, request.name), "startup", result, startup.as_table(result))


def profile(arguments: list[str]) -> None:
    from dfa.bench import jobs, profile

    given = vars(_data_parser("profile", profile.__doc__, cifar10=True).parse_args(arguments))
    result = profile.measure(given)
    _finish(jobs.result_path(given["out"], given["name"]), "profile", result, profile.as_table(result))


def accuracy(arguments: list[str]) -> None:
    from dfa.bench import accuracy, jobs
    from dfa.config.values import one_of

    parser = _data_parser("accuracy", accuracy.__doc__, accuracy.ROWS, cifar10=True)
    parser.add_argument(
        "--note", action="append", help="a remark to put under the table, such as where the data came from"
    )
    parser.add_argument("--missing", action="store_true", help="run only the cells that the saved table lacks")
    given = vars(parser.parse_args(arguments))
    path = jobs.result_path(given["out"], given["name"])
    result = _saved(path) or {"rows": {}, "notes": [], "hardware": jobs.hardware()}
    result["notes"] = given["note"] or result["notes"]
    for preset in _take(given, "parts", one_of(accuracy.ROWS)):
        known = result["rows"].get(preset, {}) if given["missing"] else {}
        result["rows"][preset] = accuracy.measure_row(preset, given, known, result["hardware"])
        jobs.save_result(path, "accuracy", result)
    _finish(path, "accuracy", result, accuracy.as_table(result))


def depth(arguments: list[str]) -> None:
    from dfa.bench import depth, jobs
    from dfa.config.values import one_of

    parser = _data_parser("depth", depth.__doc__, depth.PARTS, cifar10=True)
    parser.add_argument("--text", default="shakespeare.txt", metavar="PATH", help="Tiny Shakespeare")
    parser.add_argument("--note", action="append", help="a remark to put under the tables")
    given = vars(parser.parse_args(arguments))
    path = jobs.result_path(given["out"], given["name"])
    result = {"hardware": jobs.hardware()} | _saved(path)
    result["notes"] = given["note"] or result.get("notes", [])
    for part in _take(given, "parts", one_of(depth.PARTS)):
        result[part] = depth.PARTS[part](given)
        jobs.save_result(path, "depth", result)
    _finish(path, "depth", result, depth.as_table(result))


def bf16(arguments: list[str]) -> None:
    from dfa.bench import bf16, jobs

    parser = _data_parser("bf16", bf16.__doc__, cifar10=True)
    given = vars(parser.parse_args(arguments))
    result = bf16.measure(given)
    _finish(jobs.result_path(given["out"], given["name"]), "bf16", result, bf16.as_table(result))


def stability(arguments: list[str]) -> None:
    from dfa.bench import jobs, stability
    from dfa.config.values import one_of

    given = vars(_data_parser("stability", stability.__doc__, stability.PARTS).parse_args(arguments))
    path = jobs.result_path(given["out"], given["name"])
    parts = _take(given, "parts", one_of(stability.PARTS))
    result = _saved(path) | {part: stability.PARTS[part](given["mnist"]) for part in parts}
    _finish(path, "stability", result, stability.as_table(result))


def gestures(arguments: list[str]) -> None:
    from dfa.bench import gestures, jobs

    parser = _parser("gestures", gestures.__doc__)
    for flag in "--data", "--test-data":
        parser.add_argument(flag, required=True, metavar="STROKES.csv")
    request = parser.parse_args(arguments)
    result = gestures.measure(request.data, request.test_data)
    _finish(jobs.result_path(request.out, request.name), "gestures", result, gestures.as_table(result))


def interfaces(arguments: list[str]) -> None:
    from dfa.bench import jobs

    parser = _data_parser("interfaces", "Times table loading, the estimators and users' formulas. Needs scikit-learn.")
    parser.add_argument("--tables", metavar="FOLDER", help="with iris, penguins, winequality-red and abalone, as CSV")
    request = parser.parse_args(arguments)
    try:
        from dfa.bench import interfaces
    except ModuleNotFoundError as error:
        raise DfaError(f"{error.name} is not installed. Install the `sklearn` extra") from None
    result = interfaces.measure(request.mnist, request.tables)
    _finish(jobs.result_path(request.out, request.name), "interfaces", result, interfaces.as_table(result))


def tensor(arguments: list[str]) -> None:
    from dfa.bench import jobs

    request = _parser("tensor", "Times a step written with dfa.tensor, beside JAX.").parse_args(arguments)
    try:
        from dfa.bench import tensor
    except ModuleNotFoundError as error:
        raise DfaError(f"{error.name} is not installed. Install the `peers` extra") from None
    result = tensor.measure()
    _finish(jobs.result_path(request.out, request.name), "tensor", result, tensor.as_table(result))


def main(world: World) -> None:
    if world.size > 1:
        raise SharedError("run dfa.bench without mpiexec: it launches its own jobs")
    every = [
        speedup,
        scaling,
        simulate,
        links,
        peers,
        gpu,
        threads,
        accuracy,
        bf16,
        stability,
        gestures,
        interfaces,
        tensor,
    ]
    every += [blocks, depth, startup, plans, profile]
    modes = {mode.__name__: mode for mode in every}
    arguments = sys.argv[1:]
    modes[arguments.pop(0) if arguments and arguments[0] in modes else "speedup"](arguments)


if __name__ == "__main__":
    run_command(main)
