"""What defines a learning rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dfa.errors import DfaError
from dfa.formulas.expr import Expr
from dfa.rules import cotangents
from dfa.rules.arrivals import Arrivals
from dfa.tracing import Tensor

_FIELDS = {
    "direct": ("signal", "learns_feedback", "cotangent"),
    "layerwise": ("mirrored", "cotangent"),
    "local": (),
    "none": (),
}


@dataclass(frozen=True)
class Rule:
    route: Literal["direct", "layerwise", "local", "none"] = "direct"
    """Where a hidden block's error comes from: the helper, the block above, a readout of its own, or nowhere."""
    signal: Callable[[Expr, Expr], Expr] | None = None
    """Direct rules: what B multiplies, from one sample's error and target at one output. None is the error itself."""
    learns_feedback: bool = False
    """Direct rules: B takes the step that the output weights would take if they read this layer."""
    mirrored: bool = False
    """Layerwise rules: fixed random matrices stand in for the weights above."""
    cotangent: Callable[[Arrivals], Tensor] | None = None
    """δh, in the shape of the block's output. None is the route's own, in cotangents.py."""

    def __post_init__(self) -> None:
        if self.route not in _FIELDS:
            raise DfaError(f"a rule's route must be {' or '.join(_FIELDS)}, not {self.route!r}")
        for name in "signal", "learns_feedback", "mirrored", "cotangent":
            if getattr(self, name) and name not in _FIELDS[self.route]:
                raise DfaError(f"{name} would have no effect on a rule with route={self.route!r}")

    @property
    def has_feedback(self) -> bool:
        """Whether errors go back through matrices besides the weights."""
        return self.route == "direct" or self.mirrored

    def cotangent_from(self, given: Arrivals) -> Tensor:
        usual = cotangents.direct if self.route == "direct" else cotangents.layerwise
        return (self.cotangent or usual)(given)
