"""Learning rules. A rule only says where a hidden layer's δ comes from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dfa.formulas.expr import Expr


@dataclass(frozen=True)
class Rule:
    route: Literal["direct", "layerwise", "none"] = "direct"
    """From the helper through B, from the layer above, or not at all."""
    signal: Callable[[Expr, Expr], Expr] | None = None
    """Direct rules: what B multiplies, from one sample's error and target at one output. None is the error itself."""
    learns_feedback: bool = False
    """Direct rules: B takes the step that the output weights would take if they read this layer."""
    mirrored: bool = False
    """Layerwise rules: a fixed random matrix stands in for the weights above."""

    @property
    def has_feedback(self) -> bool:
        """Whether errors go back through matrices besides the weights."""
        return self.route == "direct" or self.mirrored


RULES: dict[str, Rule] = {
    "dfa": Rule(),  # Nøkland 2016
    "backprop": Rule("layerwise"),
    "fa": Rule("layerwise", mirrored=True),  # feedback alignment: Lillicrap et al. 2016
    "dkp": Rule(learns_feedback=True),  # direct Kolen-Pollack: Webster et al. 2020
    "drtp": Rule(signal=lambda error, target: -target),  # direct random target projection: Frenkel et al. 2021
    "frozen": Rule("none"),
}
