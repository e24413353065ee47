"""Refuses a flag that would do nothing.

Only flags that were given directly count, since a preset or a config file is meant to be varied.
"""

import math
from collections.abc import Iterator

from dfa.config.settings import Settings, flag
from dfa.data.encoding import Encoding
from dfa.data.sources import is_text_table
from dfa.errors import DfaError
from dfa.formulas.activations import reach
from dfa.formulas.losses import LOGISTIC
from dfa.rules import Rules
from dfa.runs.description import Description

Idle = tuple[tuple[str, ...], str]
"""Some settings, and when they do nothing."""
_FEEDBACK = "feedback", "feedback_seed", "feedback_scale"


def check_effects(settings: Settings, description: Description, inherits: bool) -> None:
    """`settings` are complete. `inherits` says whether the encoding is the --init model's."""
    idle = [
        *_about_data(settings, description.encoding, inherits),
        *_about_learning(settings, description),
        *_about_running(settings),
    ]
    for names, reason in idle:
        for name in names:
            if name in settings.flagged and getattr(settings, name) != getattr(Settings, name):
                raise DfaError(f"{flag(name)} would have no effect {reason}")


def check_outputs(settings: Settings, description: Description) -> None:
    """Refuses an output activation whose values the loss cannot learn from."""
    targets, activation = description.encoding.targets, settings.output_activation
    lowest = reach(activation).low
    if targets.labels is None or description.link == LOGISTIC:
        return
    if targets.dense and lowest >= 0:
        raise DfaError(
            f"--coding equilateral needs outputs below 0, which --output-activation {activation} never gives. "
            "Use identity or tanh"
        )
    # These losses push the wrong classes down without end. If those are most, every output sticks at the bound.
    would_stick = lowest > -1 or (math.isfinite(lowest) and targets.outputs > 2)
    if settings.loss in ("hinge", "binary-cross-entropy") and would_stick:
        raise DfaError(
            f"--loss {settings.loss} needs outputs far below 0, and --output-activation {activation} stops at "
            f"{lowest:.2g}. Use identity"
        )


def check_replicas(settings: Settings, ranks: int) -> None:
    if ranks % settings.replicas:
        raise DfaError(
            f"--replicas {settings.replicas} needs a multiple of {settings.replicas} ranks, and this job has {ranks}. "
            "Launch that many with mpiexec, or give --replicas 1"
        )


def check_batches(settings: Settings, description: Description, batch: int) -> None:
    if batch < settings.replicas:
        raise DfaError(f"{settings.replicas} replicas cannot share a batch of {batch}: raise --batch-size")
    if description.network.mixes_samples and batch % settings.replicas:
        raise DfaError("with batch normalisation, --batch-size must be a multiple of --replicas")
    if description.network.mixes_samples and batch // settings.replicas // settings.micro_batches < 2:
        raise DfaError("batch normalisation needs at least 2 samples in each micro-batch: raise --batch-size")


def _about_data(settings: Settings, encoding: Encoding, inherits: bool) -> Iterator[Idle]:
    if not any(map(is_text_table, [settings.data, settings.test_data or ""])):
        yield ("header",), "on data that is not a table in a text file"
    if inherits:
        yield ("scale", "image_size", "na_label"), "with --init, whose model decides how data is read"
        if not encoding.table or list(settings.target or ()) != encoding.table.targets:
            yield ("target",), "with --init, whose model has targets of its own"
    if encoding.tokens:
        yield ("header", "target", "scale", "image_size", "strokes"), "on a text"
    else:
        yield ("context",), "without --task language"
    if not encoding.sampler:
        yield ("stroke_points", "stroke_spacing"), "without --strokes"
    elif settings.target:
        yield ("target",), "with --strokes, where the target is the column named label"
    if settings.strokes != "grid":
        yield ("stroke_grid",), "without --strokes grid"
    if encoding.targets.labels is None:
        yield ("coding", "na_label"), "in regression"
    if not (encoding.table and encoding.table.targets):
        yield ("na_label",), "unless the labels are a table's column"


def _about_learning(settings: Settings, description: Description) -> Iterator[Idle]:
    rule, hidden = Rules(settings.rule), description.network.layers[:-1]
    if all(len(layer.shape) > 1 and not str(layer).startswith("transformer") for layer in hidden):
        yield ("dropout",), "with no dense hidden layer or transformer"
    if not rule.has_feedback:
        yield _FEEDBACK, f"with --rule {settings.rule}, which has no feedback matrix"
    if settings.feedback == "supplied":
        yield _FEEDBACK, "when --init supplies the feedback matrices"
    if not rule.learns_feedback:
        yield ("feedback_rate",), f"with --rule {settings.rule}, which learns no feedback matrix"
    if settings.init:
        yield ("initialiser", "weight_scale"), "when --init supplies the weights"
    if settings.optimizer == "rprop" and settings.lr_schedule != "constant":
        yield ("lr_schedule",), "with --optimizer rprop, which sizes its own steps after the first"
    if "lr" not in settings.derived:
        yield ("lr_factor",), "when --lr, a preset or a config file sets the rates"


def _about_running(settings: Settings) -> Iterator[Idle]:
    if settings.device == "numpy":
        yield ("kernels",), "with --device numpy"
    if settings.gpus or settings.device == "opencl:gpu":
        yield ("threads",), "on a GPU"
