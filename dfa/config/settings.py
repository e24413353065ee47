"""Every setting of a training run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from dfa.config import values as parse
from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS
from dfa.formulas.losses import LOSSES
from dfa.formulas.optimizers import OPTIMIZERS
from dfa.formulas.rates import SCHEDULES
from dfa.network.initial import INITIALISERS
from dfa.network.layers import is_pool
from dfa.rules import RULES, Rules

T = TypeVar("T")
FEATURE_SETS = ("coordinates", "grid", "sincos")
SPACINGS = ("length", "time")
DEFAULT_LAYERS = 100, 50, 30
DEFAULT_BLOCKS = ("transformer128h4",) * 4
"""Of a language model."""
DEVICES = ("auto", "opencl", "opencl:cpu", "opencl:gpu", "numpy")


def _setting(default: T, parser: Callable[[str], Any], metavar: str, help_text: str) -> T:
    return field(default=default, metadata={"parse": parser, "metavar": metavar, "help": help_text})


def _choice(default: T, names: Any, help_text: str) -> T:
    return _setting(default, parse.one_of(names), "|".join(names), help_text)


@dataclass(frozen=True)
class Settings:
    """A default of None is worked out from the data and the other settings."""

    data: str = _setting(
        "mnist14", str, "NAME|PATH", "mnist14, mnist, fashion-mnist, cifar10, a table, arrays or a folder"
    )
    test_data: str | None = _setting(None, str, "PATH", "scored once, at the end (default: the data's own test split)")
    target: tuple[str, ...] | None = _setting(
        None, parse.list_of(str), "COLUMN[,COLUMN…]", "a table's targets, by name or number from 1"
    )
    header: bool | None = _setting(
        None, parse.boolean, "", "whether a table's first row names its columns (default: found out)"
    )
    task: str | None = _choice(
        None,
        ("classify", "regress", "language"),
        "by default, what the targets suggest; language predicts a text's next character",
    )
    context: int | None = _setting(
        None, parse.integer(2, 65_536), "N", "characters that a language model sees (default: 64)"
    )
    na_label: bool | None = _setting(
        None, parse.boolean, "", "whether NA, NULL and the like are classes in a table's target (default: found out)"
    )
    coding: str = _choice(
        "one-hot", ("one-hot", "equilateral"), "equilateral puts N classes at a simplex's corners, in N - 1 outputs"
    )
    scale: str = _choice(
        "auto", ("auto", "range", "none"), "auto centres and scales the inputs; range maps them to ±0.5"
    )
    image_size: int | None = _setting(None, parse.integer(1, 4096), "N", "resize a folder's images to N×N")
    strokes: str | None = _choice(None, FEATURE_SETS, "read a table of stroke,label,t,x,y as pen gestures")
    stroke_points: int = _setting(16, parse.integer(2, 10_000), "D", "points that a stroke is resampled to")
    stroke_spacing: str = _choice("length", SPACINGS, "what those points are evenly spaced in")
    stroke_grid: int = _setting(8, parse.integer(2, 1000), "N", "cells along each side, for --strokes grid")
    validation: float = _setting(0.2, parse.fraction, "FRACTION", "the part of the training data held out")
    redraw_validation: bool = _setting(
        False, parse.boolean, "", "draw a new validation set each epoch, as the paper does"
    )
    flip: bool = _setting(False, parse.boolean, "", "mirror half of the training images")
    crop: int = _setting(0, parse.integer(0, 1000), "PIXELS", "shift each training image by up to this much")

    layers: tuple[int | str, ...] | None = _setting(
        None,
        parse.layer_words,
        "LAYERS",
        "hidden layers, such as 7x240, conv32x5,pool2,64, 8xres128 or 4xtransformer128h4 (default: 100,50,30)",
    )
    activation: tuple[str, ...] = _setting(
        ("relu",),
        parse.list_of(parse.one_of(ACTIVATIONS)),
        "NAME[,NAME…]",
        f"{', '.join(ACTIVATIONS)}: for all, or one each",
    )
    output_activation: str = _choice("identity", ACTIVATIONS, "applied to the outputs before the loss")
    bias: bool = _setting(True, parse.boolean, "", "whether the built-in blocks have biases")
    initialiser: str | None = _choice(None, INITIALISERS, "of the weights (default: by the network's depth)")
    weight_scale: float = _setting(1.0, parse.positive, "X", "multiplies the initial weights")
    init: str | None = _setting(None, str, "MODEL", "start from these tensors, feedback matrices included")

    rule: str = _setting(
        "dfa",
        parse.rule_names,
        "NAME[,NAME…]",
        f"{', '.join(RULES)}: where δ comes from, for all hidden layers or one each",
    )
    feedback: str | None = _choice(
        None,
        ("aligned", "independent", "tracking", "supplied"),
        "B from the initial weights above (the default), drawn afresh, following the weights above, or from --init",
    )
    feedback_seed: int | None = _setting(None, parse.integer(0), "N", "seed of an independent B (default: --seed)")
    feedback_scale: float = _setting(1.0, parse.positive, "X", "B has deviation X / √width")
    feedback_rate: float = _setting(0.1, parse.non_negative, "X", "a learned B's rate, as a part of its layer's")

    loss: str | None = _choice(None, LOSSES, "by default cross-entropy, or squared-error for quantities and corners")
    label_smoothing: float = _setting(
        0.0, parse.fraction, "X", "the part of each label that is spread over all classes"
    )
    dropout: float = _setting(0.0, parse.fraction, "P", "the chance of dropping a dense hidden unit")
    l2: float = _setting(0.0, parse.non_negative, "X", "adds X·w to each weight's gradient; adamw shrinks w by lr·X")
    clip: float | None = _setting(None, parse.positive, "X", "the largest norm that a block's gradient may have")
    optimizer: str = _choice("adam", OPTIMIZERS, "how a gradient changes the weights")
    lr: tuple[float, ...] | None = _setting(
        None,
        parse.list_of(parse.non_negative),
        "X[,X…]",
        "the learning rate, or one a layer (default: by optimizer and layer)",
    )
    lr_factor: float = _setting(1.0, parse.positive, "X", "multiplies the default rates; --lr replaces them")
    lr_schedule: str | None = _choice(None, SCHEDULES, "linear (the default) and cosine warm up, then decay to 0")
    batch_size: int | str | None = _setting(
        None, parse.word_or("full", parse.integer(1)), "N|full", "samples in a step (default: 32)"
    )
    epochs: int | None = _setting(
        None, parse.integer(1), "N", "passes over the data (default: 10, more for small data)"
    )
    steps: int | None = _setting(None, parse.integer(1), "N", "the run's length, in place of --epochs")
    patience: int | None = _setting(
        None, parse.integer(1), "N", "stop after N epochs with no better validation, and keep the best"
    )
    keep: str | None = _choice(
        None,
        ("auto", "best", "last"),
        "the epoch to save; auto is the last, or the best if the last has overfitted (default: last with --epochs)",
    )
    seed: int = _setting(0, parse.integer(0, 2**63 - 1), "N", "seed of the weights, the split and the shuffles")

    micro_batches: int = _setting(
        1, parse.integer(1, 256), "M", "pipeline each batch in M parts; the update is the same"
    )
    delay: int = _setting(0, parse.integer(0, 1024), "D", "let the forward pass run up to D steps ahead of the errors")
    replicas: int = _setting(
        1, parse.integer(1, 4096), "R", "copies of the pipeline, which share the ranks and each batch"
    )
    placement: str = _choice(
        "paper",
        ("paper", "balanced", "layers"),
        "a slice a rank when ranks allow, always equal shares, or whole layers, which send the least",
    )
    transport: str = _choice(
        "auto",
        ("auto", "messages", "bf16"),
        "auto uses an MPI shared-memory window where it can; bf16 halves training's messages, for a slow link",
    )

    device: str = _choice("auto", DEVICES, "auto takes a GPU for a long run, and otherwise the CPU")
    gpus: tuple[int, ...] | None = _setting(
        None, parse.list_of(parse.integer(0)), "N[,N…]", "use these GPUs, as dfa.doctor numbers them"
    )
    kernels: str = _choice(
        "auto", ("auto", "cpu", "gpu"), "the OpenCL kernels' shape; gpu also runs on a CPU, for tests"
    )
    threads: int | None = _setting(None, parse.integer(1, 1024), "N", "for each rank (default: as many as pay off)")
    precision: str = _choice(
        "float32", ("float32", "float64", "bf16"), "bf16 is for training's large matmuls, and keeps float32 weights"
    )

    checkpoint_seconds: float = _setting(60.0, parse.non_negative, "S", "save a checkpoint this often, and at the end")
    max_seconds: float | None = _setting(None, parse.positive, "S", "stop with a checkpoint after this long")
    diagnostics: bool = _setting(False, parse.boolean, "", "log each layer's alignment, weight norm and dead units")
    trace: int = _setting(
        0, parse.integer(0, 10_000), "STEPS", "record this many steps of the last epoch in trace.json"
    )
    out: str | None = _setting(None, str, "DIR", "the run folder (default: a new one under runs/)")

    derived: frozenset[str] = frozenset()
    """The settings whose values were worked out, or came with the --init model."""
    flagged: frozenset[str] = frozenset()
    """Those that were given directly, rather than by a preset or a file."""

    def __post_init__(self) -> None:
        usual = DEFAULT_BLOCKS if self.task == "language" else DEFAULT_LAYERS
        words, rules = usual if self.layers is None else self.layers, Rules(self.rule)
        hidden = sum(not is_pool(str(word)) for word in words)
        if len(self.activation) not in (1, hidden):
            raise DfaError(f"--activation has {len(self.activation)} names for {hidden} hidden layers")
        if self.lr and len(self.lr) not in (1, hidden + 1):
            raise DfaError(f"--lr has {len(self.lr)} rates for {hidden + 1} layers, counting the output layer")
        _check_rules(rules, hidden)
        if {"epochs", "steps"} <= self.flagged and self.epochs and self.steps:
            raise DfaError("--epochs and --steps both set the run's length: give one of them")
        if self.delay and ("direct" not in rules.routes or "layerwise" in rules.routes):
            raise DfaError("--delay needs a rule with direct feedback; the others pipeline with --micro-batches")
        aligned = self.feedback in ("aligned", "tracking") or (self.feedback is None and "direct" in rules.routes)
        if self.feedback_seed is not None and aligned:
            raise DfaError(
                "--feedback-seed needs --feedback independent: an aligned B follows from the initial weights"
            )
        if self.feedback == "supplied" and not self.init:
            raise DfaError("--feedback supplied needs --init, with a file that holds the matrices")
        if (self.redraw_validation or self.patience or self.keep in ("auto", "best")) and not self.validation:
            raise DfaError("--redraw-validation, --patience and --keep auto or best need --validation above 0")
        if self.task == "language" and (self.redraw_validation or self.coding != "one-hot"):
            raise DfaError("--redraw-validation and --coding cannot go with --task language")
        if self.transport == "bf16" and self.precision == "float64":
            raise DfaError("--transport bf16 cannot go with --precision float64")
        if self.gpus and self.device in ("opencl:cpu", "numpy"):
            raise DfaError(f"--gpus cannot go with --device {self.device}")


def _check_rules(rules: Rules, hidden: int) -> None:
    if len(rules.each) not in (1, hidden):
        raise DfaError(f"--rule has {len(rules.each)} names for {hidden} hidden layers")
    if len({rule.signal for rule in rules.each if rule.signal}) > 1:
        raise DfaError("--rule: only one of the rules may have a signal of its own")
    for below, above in pairwise(rules.each):
        if below.route == "layerwise" and above.route == "none":
            raise DfaError("--rule: a frozen layer passes nothing back to the one below. Give it a rate of 0 in --lr")


FLAGS = [setting for setting in fields(Settings) if setting.metadata]
SUBJECTS = {
    "data": "data",
    "layers": "network",
    "rule": "learning",
    "micro_batches": "ranks",
    "device": "device",
    "checkpoint_seconds": "the run",
}
"""The setting that opens each part of --help."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | np.ndarray) else str(value)


def parsed(given: Mapping[str, object]) -> dict[str, Any]:
    """Checks settings from any source by the same parsers. None stands for the default."""
    known = {setting.name: setting for setting in FLAGS}
    result = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in known:
            hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, 1))
            raise DfaError(f"there is no setting {key!r}.{hint}")
        if value is not None:
            try:
                result[name] = known[name].metadata["parse"](as_text(value))
            except ValueError as error:
                raise DfaError(f"{flag(name)} must be {error}, not {as_text(value)!r}") from None
    return result
