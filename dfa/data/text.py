"""A text file as windows of characters, each with the next character as its target."""

import gzip
import sys
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dfa.basics import machine
from dfa.basics.arrays import Array, stored_type
from dfa.config.settings import Settings
from dfa.data.dataset import Arrays, Dataset
from dfa.data.encoding import CHARACTERS, Encoding
from dfa.data.samples import Samples
from dfa.data.targets import Targets
from dfa.errors import DfaError

MOST_CHARACTERS, LARGEST_VOCABULARY = 1_000_000_000, 20_000
DEFAULT_CONTEXT = 64
_BYTES_A_CHARACTER = 24
"""While a text is read and encoded."""


def load_text(settings: Settings, encoding: Encoding | None) -> Dataset:
    """The last part validates. `encoding` is that of an earlier run."""
    text, dtype = read_text(settings.data), stored_type(settings.precision)
    encoding = encoding or _fitted(text, settings.data, settings.context or DEFAULT_CONTEXT)
    tokens, (context,) = tokens_of(text, encoding.targets.labels or [], settings.data), encoding.shape
    split = len(tokens) - round(len(tokens) * settings.validation)
    validation, training = _windows(tokens[split:], context), _windows(tokens[:split], context)
    if len(training) < 2 or (settings.validation and not len(validation)):
        raise DfaError(
            f"{settings.data} has {len(tokens):,} characters, too few for a context of {context} with "
            f"--validation {settings.validation:g}"
        )
    # The last window is only there for the others to be shifted into. See `Dataset.training_arrays`.
    windows = np.concatenate([validation, training])
    train = _arrays(Samples("", windows[:, :-1], windows[:, 1:]), encoding, dtype)._replace(rows=len(windows) - 1)
    test = _arrays(windows_of(settings.test_data, None, encoding), encoding, dtype) if settings.test_data else Arrays(0)
    notes = [f"{len(tokens):,} characters, {encoding.targets.outputs:,} of them different"]
    return Dataset(encoding, train, test, np.arange(train.rows) < len(validation), notes)


def windows_of(data: object, targets: ArrayLike | None, encoding: Encoding) -> Samples:
    """All of a text file, or an array that has a row of tokens for each window."""
    vocabulary, (context,) = encoding.targets.labels or [], encoding.shape
    if isinstance(data, str | Path):
        windows = _windows(tokens_of(read_text(str(data)), vocabulary, str(data)), context)
        if not len(windows):
            raise DfaError(f"{data} must be longer than the context, which is {context} characters")
        return Samples(str(data), windows[:, :-1], windows[:, 1:])
    samples = Samples("the data", np.asarray(data), None if targets is None else np.asarray(targets))
    if not np.isin(samples.inputs, np.arange(len(vocabulary))).all():
        raise DfaError(f"a language model takes the numbers of its labels, from 0 to {len(vocabulary) - 1}")
    return samples


def read_text(source: str) -> str:
    path = Path(source).expanduser()
    if not path.is_file():
        raise DfaError(f"{source} is not a file. A language model needs --data, with a text file")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise DfaError(f"{source} is not UTF-8 text ({error.reason}). Save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DfaError(f"{source} cannot be read: {error}") from None
    if "\0" in text:
        raise DfaError(f"{source} is not UTF-8 text: it has null characters. Save it as UTF-8")
    if len(text) > MOST_CHARACTERS:
        raise DfaError(f"{source} has more than {MOST_CHARACTERS:,} characters, which is the limit")
    machine.require_memory(_BYTES_A_CHARACTER * len(text), source)
    return text


def tokens_of(text: str, vocabulary: Sequence[str], origin: str) -> Array:
    """Each character's place in the vocabulary."""
    codes, missing = _code_points(text), len(vocabulary)
    places = np.full(sys.maxunicode + 1, missing, np.min_scalar_type(missing))
    places[list(map(ord, vocabulary))] = np.arange(len(vocabulary))
    tokens = places[codes]
    if len(unknown := codes[tokens == missing]):
        raise DfaError(f"{origin} has the character {chr(unknown[0])!r}, which the model does not know")
    return np.asarray(tokens)


def _code_points(text: str) -> Array:
    """An accented letter is one character, however it was typed."""
    return np.frombuffer(unicodedata.normalize("NFC", text).encode("utf-32-le", "surrogatepass"), "<u4")


def _fitted(text: str, origin: str, context: int) -> Encoding:
    vocabulary = [chr(code) for code in np.flatnonzero(np.bincount(_code_points(text)))]
    if not 2 <= len(vocabulary) <= LARGEST_VOCABULARY:
        raise DfaError(f"{origin} has {len(vocabulary):,} different characters, and needs 2 to {LARGEST_VOCABULARY:,}")
    return Encoding([context], [1.0] * context, [0.0] * context, Targets(vocabulary), tokens=CHARACTERS)


def _windows(tokens: Array, context: int) -> Array:
    """Each has one token more than the context, which is also the next window's first."""
    if len(tokens) <= context:
        return np.zeros((0, context + 1), tokens.dtype)
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]


def _arrays(windows: Samples, encoding: Encoding, dtype: str) -> Arrays:
    return Arrays(len(windows), encoding.inputs(windows, dtype), np.ascontiguousarray(windows.targets, dtype))
