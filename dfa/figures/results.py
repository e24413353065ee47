"""Benchmark results. Measured points are filled markers; simulated and modelled figures are broken lines."""

from collections.abc import Callable
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np

from dfa.basics.files import read_json
from dfa.errors import DfaError
from dfa.figures.style import colour, logarithmic, panels, save

Result = dict[str, Any]


def plot_result(path: Path, out: Path) -> list[Path]:
    result = read_json(path)
    plotters: dict[str, Callable[[Result, Path], list[Path]]] = {
        "speedup": _speedup,
        "simulated": _simulated,
        "links": _links,
        "peers": _peers,
        "stability": _stability,
        "gestures": _gestures,
        **dict.fromkeys(
            [
                "accuracy",
                "bf16",
                "blocks",
                "depth",
                "gpu",
                "interfaces",
                "plans",
                "profile",
                "startup",
                "tensor",
                "threads",
            ],
            lambda result, path: [],
        ),
    }
    if str(result.get("kind")) not in plotters:
        raise DfaError(f"{path} is not a result of dfa.bench")
    return plotters[result["kind"]](result, out / f"{path.stem}.png")


def _speedup(result: Result, path: Path) -> list[Path]:
    figure, (axes,) = panels(
        f"Speed-up of {result['network']}, batch {result['batch']}\n{result['hardware']}", size=(8, 4)
    )
    rows = result["rows"]
    parallel = [row for row in rows if row["ranks"] > 1]
    for index, (rule, schedule) in enumerate(dict.fromkeys((row["rule"], row["schedule"]) for row in parallel)):
        own = [row for row in parallel if (row["rule"], row["schedule"]) == (rule, schedule)]
        ranks = [1, *(row["ranks"] for row in own)]
        axes.plot(
            ranks,
            [1, *(row["speedup"] for row in own)],
            "o-",
            color=colour(index),
            label=f"{rule}, {schedule}: measured",
        )
        if schedule == "synchronous":
            axes.plot(
                ranks,
                [1, *(row["paper_model"] for row in own)],
                ":",
                color=colour(index),
                label=f"{rule}: the paper's model",
            )
    best = max((row for row in rows if row["ranks"] == 1), key=lambda row: row["speedup"])
    if best["threads"] > 1:
        axes.axhline(
            best["speedup"],
            color="black",
            linewidth=0.8,
            label=f"{best['rule']}, one process of {best['threads']} threads: measured",
        )
    most = max(row["ranks"] for row in rows)
    if crowded := [row["ranks"] for row in parallel if row["crowded"]]:
        axes.axvspan(min(crowded) - 0.5, most + 0.5, color="black", alpha=0.05, label="more ranks than cores")
    axes.set(
        xlabel="ranks",
        ylabel="speed-up over one thread of the same rule",
        ylim=(0, None),
        xticks=sorted({row["ranks"] for row in rows}),
    )
    figure.legend(loc="outside right center")
    return [save(figure, path)]


def _simulated(result: Result, path: Path) -> list[Path]:
    machines = list(dict.fromkeys(row["machine"] for row in result["rows"]))
    title = (
        f"SIMULATED speed-up of {result['network']}, batch {result['batch']}\n"
        f"from task times measured on {result['hardware']}"
    )
    figure, axes = panels(title, 1, len(machines), size=(3.6, 4), sharey=True)
    for panel, machine in zip(axes, machines, strict=True):
        rows = [row for row in result["rows"] if row["machine"] == machine]
        for index, curve in enumerate(dict.fromkeys(row["curve"] for row in rows)):
            points = [(row["ranks"], row["speedup"]) for row in rows if row["curve"] == curve]
            panel.plot(
                *zip(*points, strict=True),
                "o--",
                fillstyle="none",
                markersize=4,
                color=colour(index),
                label=f"{curve} (simulated)",
            )
        panel.plot(
            *zip(*result["paper_model"], strict=True), ":", color="black", label="the paper's model (free messages)"
        )
        logarithmic(panel, "xy", 2)
        panel.set(
            title=f"{machine}, {result['ranks_a_host']} ranks a host" if result["wires"][machine] else machine,
            xlabel="ranks",
        )
    axes[0].set_ylabel("speed-up over one thread")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return [save(figure, path)]


def _links(result: Result, path: Path) -> list[Path]:
    cases = list(dict.fromkeys((row["problem"], row["rate"]) for row in result["rows"]))
    title = f"Seconds to a fixed validation loss, across two network namespaces\n{result['hardware']}"
    figure, axes = panels(title, len(result["targets"]), len(cases) // len(result["targets"]), (4.6, 2.9), sharey=True)
    for panel, case in zip(axes, cases, strict=True):
        rows = [row for row in result["rows"] if (row["problem"], row["rate"]) == case][::-1]
        seconds = [(row["steps"] or 0) * row["step"] for row in rows]
        colours = [colour(1 if row["name"].startswith("PyTorch") else 0) for row in rows]
        bars = panel.barh([row["name"] for row in rows], seconds, color=colours)
        panel.bar_label(bars, [f"{value:.1f}" if value else "never" for value in seconds], padding=3)
        panel.set(title=f"{case[0]} to {result['targets'][case[0]]}, at {case[1]}/s", xlim=(0, 1.15 * max(seconds)))
    return [save(figure, path)]


def _peers(result: Result, path: Path) -> list[Path]:
    made = []
    if rows := result.get("standard", []) + result.get("convolution", []):
        figure, (axes,) = panels(
            f"Time for a DFA step, as a multiple of ours (lower is faster)\n{result['hardware']}", size=(9, 4.6)
        )
        names = list(dict.fromkeys(name for row in rows for name in row["step"]["dfa"] if not name.startswith("dfa (")))
        for index, name in enumerate(names):
            ratios = [row["step"]["dfa"].get(name, np.nan) / row["step"]["dfa"]["dfa"] for row in rows]
            bars = axes.barh(
                np.arange(len(rows)) + (index - (len(names) - 1) / 2) * 0.2,
                ratios,
                0.19,
                color=colour(index),
                label=name,
            )
            ours = [f"{row['step']['dfa']['dfa'] * 1e6:,.0f} µs" for row in rows]
            axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios] if index else ours, padding=2, fontsize=7)
        axes.set_yticks(range(len(rows)), [fill(row["workload"], 34) for row in rows])
        axes.invert_yaxis()
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside lower center", ncols=len(names))
        made.append(save(figure, path))
    if sweeps := result.get("sweeps"):
        figure, grid = panels(f"DFA's speed against size\n{result['hardware']}", 1, len(sweeps), size=(3.6, 3.4))
        for panel, (across, points) in zip(grid, sweeps.items(), strict=True):
            for index, name in enumerate(points[0]["seconds"]):
                panel.plot(
                    [p["size"] for p in points],
                    [p["seconds"][name] * 1e3 for p in points],
                    "o-",
                    color=colour(index),
                    label=name,
                )
            logarithmic(panel, "xy")
            panel.set(xlabel=across, ylabel="ms an epoch" if across == "samples" else "ms a step")
        grid[0].legend()
        made.append(save(figure, path.with_stem(f"{path.stem}-sweeps")))
    return made


def _stability(result: Result, path: Path) -> list[Path]:
    rows = result.get("architectures", [])[1:]
    figure, (axes,) = panels(f"{len(rows)} random architectures on mnist14, with default settings", size=(7, 3.4))
    depths = [row["layers"].count(",") + 1 for row in rows]
    axes.vlines(depths, [row["dfa"] for row in rows], [row["backprop"] for row in rows], color="0.8", zorder=1)
    labels = {"dfa": "DFA, B from the initial weights", "backprop": "backprop", "frozen": "middle frozen"}
    for index, rule in enumerate(name for name in labels if all(name in row for row in rows)):
        axes.scatter(depths, [row[rule] for row in rows], s=16, color=colour(index), label=labels[rule])
    axes.set(xlabel="hidden layers (widths 16 to 1,024)", ylabel="test accuracy (%)")
    axes.legend()
    return [save(figure, path)] if rows else []


def _gestures(result: Result, path: Path) -> list[Path]:
    figure, grid = panels("Stroke features, in the original recipe", 1, 2, sharey=True)
    for panel, optimizer in zip(grid, dict.fromkeys(run["optimizer"] for run in result["runs"]), strict=True):
        for index, run in enumerate(run for run in result["runs"] if run["optimizer"] == optimizer):
            epochs = 5 * np.arange(1, len(run["validation"]) + 1)
            panel.plot(
                epochs, run["validation"], color=colour(index), label=f"{run['features']} (test {run['test']:.1f}%)"
            )
        panel.set(title=optimizer, xlabel="epoch (full batch)")
        panel.legend(loc="lower right")
    grid[0].set_ylabel("validation accuracy (%)")
    return [save(figure, path)]
