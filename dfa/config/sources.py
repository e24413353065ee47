"""Settings from presets, TOML files and flags. Each overrides the one before."""

import argparse
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from dfa.config.settings import FLAGS, SUBJECTS, Settings, as_text, flag, parsed
from dfa.errors import DfaError

PRESETS = Path(__file__).parent / "presets"
_ABOUT_DERIVED = "# These were worked out. --config works them out again, unless you change them above."


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def add_flags(
    parser: argparse.ArgumentParser, only: Collection[str] | None = None, without: Collection[str] = ()
) -> None:
    add = parser.add_argument
    for setting in FLAGS:
        if only is None and setting.name in SUBJECTS:
            add = parser.add_argument_group(SUBJECTS[setting.name]).add_argument
        if (only is None or setting.name in only) and setting.name not in without:
            about = setting.metadata
            default = (
                "" if setting.default is None or not about["metavar"] else f" (default: {as_text(setting.default)})"
            )
            form = {"metavar": about["metavar"]} if about["metavar"] else {"action": argparse.BooleanOptionalAction}
            add(flag(setting.name), help=about["help"] + default, **form)
    if only is None:
        parser.usage = "%(prog)s [options]"
        parser.add_argument("--preset", metavar="NAME", help=f"start from a recipe: {', '.join(preset_names())}")
        parser.add_argument("--config", metavar="FILE.toml", help="start from a file, such as a run's config.toml")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return _with_derived(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, DfaError) as error:
        raise DfaError(f"{path}: {error}") from None


def _with_derived(given: Mapping[str, Any]) -> dict[str, Any]:
    """`derived` becomes the names of the values that are still as a run derived them. The user has edited any other."""
    values = parsed({name: value for name, value in given.items() if name != "derived"})
    if "derived" in given:
        if not isinstance(given["derived"], Mapping):
            raise DfaError("`derived` must be a table of settings")
        derived = parsed(given["derived"])
        values["derived"] = frozenset(name for name, value in derived.items() if values.get(name) == value)
    return values


def chosen(given: Mapping[str, Any], read_config: Callable[[Path], dict[str, Any]] = read_toml) -> dict[str, Any]:
    """The settings that were named, directly or through `preset` and `config`. What a run derived is left out."""
    preset, config = given.get("preset"), given.get("config")
    if preset and preset not in preset_names():
        raise DfaError(f"--preset must be one of {', '.join(preset_names())}, not {preset!r}")
    from_preset = read_toml(PRESETS / f"{preset}.toml") if preset else {}
    from_files = from_preset | (read_config(Path(config)) if config else {})
    direct, earlier = _underived(_direct(given)), _underived(from_files)
    if direct.keys() & {"epochs", "steps"}:  # either replaces a file's length
        earlier = {name: value for name, value in earlier.items() if name not in ("epochs", "steps")}
    return earlier | direct


def flagged(given: Mapping[str, Any]) -> frozenset[str]:
    """The settings that were named directly. A whole config.toml that is passed as keywords does not count."""
    return frozenset() if "derived" in given else frozenset(_direct(given))


def _direct(given: Mapping[str, Any]) -> dict[str, Any]:
    return _with_derived({name: value for name, value in given.items() if name not in ("preset", "config")})


def _underived(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in {"derived", *values.get("derived", ())}}


def resolve(given: Mapping[str, Any]) -> Settings:
    return Settings(**chosen(given), flagged=flagged(given))


def as_toml(settings: Settings) -> str:
    names = [setting.name for setting in FLAGS if setting.name not in ("out", "max_seconds")]
    values = {name: getattr(settings, name) for name in names if getattr(settings, name) is not None}
    derived = {name: value for name, value in values.items() if name in settings.derived}
    return f"{tomli_w.dumps(values)}\n{_ABOUT_DERIVED}\n{tomli_w.dumps({'derived': derived})}"
