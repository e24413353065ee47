"""Parsers for the values of settings. Each takes text, and raises ValueError saying what it expected."""

import math
import re
from collections.abc import Callable, Collection
from typing import TypeVar

from dfa.network.layers import is_layer
from dfa.rules import RULES

T = TypeVar("T")


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(text)

    return parse


def number(accepts: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not accepts(value):
            raise ValueError(expected)
        return value

    return parse


positive = number(lambda value: value > 0, "a number above 0")
non_negative = number(lambda value: value >= 0, "a number, 0 or more")
fraction = number(lambda value: 0 <= value < 1, "a fraction from 0 to below 1")


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return text

    return parse


def word_or(word: str, parse_other: Callable[[str], T]) -> Callable[[str], T | str]:
    def parse(text: str) -> T | str:
        try:
            return word if text == word else parse_other(text)
        except ValueError as error:
            raise ValueError(f"{error}, or {word}") from None

    return parse


def list_of(parse_one: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    return lambda text: tuple(parse_one(item.strip()) for item in text.split(","))


def rule_names(text: str) -> str:
    """Such as dfa, or dfa,3xfrozen."""
    if text in RULES:
        return text
    names = [name for item in text.split(",") for name in _repeated(item.strip())]
    if len(names) > MOST_LAYERS or not set(names) <= RULES.keys():
        raise ValueError(f"one of {', '.join(RULES)}, or one of them for each hidden layer")
    return ",".join(names)


def _repeated(item: str) -> list[str]:
    """7x240 is 240, seven times. A count past the limit is cut to just past it."""
    repeated = re.fullmatch(r"([1-9]\d{0,8})x(.+)", item)
    return [repeated[2]] * min(int(repeated[1]), MOST_LAYERS + 1) if repeated else [item]


def boolean(text: str) -> bool:
    return one_of(["true", "false"])(text.lower()) == "true"


MOST_LAYERS = 1000


def layer_words(text: str) -> tuple[int | str, ...]:
    """Such as conv32x5,pool2,100,50. 7x240 is seven layers of 240, and `none` is no hidden layer."""
    words: list[int | str] = []
    for item in [] if text in ("", "none") else text.replace("×", "x").split(","):
        word, *others = _repeated(item.strip())
        count = 1 + len(others)
        if not is_layer(word) or len(words) + count > MOST_LAYERS:
            raise ValueError(
                f"up to {MOST_LAYERS} layers, such as 100,50,30 or 4xres128 or conv32x5,pool2,64, or a --plugin's words"
            )
        words += [int(word) if word.isdecimal() else word] * count
    return tuple(words)
