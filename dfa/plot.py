"""Draws run folders and benchmark results as PNG files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command
from dfa.errors import DfaError

if TYPE_CHECKING:
    from dfa.parallel.world import World


def plot(sources: list[Path], out: Path) -> list[Path]:
    from dfa.figures.results import plot_result
    from dfa.figures.runs import plot_runs
    from dfa.runs.folder import CONFIG, METRICS, RunFolder

    runs: list[RunFolder] = []
    results: list[Path] = []
    for source in sources:
        found = [RunFolder(path.parent) for path in [*source.glob(METRICS), *sorted(source.glob(f"*/{METRICS}"))]]
        files = (
            [source]
            if source.is_file()
            else []
            if found or (source / CONFIG).exists()
            else sorted(source.glob("*.json"))
        )
        if not found and not files:
            raise DfaError(f"{source} holds neither a run with a finished epoch nor a benchmark result")
        runs, results = runs + found, results + files
    out.mkdir(parents=True, exist_ok=True)
    try:
        return (plot_runs(runs, out) if runs else []) + [made for path in results for made in plot_result(path, out)]
    except (KeyError, IndexError) as error:
        raise DfaError(f"a run or result is incomplete: it lacks {error}") from None


def main(world: World) -> None:
    parser = Parser("plot", __doc__)
    parser.add_argument(
        "sources", nargs="+", type=Path, metavar="RUN", help="a run folder, a folder of runs, or results of dfa.bench"
    )
    parser.add_argument("--out", type=Path, default=Path("plots"), metavar="DIR", help="default: %(default)s")
    request = parser.parse_args()
    world.attempt(lambda: print(*plot(request.sources, request.out), sep="\n"), [0])


if __name__ == "__main__":
    run_command(main)
