"""What readers return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from dfa.basics.arrays import Array
from dfa.errors import DfaError

if TYPE_CHECKING:
    from dfa.data.table import Table

BYTES, LONG_INTEGERS, FLOATS = "8-bit", "16- or 32-bit", "float"
"""The kinds of image file."""
BYTE_TO_16_BITS = 65535 // 255
CLIPPED = "any"
"""For a model from before 0.5, which takes any kind, and clips its values to bytes."""


@dataclass(frozen=True)
class Samples:
    origin: str
    """Where they came from, for messages."""
    inputs: Array
    """Samples along the first axis."""
    targets: Array | None
    names: list[str] | None = None
    """What to call each sample beside its prediction: an image's file, or a stroke's name."""
    pixels: str | None = None
    """The kind of the image files that they came from."""

    def __post_init__(self) -> None:
        if self.inputs.dtype.kind not in "buif":
            raise DfaError(f"{self.origin}: the inputs must be real numbers, not {self.inputs.dtype}")
        if self.inputs.ndim == 0 or self.inputs.size == 0:
            raise DfaError(f"{self.origin}: there are no inputs (their shape is {self.inputs.shape})")
        if self.targets is not None and self.targets.shape[:1] != (len(self),):
            count = len(self.targets) if self.targets.ndim else 0
            raise DfaError(f"{self.origin}: there are {len(self):,} inputs but {count:,} targets")

    def __len__(self) -> int:
        return len(self.inputs)


class Splits(NamedTuple):
    train: Samples | Table | None
    test: Samples | Table | None


def listed(items: Any, most: int = 24) -> str:
    words = list(map(str, items))
    return ", ".join(words if len(words) <= most else [*words[: most - 4], f"… ({len(words):,} in all)", *words[-3:]])
