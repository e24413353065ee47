"""The type of an array, and of its numbers."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
EXACT_IN_FLOAT32, EXACT_IN_FLOAT64 = 2**24, 2**53
"""Each type holds every whole number up to this."""


def stored_type(precision: str) -> str:
    """Of the weights and the data."""
    return "float32" if precision == "bf16" else precision
