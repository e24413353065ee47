"""What all plots share."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#8C564B"]
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""
ACTIVITIES = {
    "forward": "#0072B2",
    "score": "#009E73",
    "backward": "#CC79A7",
    "update": "#D55E00",
    "communication": "#E69F00",
    "waiting": "#DDDDDD",
}

matplotlib.rcParams.update(
    {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.alpha": 0.25,
        "legend.frameon": False,
        "font.size": 9,
        "text.parse_math": False,  # a run's name is text, whatever it contains
    }
)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def panels(
    title: str, rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.4, 3.2), **options: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure((max(6.4, size[0] * columns), size[1] * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def logarithmic(axes: Axes, which: str, base: int = 10) -> None:
    for name in which:
        getattr(axes, f"set_{name}scale")("log", base=base)
        getattr(axes, f"{name}axis").set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        getattr(axes, f"{name}axis").set_minor_formatter(NullFormatter())


def save(figure: Figure, path: Path) -> Path:
    figure.savefig(path, dpi=110, metadata={"Software": None})
    return path
