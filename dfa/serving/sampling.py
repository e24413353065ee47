"""Draws text from a language model, a character at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.text import tokens_of
from dfa.errors import DfaError
from dfa.runs.description import Description


def continuation(
    description: Description,
    sums_of: Callable[[Array], Array],
    prompt: str,
    length: int,
    temperature: float,
    top_k: int | None,
    seed: int | None,
) -> Iterator[str]:
    """`sums_of` takes a window of tokens, and gives the outputs' sums at each position."""
    if not description.network.is_language:
        raise DfaError("only a language model can generate text. Train one with --task language")
    if length < 0 or not 0 <= temperature < np.inf or (top_k is not None and top_k < 1) or (seed or 0) < 0:
        raise DfaError("the length, temperature and seed must be 0 or more, and top-k 1 or more")
    vocabulary, (context,) = description.encoding.targets.labels or [], description.encoding.shape
    start = prompt.replace("\r\n", "\n") or ("\n" if "\n" in vocabulary else vocabulary[0])
    tokens, random = tokens_of(start, vocabulary, "the prompt").tolist(), np.random.default_rng(seed)
    for _ in range(length):
        tokens = tokens[-context:]
        # No position sees a later one, so it does not matter what fills the rest of the window.
        sums = sums_of(np.resize(tokens, context).astype(description.precision))[len(tokens) - 1]
        tokens.append(_drawn(description.probabilities(sums[None])[0], temperature, top_k, random))
        yield vocabulary[tokens[-1]]


def _drawn(probabilities: Array, temperature: float, top_k: int | None, random: np.random.Generator) -> int:
    if not np.isfinite(probabilities).all():
        raise DfaError("the model's outputs are not finite numbers")
    likeliest = np.argsort(-probabilities, kind="stable")[: top_k if temperature else 1]
    weights = (probabilities[likeliest] / probabilities.max()) ** (1 / (temperature or 1))
    return int(random.choice(likeliest, p=weights / weights.sum()))
