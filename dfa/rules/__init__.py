"""Learning rules. A rule only supplies the cotangent of a hidden block's output, and autodiff does the rest."""

from dfa.rules.rule import Rule

RULES: dict[str, Rule] = {
    "dfa": Rule(),  # Nøkland 2016
    "backprop": Rule("layerwise"),
    "fa": Rule("layerwise", mirrored=True),  # feedback alignment: Lillicrap et al. 2016
    "dkp": Rule(learns_feedback=True),  # direct Kolen-Pollack: Webster et al. 2020
    "drtp": Rule(signal=lambda error, target: -target),  # direct random target projection: Frenkel et al. 2021
    "local": Rule("local"),
    "frozen": Rule("none"),
}


class Rules:
    """A run's, from the text of --rule: one name for all hidden layers, or one for each."""

    def __init__(self, text: str) -> None:
        self.each = [RULES[name] for name in ([text] if text in RULES else text.split(","))]
        self.routes = {rule.route for rule in self.each}
        self.mirrored = any(rule.mirrored for rule in self.each)
        self.learns_feedback = any(rule.learns_feedback for rule in self.each)
        self.has_feedback = any(rule.has_feedback for rule in self.each)
        self.signal = next((rule.signal for rule in self.each if rule.signal), None)

    def __getitem__(self, layer: int) -> Rule:
        return self.each[layer % len(self.each)]
