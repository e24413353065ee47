"""Settings from presets, TOML files and flags. Each overrides the one before."""

import argparse
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import tomli_w

from dfa.config.settings import SUBJECTS, Settings, as_text, flag, parsed
from dfa.errors import DfaError

PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def add_flags(
    parser: argparse.ArgumentParser, only: Collection[str] | None = None, without: Collection[str] = ()
) -> None:
    add = parser.add_argument
    for setting in fields(Settings):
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


def chosen(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were named, directly or through `preset` and `config`."""
    rest = dict(given)
    preset, config = rest.pop("preset", None), rest.pop("config", None)
    if preset and preset not in preset_names():
        raise DfaError(f"--preset must be one of {', '.join(preset_names())}, not {preset!r}")
    from_preset = read_toml(PRESETS / f"{preset}.toml") if preset else {}
    return from_preset | (read_toml(Path(config)) if config else {}) | parsed(rest)


def resolve(given: Mapping[str, Any]) -> Settings:
    return Settings(**chosen(given))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parsed(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, DfaError) as error:
        raise DfaError(f"{path}: {error}") from None


def as_toml(settings: Settings) -> str:
    return tomli_w.dumps(
        {
            name: value
            for name, value in asdict(settings).items()
            if value is not None and name not in ("out", "max_seconds")
        }
    )
