"""What a run takes over from an earlier one: from its --init model, its --config, or its own folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dfa.basics.files import read_json
from dfa.config.settings import Settings, flag, parsed
from dfa.config.sources import chosen, flagged, read_toml
from dfa.data.encoding import Encoding
from dfa.data.preparation import Precedent
from dfa.errors import DfaError
from dfa.formulas.losses import loss_with_link
from dfa.network.layers import words_of
from dfa.rules import Rules
from dfa.runs.checkpoints import Checkpoint
from dfa.runs.description import Description
from dfa.runs.folder import BEST, ENCODING, MODEL
from dfa.runs.model_file import ModelFile
from dfa.training.defaults import completed, task_of

_ALWAYS_BEFORE_0_5 = {"rule", "feedback", "stroke_grid", "transport", "trace"}
_WORKED_OUT_BEFORE_0_5 = ("loss", "initialiser", "lr", "lr_schedule", "batch_size")


def starting_settings(given: Mapping[str, Any]) -> Settings:
    """With --init, the model's own architecture is the default."""
    named = chosen(given, saved_settings)
    inherited, direct = _inherited_settings(named) if named.get("init") else {}, flagged(given)
    if named.get("feedback") == "supplied":
        direct -= {"feedback"}  # it says only what --init does anyway
    return Settings(**named | inherited, derived=frozenset(inherited), flagged=direct)


def saved_settings(path: Path) -> dict[str, Any]:
    """Of a TOML file. Where a run's config.toml does not say which values were derived, its model tells."""
    values = read_toml(path)
    written_by_a_run = values.keys() >= _ALWAYS_BEFORE_0_5
    if "derived" in values or not written_by_a_run:
        return values
    derived = set()
    if values["feedback"] == "aligned":
        derived.add("feedback")
    if Rules(values["rule"]).mirrored:  # its matrices were independent, whatever the file says
        values["feedback"] = "independent"
    if description := _description(path.with_name(MODEL), path.with_name(BEST)):
        blank = Settings(**{name: value for name, value in values.items() if name not in _WORKED_OUT_BEFORE_0_5})
        defaults, _ = completed(blank, description.encoding, rows=1)
        derived |= {name for name in _WORKED_OUT_BEFORE_0_5 if values.get(name) == getattr(defaults, name)}
    return values | {"derived": frozenset(derived)}


def precedent(settings: Settings, checkpoint: Checkpoint | None) -> Precedent:
    """Weights mean something only on inputs that are encoded as they were in training."""
    saved = checkpoint.folder.path / ENCODING if checkpoint else None
    before_0_5 = saved is not None and not saved.exists()
    if description := _inherited(settings.init):
        return Precedent(description.encoding, before_0_5=before_0_5)
    if not checkpoint or not saved:
        return Precedent()
    if before_0_5:
        description = _description(checkpoint.path / BEST, checkpoint.folder.path / MODEL)
        return Precedent(description.encoding if description else None, own=True, before_0_5=True)
    try:
        return Precedent(Encoding.from_json(read_json(saved)), own=True)
    except (LookupError, TypeError, ValueError) as error:
        raise DfaError(f"{saved} is damaged: {error!r}") from None


def _description(*paths: Path) -> Description | None:
    """Of the first of these models that exists."""
    return next((ModelFile(path).description() for path in paths if path.is_file()), None)


def _inherited(source: str | None) -> Description | None:
    """A plain safetensors file has only tensors to pass on."""
    model = ModelFile(source) if source else None
    return model.description() if model and model.metadata.get("format") == "dfa" else None


def _inherited_settings(named: Mapping[str, Any]) -> dict[str, Any]:
    """What the --init model decides."""
    own: dict[str, object] = {}
    if description := _inherited(named["init"]):
        network = description.network
        own = {"layers": words_of(network), "output_activation": description.output_activation}
        own["activation"] = [layer.activation for layer in network.layers[:-1]] or None
        own["bias"] = None if network.layers[-1].bias else False
        if not description.encoding.targets.dense:
            own["loss"] = loss_with_link(description.link)
        for name, value in _fixed_by(description).items():
            if named.get(name, value) != value:
                raise DfaError(f"{flag(name)} cannot change with --init: the model has {value or 'none'}")
            own[name] = value
    inherited = parsed({name: value for name, value in own.items() if name not in named})
    if named.get("feedback") != "tracking" and supplies_feedback(named["init"], named.get("rule", Settings.rule)):
        inherited["feedback"] = "supplied"
    return inherited


def supplies_feedback(init: str, rule: str) -> bool:
    rules, keys = Rules(rule), ModelFile(init).shapes
    lacks_direct = "direct" in rules.routes and not any(key.endswith(".feedback") for key in keys)
    lacks_mirrors = rules.mirrored and not any(key.endswith((".backward", "_backward")) for key in keys)
    return rules.has_feedback and not (lacks_direct or lacks_mirrors)


def _fixed_by(description: Description) -> dict[str, object]:
    encoding = description.encoding
    fixed: dict[str, object] = {"coding": encoding.targets.coding, "strokes": None}
    fixed["task"] = task_of(encoding)
    if encoding.tokens:
        fixed["context"] = encoding.shape[0]
    if sampler := encoding.sampler:
        fixed |= {"strokes": sampler.features, "stroke_points": sampler.points}
        fixed |= {"stroke_spacing": sampler.spacing, "stroke_grid": sampler.grid}
    return fixed
