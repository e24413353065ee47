"""What readers return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dfa.errors import DfaError

Array = NDArray[Any]


@dataclass(frozen=True)
class Samples:
    origin: str
    """Where they came from, for messages."""
    inputs: Array
    """Samples along the first axis."""
    targets: Array | None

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
    train: Samples | None
    test: Samples | None
