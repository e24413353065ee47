"""Learning rules. A rule only supplies the cotangent of a hidden block's output, and autodiff does the rest."""

from dfa.rules.rule import Rule

RULES: dict[str, Rule] = {
    "dfa": Rule(),  # Nøkland 2016
    "backprop": Rule("layerwise"),
    "fa": Rule("layerwise", mirrored=True),  # feedback alignment: Lillicrap et al. 2016
    "dkp": Rule(learns_feedback=True),  # direct Kolen-Pollack: Webster et al. 2020
    "drtp": Rule(signal=lambda error, target: -target),  # direct random target projection: Frenkel et al. 2021
    "frozen": Rule("none"),
}
