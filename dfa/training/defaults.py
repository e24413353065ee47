"""Fills in the settings that depend on the data and the network."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dfa.basics.arrays import stored_type
from dfa.config.settings import DEFAULT_BLOCKS, DEFAULT_LAYERS, Settings
from dfa.data.encoding import Encoding
from dfa.data.sources import ARRAYS, NAMES
from dfa.errors import DfaError
from dfa.formulas.activations import BUILT_IN, formula_of
from dfa.formulas.losses import link_of
from dfa.formulas.optimizers import OPTIMIZERS
from dfa.network import Network
from dfa.network.layers import build_network
from dfa.network.own_block import Style
from dfa.parallel.schedule import lag
from dfa.rules import Rules
from dfa.runs.description import Description

LEAST_SAMPLES_SEEN = 64_000
"""A small data set gets more epochs, so that it sees about 2,000 batches of 32."""
SHALLOW = 3
"""The most hidden layers that need no care for depth."""
WIDEST_BY_DEFAULT = 256
_FRESH_STEPS = 1500
"""That the middle layers together may move at the full rate, before a fixed B is too stale."""


def completed(settings: Settings, encoding: Encoding, rows: int) -> tuple[Settings, Description]:
    targets, rprop = encoding.targets, settings.optimizer == "rprop"
    usual = DEFAULT_BLOCKS if encoding.tokens else _default_layers(1 if settings.init else targets.outputs)
    layers = usual if settings.layers is None else settings.layers
    network = _network(settings, encoding, layers)
    loss = settings.loss or ("squared-error" if targets.dense else "cross-entropy")
    if targets.dense and (loss in ("cross-entropy", "binary-cross-entropy", "hinge") or settings.label_smoothing):
        raise DfaError(
            f"--loss {loss} and --label-smoothing are for one-hot classes"
            if settings.loss
            else "--label-smoothing is for one-hot classes"
        )
    if (settings.flip or settings.crop) and not encoding.image_shape:
        raise DfaError(f"--flip and --crop need images, and a sample has shape {encoding.shape}")
    full = replace(
        settings,
        data=_absolute(settings.data),
        test_data=settings.test_data and _absolute(settings.test_data),
        init=settings.init and _absolute(settings.init),
        task=task_of(encoding),
        context=encoding.shape[0] if encoding.tokens else settings.context,
        layers=layers,
        feedback=settings.feedback or _feedback(settings),
        loss=loss,
        keep=settings.keep or _kept(settings),
        initialiser=settings.initialiser or _initialiser(settings, network),
        batch_size=settings.batch_size or ("full" if rprop else 32),
        epochs=None if settings.steps else settings.epochs or default_epochs(rows, settings.optimizer),
        lr_schedule=settings.lr_schedule or ("constant" if rprop else "linear"),
    )
    steps = full.steps or (full.epochs or 0) * rows / batch_rows(full, rows)
    full = replace(full, lr=settings.lr or _rates(settings, network, targets.labels is None, steps))
    derived = {name for name, value in vars(full).items() if value is not None and getattr(settings, name) is None}
    full = replace(full, derived=settings.derived | derived)
    own = {
        name: formula_of(name) for name in (*settings.activation, settings.output_activation) if name not in BUILT_IN
    }
    link = link_of(loss, settings.output_activation)
    return full, Description(network, encoding, settings.output_activation, link, stored_type(settings.precision), own)


def task_of(encoding: Encoding) -> str:
    if encoding.tokens:
        return "language"
    return "regress" if encoding.targets.labels is None else "classify"


def _network(settings: Settings, encoding: Encoding, layers: Sequence[int | str]) -> Network:
    rules, outputs = Rules(settings.rule), encoding.targets.outputs
    style = Style(settings.bias, settings.dropout, outputs if encoding.tokens else 0)
    needs_the_error = (
        rules.signal or rules.learns_feedback or (settings.feedback == "tracking" and "direct" in rules.routes)
    )
    if encoding.tokens and needs_the_error:
        raise DfaError(
            "a language model's blocks get the error from before its head, which does not suit dkp, drtp or "
            "--feedback tracking"
        )
    spreads_error = "direct" in rules.routes and not needs_the_error
    return build_network(encoding.shape, layers, outputs, settings.activation, style, spreads_error)


def default_epochs(rows: int, optimizer: str | None) -> int:
    return 300 if optimizer == "rprop" else min(1000, max(10, math.ceil(LEAST_SAMPLES_SEEN / rows)))


def _default_layers(outputs: int) -> tuple[int, ...]:
    """The outputs can vary in no more directions than the narrowest layer has units."""
    return tuple(max(width, min(outputs, WIDEST_BY_DEFAULT)) for width in DEFAULT_LAYERS)


def _feedback(settings: Settings) -> str | None:
    if not Rules(settings.rule).has_feedback:
        return None
    return "aligned" if settings.feedback_seed is None else "independent"


def _kept(settings: Settings) -> str:
    """A length that nobody chose may be long enough to overfit. A redrawn validation set cannot show that."""
    unchosen = not (settings.epochs or settings.steps) and settings.validation > 0 and not settings.redraw_validation
    if settings.patience:
        return "best"
    return "auto" if unchosen else "last"


def _initialiser(settings: Settings, network: Network) -> str:
    """A sigmoid shrinks what it is handed, so it cannot pass a signal on."""
    return "identity" if network.last > SHALLOW and "sigmoid" not in settings.activation else "lecun"


def _rates(settings: Settings, network: Network, regresses: bool, steps: float) -> tuple[float, ...]:
    """Rates that move the output by about as much, whatever the widths and depth. See docs/algorithm.md."""
    rate = OPTIMIZERS[settings.optimizer].default_rate * settings.lr_factor
    if settings.optimizer == "rprop":
        return (rate,)
    if regresses and OPTIMIZERS[settings.optimizer].proportional and "direct" in Rules(settings.rule).routes:
        # Each output adds to the error. This stays below the rates at which 5 to 300 were seen to diverge.
        rate *= min(1, max(2 / network.outputs, 0.4 / network.outputs**0.5))
    factors = [
        _fan_in_factor(network, index) / _crowd(settings, network, index, steps) for index in range(len(network.layers))
    ]
    rates = tuple(float(f"{rate * factor:.3g}") for factor in factors)
    return rates[:1] if len(set(rates)) == 1 else rates


def _fan_in_factor(network: Network, index: int) -> float:
    """Centred inputs partly cancel. A hidden layer's outputs mostly share a sign, so their effects add up."""
    layer = network.layers[index]
    if len(layer.shape) == 2 and layer.activation:  # a transformer's wide layer starts at zero, and does not count
        return min(1, 128 / layer.width)
    if index == 0:
        return min(1, math.sqrt(256 / layer.inputs))
    reads_an_image = len(network.input_shape(index)) > 2  # whose pixels' effects partly cancel too
    return min(1, math.sqrt(128 / layer.inputs) if reads_an_image else 128 / layer.inputs)


def _crowd(settings: Settings, network: Network, index: int, steps: float) -> float:
    """Middle layers all answer the same error, unaware of each other. Stale errors make them overshoot further."""
    layer, rule, depth = network.layers[index], Rules(settings.rule)[index], max(1, network.last / SHALLOW)
    staleness = 1 + (lag(settings.delay, index, network.last) if rule.route == "direct" else 0)
    if network.is_language:
        return staleness
    if index in (0, network.last):
        return 1
    if index in network.stream or layer.pixels > 1:
        return depth * staleness
    # A fixed B goes stale as the weights above move, so many dense layers must each move little.
    dense = sum(each.pixels == 1 for each in network.layers[:-1])
    goes_stale = rule.route == "direct" and settings.feedback != "tracking" and dense > SHALLOW
    return max(depth**2, (dense - 1) * steps / _FRESH_STEPS if goes_stale else 1) * staleness


def batch_rows(settings: Settings, rows: int) -> int:
    return min(settings.batch_size, rows) if isinstance(settings.batch_size, int) else rows


def layer_rates(settings: Settings, network: Network) -> list[float]:
    assert settings.lr
    return list(settings.lr) * (len(network.layers) // len(settings.lr))


def _absolute(source: str) -> str:
    return (
        source
        if source in (*NAMES, ARRAYS) and not Path(source).is_dir()
        else str(Path(source).expanduser().absolute())
    )
