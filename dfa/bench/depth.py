"""Whether depth pays under each rule, beside controls in which most blocks do not learn."""

import warnings
from collections.abc import Callable, Mapping
from statistics import mean
from typing import Any

from dfa.api import fit
from dfa.bench import jobs
from dfa.bench.accuracy import frozen_middle
from dfa.bench.markdown import table
from dfa.config.sources import resolve
from dfa.parallel.schedule import lag

Rows = dict[str, dict[str, list[float]]]
"""By network, and then by variant: the score, and the seconds of training if they matter."""
_SEEDS, _DELAY = 3, 2
_ALIGNED, _FROZEN = "DFA, aligned B", "Middle frozen"
_ON_IMAGES: dict[str, dict[str, Any]] = {
    "Backprop": {"rule": "backprop"},
    _ALIGNED: {},
    "DFA, tracking B": {"feedback": "tracking"},
    "Local": {"rule": "local"},
}


def _scored(source: str, score: str, seeds: int = 1, timed: bool = False, **flags: Any) -> list[float]:
    with warnings.catch_warnings(action="ignore"):
        summaries = [fit(source, seed=seed, **flags).summary for seed in range(seeds)]
    found = [mean(summary[name] for summary in summaries) for name in ([score, "train_seconds"] if timed else [score])]
    print(flags, found, flush=True)
    return found


def language(sources: Mapping[str, str]) -> Rows:
    rows: Rows = {}
    (rate,) = resolve({"preset": "shakespeare"}).lr or ()
    for blocks in 4, 8:
        rates = [rate / (1 + lag(_DELAY, index, blocks)) for index in range(blocks + 1)]
        variants: dict[str, dict[str, Any]] = {
            "Backprop": {"rule": "backprop"},
            "DFA, identity B": {},
            f"The same, `--delay {_DELAY}`, rates over 1 + lag": {"delay": _DELAY, "lr": rates},
            "Local": {"rule": "local"},
            "DFA, random B": {"feedback": "independent"},
            "Last block only": {"rule": f"{blocks - 1}xfrozen,dfa"},
        }
        layers = f"{blocks}xtransformer128h4"
        rows[layers] = {
            name: _scored(sources["text"], "val_loss", preset="shakespeare", layers=layers, **flags)
            for name, flags in variants.items()
        }
    return rows


def fashion(sources: Mapping[str, str]) -> Rows:
    networks = {"4x128": 4, "8x128": 8, "16x128": 16, "8xres128": 8, "conv16x3,pool2,conv32x3,pool2,64": 3}
    return {
        layers: {
            name: _scored(sources["fashion_mnist"], "test_accuracy", _SEEDS, layers=layers, epochs=5, **flags)
            for name, flags in (_ON_IMAGES | {_FROZEN: {"rule": frozen_middle(hidden)}}).items()
        }
        for layers, hidden in networks.items()
    }


def cifar10(sources: Mapping[str, str]) -> Rows:
    variants: dict[str, dict[str, Any]] = {
        "Backprop, `--lr 0.002`": {"rule": "backprop", "lr": 0.002, "timed": True},
        "Local, `--lr 0.002`": {"rule": "local", "lr": 0.002},
        _ALIGNED: {},
        _FROZEN: {"rule": frozen_middle(len(jobs.hidden_layers("cifar10-resnet")))},
    }
    return {
        "--preset cifar10-resnet": {
            name: _scored(sources["cifar10"], "test_accuracy", preset="cifar10-resnet", **flags)
            for name, flags in variants.items()
        }
    }


PARTS: dict[str, Callable[[Mapping[str, str]], Rows]] = {"language": language, "fashion": fashion, "cifar10": cifar10}
_TITLES = {
    "language": "Validation loss of `--preset shakespeare`, on the text's last tenth",
    "fashion": f"Test accuracy on Fashion-MNIST: default settings, 5 epochs, the mean of {_SEEDS} seeds",
    "cifar10": "Test accuracy on CIFAR-10, with the seconds that the slowest rule trains",
}


def _cell(part: str, score: float, seconds: float | None = None) -> str:
    text = f"{score:.3f}" if part == "language" else f"{score:.2%}"
    return f"{text}, {seconds:.0f} s" if seconds else text


def as_table(result: Mapping[str, Any]) -> str:
    parts = [
        "# Does depth pay?",
        "The columns of a row share one recipe, unless they say otherwise. "
        "An aligned B is built from the initial weights, and then stays fixed. "
        "With its middle frozen, a network trains only its first hidden layer, by DFA, and its output layer. "
        f"Written by `python -m dfa.bench depth`, on {result['hardware']}.",
    ]
    for part, title in _TITLES.items():
        if rows := result.get(part):
            cells = [[f"`{name}`", *(_cell(part, *found) for found in row.values())] for name, row in rows.items()]
            parts += [f"## {title}", table(["Network", *next(iter(rows.values()))], cells)]
    return "\n\n".join([*parts, *result["notes"]])
