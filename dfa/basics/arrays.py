"""The type of an array, and of its numbers."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


def stored_type(precision: str) -> str:
    """Of the weights and the data."""
    return "float32" if precision == "bf16" else precision
