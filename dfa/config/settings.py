"""Every setting of a training run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from dfa.config import values as parse
from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS
from dfa.formulas.optimizers import OPTIMIZERS
from dfa.formulas.rates import SCHEDULES

T = TypeVar("T")
DEVICES = ("auto", "opencl", "opencl:cpu", "opencl:gpu", "numpy")


def _setting(default: T, parser: Callable[[str], Any], metavar: str, help_text: str) -> T:
    return field(default=default, metadata={"parse": parser, "metavar": metavar, "help": help_text})


def _choice(default: T, names: Any, help_text: str) -> T:
    return _setting(default, parse.one_of(names), "|".join(names), help_text)


@dataclass(frozen=True)
class Settings:
    """A default of None is worked out from the data and the other settings."""

    data: str = _setting("mnist14", str, "NAME|PATH", "mnist14, a folder of IDX files or an .npz file")
    scale: str = _choice(
        "auto", ("auto", "range", "none"), "auto centres and scales the inputs; range maps them to ±0.5"
    )
    validation: float = _setting(0.2, parse.fraction, "FRACTION", "the part of the training data held out")
    redraw_validation: bool = _setting(
        False, parse.boolean, "", "draw a new validation set each epoch, as the paper does"
    )

    layers: tuple[int, ...] = _setting(
        (100, 50, 30), parse.layer_widths, "WIDTHS", "hidden layers; 7x240 is seven of 240"
    )
    activation: tuple[str, ...] = _setting(
        ("relu",),
        parse.list_of(parse.one_of(ACTIVATIONS)),
        "NAME[,NAME…]",
        f"{', '.join(ACTIVATIONS)}: for all, or one each",
    )
    weight_scale: float = _setting(1.0, parse.positive, "X", "initial weights have deviation X / √inputs")
    init: str | None = _setting(None, str, "MODEL", "start from these tensors, feedback matrices included")

    rule: str = _choice("dfa", ("dfa", "backprop"), "where each layer's δ comes from")
    feedback: str = _choice("aligned", ("aligned", "independent"), "B from the initial weights above, or drawn afresh")
    feedback_seed: int | None = _setting(None, parse.integer(0), "N", "seed of an independent B (default: --seed)")
    feedback_scale: float = _setting(1.0, parse.positive, "X", "B has deviation X / √width")

    optimizer: str = _choice("adam", OPTIMIZERS, "how a gradient changes the weights")
    lr: tuple[float, ...] | None = _setting(
        None, parse.list_of(parse.non_negative), "X[,X…]", "the learning rate, or one a layer (default: by optimizer)"
    )
    lr_schedule: str = _choice("linear", SCHEDULES, "all but constant warm up for 5%% of the run, then decay to 0")
    batch_size: int | str = _setting(32, parse.word_or("full", parse.integer(1)), "N|full", "samples in a step")
    epochs: int | None = _setting(
        None, parse.integer(1), "N", "passes over the data (default: 10, more for small data)"
    )
    seed: int = _setting(0, parse.integer(0, 2**63 - 1), "N", "seed of the weights, the split and the shuffles")

    micro_batches: int = _setting(
        1, parse.integer(1, 256), "M", "pipeline each batch in M parts; the update is the same"
    )
    delay: int = _setting(0, parse.integer(0, 1024), "D", "let the forward pass run up to D steps ahead of the errors")
    placement: str = _choice("paper", ("paper", "balanced"), "a slice a rank when ranks allow, or always equal shares")
    transport: str = _choice("auto", ("auto", "messages"), "auto uses an MPI shared-memory window where it can")

    device: str = _choice("auto", DEVICES, "auto prefers OpenCL")
    kernels: str = _choice(
        "auto", ("auto", "cpu", "gpu"), "the OpenCL kernels' shape; gpu also runs on a CPU, for tests"
    )
    threads: int | None = _setting(None, parse.integer(1, 1024), "N", "for each rank (default: as many as pay off)")
    precision: str = _choice("float32", ("float32", "float64"), "of all arithmetic and stored weights")
    trace: int = _setting(
        0, parse.integer(0, 10_000), "STEPS", "record this many steps of the last epoch in trace.json"
    )
    out: str | None = _setting(None, str, "DIR", "the run folder (default: a new one under runs/)")

    def __post_init__(self) -> None:
        hidden = len(self.layers)
        if len(self.activation) not in (1, hidden):
            raise DfaError(f"--activation has {len(self.activation)} names for {hidden} hidden layers")
        if self.lr and len(self.lr) not in (1, hidden + 1):
            raise DfaError(f"--lr has {len(self.lr)} rates for {hidden + 1} layers, counting the output layer")
        if self.delay and self.rule == "backprop":
            raise DfaError("--delay needs a rule with direct feedback; backprop pipelines with --micro-batches")
        if self.feedback_seed is not None and self.feedback == "aligned":
            raise DfaError(
                "--feedback-seed needs --feedback independent: an aligned B follows from the initial weights"
            )
        if self.redraw_validation and not self.validation:
            raise DfaError("--redraw-validation needs --validation above 0")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def parsed(given: Mapping[str, object]) -> dict[str, Any]:
    """Checks settings from any source by the same parsers. None stands for the default."""
    known = {setting.name: setting for setting in fields(Settings)}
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
