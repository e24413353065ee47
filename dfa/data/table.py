"""A table's columns, and the numbers in them as people write them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np

from dfa.basics.arrays import EXACT_IN_FLOAT32, EXACT_IN_FLOAT64, Array
from dfa.data.samples import listed
from dfa.errors import DfaError

MISSING = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "?", "#N/A", "<NA>")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_DECORATED = re.compile(r"[-+−(]?\s*[$€£¥₹]?\s*[-+−]?[.,]?\d[\d.,'’\s]*(?:[eE][+-]?\d+)?\s*[$€£¥₹%]?[-)]?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?( ?Z| ?[+-]\d\d(?::?\d\d)?)?)?", re.ASCII)
_DURATION = re.compile(r"(-?\d+) (|milli|micro|nano)seconds")  # as NumPy writes one
_IN_A_SECOND = {"": 1, "milli": 1e3, "micro": 1e6, "nano": 1e9}
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
WIDE = 100
"""A table with more columns keeps them in single precision where it can, which halves its memory."""


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b")


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", tidy(name).casefold().removeprefix("# "))


@dataclass(frozen=True)
class Table:
    origin: str
    columns: dict[str, Array]
    """Floats with NaN for a missing cell, or strings with an empty one.

    Without a header, the names are 1, 2, 3 and so on.
    """
    has_header: bool
    commas_separate: bool = False
    notes: list[str] = field(default_factory=list)
    spelling: Callable[[str], Array] | None = None
    """Reads a column again, as it was written."""
    targets: Array | None = None
    """Given beside the table, in place of a column."""
    index: Sequence[str] = ()
    """The columns that a data frame saved as its index. They name the rows, and are no inputs."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: str) -> str | None:
        """The column of that name, or failing that the one that differs only in case or spacing."""
        if name in self.columns:
            return name
        close = [each for each in self.columns if _key(each) == _key(name)]
        return close[0] if len(close) == 1 else None

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise DfaError(f"{self.origin} has no column {name!r}. Its columns are {listed(self.columns)}")
        return found

    def rows(self, kept: Array) -> Table:
        if kept.all():
            return self
        columns, before = {name: cells[kept] for name, cells in self.columns.items()}, self.spelling
        return replace(self, columns=columns, spelling=before and (lambda name: before(name)[kept]))

    def with_index(self, declared: Collection[str]) -> Table:
        """pandas' own names give an index away too."""
        return replace(self, index=[name for name in self.columns if name in declared or _INDEX_NAME.fullmatch(name)])

    def renamed(self, names: Mapping[str, str]) -> Table:
        """Only these columns, each under a new name."""
        old, before = {new: name for name, new in names.items()}, self.spelling
        columns = {new: self.columns[name] for name, new in names.items()}
        return replace(self, columns=columns, index=(), spelling=before and (lambda name: before(old[name])))

    def spelt(self, name: str) -> Array:
        """A column's cells as they were written, even those that were taken for missing."""
        if not self.spelling:
            return self.columns[name]
        values, where = distinct(self.spelling(name))
        return np.array(list(map(tidy, values)), object)[where]

    def with_words(self, name: str, words: Collection[str]) -> Table:
        """With these words, such as NA, back in a column where they were taken for missing."""
        if not words or self.filled(name).all():
            return self
        spelt = self.spelt(name)
        return replace(
            self, columns=self.columns | {name: np.where(np.isin(spelt, list(words)), spelt, self.text(name))}
        )

    def filled_rows(self) -> Array:
        filled = np.zeros(len(self), bool)
        for name in self.columns:
            if (filled := filled | self.filled(name)).all():
                break
        return filled

    def filled(self, name: str) -> Array:
        cells = self.columns[name]
        return np.asarray(~np.isnan(cells) if cells.dtype.kind == "f" else cells != "")

    def text(self, name: str) -> Array:
        cells = self.columns[name]
        if cells.dtype.kind != "f":
            return cells
        values, where = np.unique(cells, return_inverse=True)
        if self.spelling and (np.abs(values) >= EXACT_IN_FLOAT64).any():
            return np.where(np.isnan(cells), "", self.spelt(name))
        return np.array(["" if np.isnan(v) else np.format_float_positional(v, trim="-") for v in values], object)[where]

    def numbers(self, name: str) -> Array:
        numbers = self.numbers_if_any(name, insist=True)
        assert numbers is not None
        return numbers

    def numbers_if_any(self, name: str, insist: bool = False) -> Array | None:
        """None for a column of text. One that is mostly numbers, or whose numbers are ambiguous, is an error."""
        cells = self.columns[name]
        if cells.dtype.kind == "f":
            return cells
        values, where = distinct(cells)
        present = [value for value in values if value]
        if (days := _times(values, present)) is not None:
            return days[where]
        if insist and present and all(value.casefold() in ("true", "false") for value in present):
            return np.array([value.casefold() == "true" if value else np.nan for value in values], float)[where]
        counts = dict(zip(values, np.bincount(where).tolist(), strict=True))
        number_like = [value for value in present if _DECORATED.fullmatch(value)]
        mostly = sum(counts[value] for value in number_like) > 0.8 * sum(counts[value] for value in present)
        # A few numbers among other codes, such as 2, 3, 4 and "5more", are categories.
        if not insist and not (mostly and (len(number_like) == len(present) or len(number_like) > 5)):
            return None
        commas = any("," in value for value in present)
        spelt = {value: value.replace("−", "-").replace(",", "." if commas else ",") for value in present}
        for value in present:
            if not NUMBER.fullmatch(spelt[value]) or (commas and "." in value):
                fix = (
                    "Write plain numbers, with one kind of decimal mark and no units or thousands separators; "
                    "leave missing cells empty"
                )
                raise DfaError(f"{self._place(name, cells, value)}, which is not a plain number like the rest. {fix}")
        with_comma = [value for value in present if "," in value]
        if (
            with_comma
            and all(_GROUPED.fullmatch(value) for value in with_comma)
            and (self.commas_separate or len(with_comma) < len(present))
        ):
            raise DfaError(
                f"{self._place(name, cells, with_comma[0])}: its comma could mark decimals or thousands. "
                "Save the numbers with a decimal point and no separators"
            )
        return np.array([float(spelt[value]) if value else np.nan for value in values])[where]

    def _place(self, name: str, cells: Array, value: str) -> str:
        return f"{self.origin}: column {name!r} has {value!r} in data row {np.argmax(cells == value) + 1}"


def _times(values: list[str], present: list[str]) -> Array | None:
    """Dates or durations, in days."""
    if present and all(map(_DATE.fullmatch, present)):
        with suppress(ValueError):
            moments = np.array([_in_utc(value) for value in values], "datetime64[ms]")
            return np.asarray((moments - np.datetime64("2000")) / np.timedelta64(1, "D"))
    elif present and all(map(_DURATION.fullmatch, present)):
        found = map(_DURATION.fullmatch, values)
        return np.array([int(match[1]) / _IN_A_SECOND[match[2]] / 86400 if match else np.nan for match in found])
    return None


def _in_utc(date: str) -> str:
    match = _DATE.fullmatch(date)
    if not (match and match[1]):
        return date
    zoned = datetime.fromisoformat(date[: match.start(1)] + match[1].strip())
    return zoned.astimezone(UTC).replace(tzinfo=None).isoformat()


def fits_single(column: Array) -> bool:
    """Whether single precision keeps a column's whole numbers exact, and resolves its range to 1 part in 65,000."""
    column = np.ma.filled(column, np.nan)
    low, high = float(np.fmin.reduce(column, initial=np.inf)), float(np.fmax.reduce(column, initial=-np.inf))
    size = max(abs(low), abs(high))
    if size == 0 or low > high:
        return True
    return 1e-30 < size < EXACT_IN_FLOAT32 and high - low > size / 256


def tidy_columns(origin: object, names: list[str], cells: Iterable[Array], notes: list[str]) -> dict[str, Array]:
    """What a `Table` holds, from columns of floats or text in which cells may be masked."""
    names, columns = list(map(tidy, names)), {}
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DfaError(f"{origin} has two columns named {twice[0]!r}")
    for name, column in zip(names, cells, strict=True):
        if column.dtype.kind == "f":
            column = np.ma.filled(column, np.nan)
        else:
            values, where = distinct(np.ma.filled(column, ""))
            values, which = distinct(
                np.array(["" if (text := tidy(value)) in MISSING else text for value in values], object)
            )
            mended = slips(values, np.bincount(which[where]).tolist()) if len(values) <= 1000 else {}
            notes += [f"read {slip!r} as {word!r} in {name!r}" for slip, word in mended.items()]
            column = np.array([mended.get(value, value) for value in values], object)[which[where]]
        columns[name] = column
    # A sheet's empty margins come out as columns with no name and no cells.
    blank = [
        name
        for name in columns
        if re.fullmatch(r"(column)?\d+", name) and not Table("", columns, True).filled(name).any()
    ]
    return {name: column for name, column in columns.items() if name not in blank} or columns


def distinct(cells: Array) -> tuple[list[str], Array]:
    """A text column's values in order of appearance, and each cell's number among them."""
    numbers: dict[str, int] = {}
    where = np.fromiter((numbers.setdefault(cell, len(numbers)) for cell in cells), np.intp, len(cells))
    return list(numbers), where


def loosely(text: str) -> str:
    """What is left of a word when case, width and a closing full stop are ignored. In short codes, case matters."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".") if len(text) > 2 else text


def slips(values: list[str], counts: list[int]) -> dict[str, str]:
    """Rare spellings of a common word, such as "Male" among many "male", each with the common one."""
    usual = {loosely(value): (count, value) for count, value in sorted(zip(counts, values, strict=True))}
    return {
        value: usual[loosely(value)][1]
        for count, value in zip(counts, values, strict=True)
        if 2 * count <= usual[loosely(value)][0]
    }


def numbered(known: Sequence[object], values: Sequence[object]) -> Array:
    """Each value's place among the known ones, or -1.

    Another file may spell them differently: 2 for 2.0, or 1 for True.
    """

    def key(value: object) -> object:
        text = {"true": "1", "false": "0"}.get(loosely(str(value)), loosely(str(value)))
        return Decimal(text) if _PLAIN_NUMBER.fullmatch(text) else text

    exact, loose = ({spell(item): place for place, item in enumerate(known)} for spell in (str, key))
    return np.array([exact.get(str(value), loose.get(key(value), -1)) for value in values], int)
