"""Learning curves, time by rank, and timelines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from dfa.basics.files import read_json
from dfa.config.settings import as_text
from dfa.config.sources import read_toml
from dfa.figures.style import ACTIVITIES, colour, logarithmic, panels, save
from dfa.runs.folder import CONFIG, DIAGNOSTICS, SUMMARY, TRACE, Row, RunFolder

_LABELLED_SHARE = 120
"""A task gets its step's number if it is longer than the timeline over this."""


def plot_runs(folders: Sequence[RunFolder], out: Path) -> list[Path]:
    made = [_curves(folders, out / "learning.png")]
    for index, folder in enumerate(folders):
        name = folder.path.resolve().name
        if any(other.path.resolve().name == name for other in folders[:index]):
            name += f"-{index}"
        if (folder.path / SUMMARY).exists():
            made.append(_time_by_rank(folder.summary(), out / f"ranks-{name}.png"))
        if (folder.path / DIAGNOSTICS).exists():
            made.append(_diagnostics(folder.metrics(DIAGNOSTICS), name, out / f"diagnostics-{name}.png"))
        if (folder.path / TRACE).exists():
            made.append(_timeline(read_json(folder.path / TRACE)["traceEvents"], name, out / f"timeline-{name}.png"))
    return made


def groups(folders: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """Runs that differ only by seed form a group, named by what sets it apart from the others."""
    configs = [read_toml(folder.path / CONFIG) for folder in folders]
    for config, folder in zip(configs, folders, strict=True):
        config["ranks"] = folder.summary()["ranks"] if (folder.path / SUMMARY).exists() else None
    names = dict.fromkeys(
        name
        for config in configs
        for name in config
        if name not in ("seed", "rule", "feedback", "trace", "diagnostics", "checkpoint_seconds", "derived", "keep")
    )
    varying = [name for name in names if len(_values_of(name, configs)) > 1]
    grouped: dict[str, list[RunFolder]] = {}
    for config, folder in zip(configs, folders, strict=True):
        details = (f"{name.replace('_', ' ')} {_short(config.get(name))}" for name in varying)
        grouped.setdefault(", ".join([_rule_of(config), *details]), []).append(folder)
    return grouped


def _rule_of(config: dict[str, Any]) -> str:
    rule, feedback = _short(tuple(config["rule"].split(","))), config.get("feedback")
    if not feedback or rule in ("backprop", "frozen", "local"):
        return rule
    return f"{rule}, B from the initial weights" if feedback == "aligned" else f"{rule}, {feedback} B"


def _values_of(name: str, configs: list[dict[str, Any]]) -> set[str]:
    return {as_text(config.get(name)) for config in configs}


def _short(value: object) -> str:
    items = value if isinstance(value, tuple) else [value]
    text = [f"{item:.3g}" if isinstance(item, float) else str(item).rpartition("/")[2] for item in items]
    return ",".join(text if len(text) < 6 else [*text[:2], "…", text[-1]])


def _curves(folders: Sequence[RunFolder], path: Path) -> Path:
    figure, axes = panels("Learning curves", 2, 2, sharey="row")
    for index, (label, group) in enumerate(groups(folders).items()):
        runs = [folder.metrics() for folder in group]
        epochs = min(map(len, runs))
        columns = {name: np.array([[row[name] for row in run[:epochs]] for run in runs]) for name in runs[0][0]}
        split = "val" if np.isfinite(columns["val_loss"]).all() else "train"
        quality = "accuracy" if np.isfinite(columns[f"{split}_accuracy"]).all() else "loss"
        score = columns[f"{split}_{quality}"] * (100 if quality == "accuracy" else 1)
        if len(group) > 1:
            label += f" (mean and range of {len(group)} seeds)"
        across = np.arange(1, epochs + 1), columns["train_seconds"].mean(axis=0).cumsum()
        for panel, (values, x) in zip(
            axes, [(v, x) for v in (score, columns["train_loss"]) for x in across], strict=True
        ):
            panel.plot(x, values.mean(axis=0), color=colour(index), label=label, marker="." if epochs < 40 else "")
            panel.fill_between(x, values.min(axis=0), values.max(axis=0), color=colour(index), alpha=0.2, linewidth=0)
        axes[0].set_ylabel(
            f"{'validation' if split == 'val' else 'training'} {quality}" + (" (%)" if quality == "accuracy" else "")
        )
    axes[2].set(ylabel="training loss", xlabel="epoch")
    axes[3].set_xlabel("seconds of training")
    logarithmic(axes[2], "y")
    for panel in axes[0], axes[2]:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center")
    return save(figure, path)


def _diagnostics(rows: list[Row], name: str, path: Path) -> Path:
    measures = {"angle": "angle to the true gradient (°)", "weight_norm": "weight norm", "dead": "share of dead units"}
    figure, axes = panels(f"Diagnostics: {name}", 1, 3, size=(3.4, 3))
    layers = sorted({int(row["layer"]) for row in rows})
    for panel, (key, label) in zip(axes, measures.items(), strict=True):
        for layer in layers:
            points = [(row["epoch"], row[key]) for row in rows if row["layer"] == layer]
            named = layer in layers[:: 1 + len(layers) // 10]
            panel.plot(
                *zip(*points, strict=True),
                ".-",
                color=colormaps["viridis"](layer / len(layers)),
                label=f"layer {layer}" if named else "",
            )
        panel.set(xlabel="epoch", ylabel=label, ylim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return save(figure, path)


def _rank_panel(title: str, labels: Sequence[str], activities: Sequence[str]) -> Any:
    figure, (axes,) = panels(title, size=(9, min(12, 1.2 + 0.24 * len(labels))))
    every = 1 + len(labels) // 48
    axes.set_yticks(range(0, len(labels), every), labels[::every])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    figure.legend(
        handles=[Patch(color=ACTIVITIES[name], label=name) for name in activities], loc="outside lower center", ncols=6
    )
    return figure, axes


def _time_by_rank(summary: dict[str, Any], path: Path) -> Path:
    ranks, parts = summary["rank_seconds"], ["forward", "update", "communication", "waiting"]
    title = (
        f"Time by rank: {summary['rule']}, {summary['network']}, "
        f"{len(ranks)} ranks on {summary['cores'] * summary['hosts']} cores"
    )
    figure, axes = _rank_panel(title, [f"rank {rank['rank']}: {rank['owns']}" for rank in ranks], parts)
    left = np.zeros(len(ranks))
    for part in parts:
        seconds = [rank[part] for rank in ranks]
        axes.barh(range(len(ranks)), seconds, left=left, color=ACTIVITIES[part])
        left = left + seconds
    axes.set_xlabel("seconds")
    return save(figure, path)


def _timeline(events: list[dict[str, Any]], name: str, path: Path) -> Path:
    labels = [event["args"]["name"] for event in events if event["ph"] == "M"]
    spans: dict[tuple[int, str], list[tuple[float, float]]] = {}
    for event in events:
        if event["ph"] == "X":
            spans.setdefault((event["tid"], event["cat"]), []).append((event["ts"] / 1e3, event["dur"] / 1e3))
    figure, axes = _rank_panel(
        f"Timeline: {name}", labels, [kind for kind in ACTIVITIES if any(kind == key[1] for key in spans)]
    )
    longest = max((event["ts"] + event["dur"] for event in events if event["ph"] == "X"), default=0)
    for (rank, kind), bars in spans.items():
        axes.broken_barh(bars, (rank - 0.4, 0.8), facecolor=ACTIVITIES[kind], edgecolor="white", linewidth=0.2)
    for event in events:
        if event.get("cat") in ("forward", "backward", "update") and event["dur"] > longest / _LABELLED_SHARE:
            middle = (event["ts"] + event["dur"] / 2) / 1e3
            axes.text(middle, event["tid"], event["args"]["step"], color="white", size=6, ha="center", va="center")
    axes.set_xlabel("milliseconds\nNumbers are steps. The helper scores: it finds the error, and sends it out.")
    return save(figure, path)
