"""All of a model but its tensors, and its form as a file's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.encoding import Encoding
from dfa.engine.slice_graph import activations_in
from dfa.errors import DfaError
from dfa.formulas.activations import BUILT_IN, STRICTLY_RISING
from dfa.formulas.expr import evaluate, variable
from dfa.formulas.losses import LOGISTIC
from dfa.formulas.stored import Formula, checked, restore
from dfa.formulas.traced import Formulas
from dfa.network import Network
from dfa.network.own_block import OwnBlock
from dfa.network.stored import restore_network

FORMAT_VERSION = 2
"""A model of only dense layers and convolutions, with biases, is written as version 1, which all releases open."""
LINKS = ("softmax", "sigmoid", LOGISTIC, "linear")


@dataclass(frozen=True)
class Description:
    network: Network
    encoding: Encoding
    output_activation: str
    link: str
    """How class scores become probabilities."""
    precision: str
    own_activations: dict[str, Formula]

    @cached_property
    def metadata(self) -> dict[str, str]:
        architecture = {
            "layers": [layer.as_json() for layer in self.network.layers],
            **{name: getattr(self, name) for name in ("output_activation", "link", "precision", "own_activations")},
        }
        texts = {"architecture": json.dumps(architecture), "encoding": json.dumps(self.encoding.as_json())}
        is_new = any(isinstance(layer, OwnBlock) or not layer.bias for layer in self.network.layers)
        return {"format": "dfa", "format_version": str(FORMAT_VERSION if is_new else 1), **texts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from before 0.6 has the fields of format 1 as its layers' attributes."""
        if "window" in vars(state["network"].layers[-1]):
            layers = [
                vars(layer) | {"window": layer.window and vars(layer.window)} for layer in state["network"].layers
            ]
            state["own_activations"] = {name: checked(rows) for name, rows in state["own_activations"].items()}
            state["network"] = restore_network(layers, state["own_activations"])
        vars(self).update(state)

    @staticmethod
    def parse(metadata: Mapping[str, str], origin: object) -> Description:
        if metadata.get("format") != "dfa":
            raise DfaError(f"{origin} was not saved by dfa, so it does not say how to use its tensors")
        try:
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise DfaError(f"{origin} has format version {version}: open it with a newer dfa")
            fields = json.loads(metadata["architecture"])
            fields["own_activations"] = {name: checked(rows) for name, rows in fields["own_activations"].items()}
            network = restore_network(fields.pop("layers"), fields["own_activations"])
            description = Description(network, Encoding.from_json(json.loads(metadata["encoding"])), **fields)
            description._check()
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DfaError(f"{origin} has damaged metadata: {error!r}") from None
        return description

    def formulas(self, **training: Any) -> Formulas:
        hidden = self.network.layers[:-1]
        activations = [formula for layer in hidden for formula in activations_in(layer)]
        images = any(len(layer.shape) > 2 or layer.input_frame for layer in hidden)
        return Formulas(own_activations=self.own_activations, activations=activations, images=images, **training)

    @property
    def output_formula(self) -> Formula:
        return {**self.own_activations, **BUILT_IN}[self.output_activation]

    def activated(self, sums: Array) -> Array:
        """The outputs, from the last layer's sums."""
        if self.output_activation == "identity":
            return sums
        a = variable("a")
        return np.asarray(evaluate([restore(self.output_formula)(a)], {a: sums})[0])

    def answers(self, sums: Array) -> Array:
        """The number of each sample's class, or in regression its outputs."""
        targets = self.encoding.targets
        if targets.labels is None:
            return self.activated(sums)
        return np.asarray((sums if self.ranks_by_sums else targets.class_scores(self.activated(sums))).argmax(axis=1))

    @property
    def ranks_by_sums(self) -> bool:
        return self.output_activation in STRICTLY_RISING and not self.encoding.targets.dense

    def probabilities(self, sums: Array) -> Array:
        targets = self.encoding.targets
        if targets.labels is None:
            raise DfaError("a regression model has no class probabilities")
        scores = targets.class_scores(sums if self.link == LOGISTIC else self.activated(sums)).astype(float)
        if self.link == "linear":  # squared error estimates the probabilities themselves
            weights = np.maximum(scores + (1 / targets.outputs if targets.dense else 0), 1e-9)
        else:
            scores = -np.logaddexp(0, -scores) if self.link in ("sigmoid", LOGISTIC) else scores
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _check(self) -> None:
        network, encoding = self.network, self.encoding
        if (
            network.outputs != encoding.targets.outputs
            or (encoding.tokens and network.layers[-1].shape[:-1] != tuple(encoding.shape))
            or network.is_language != bool(encoding.tokens)
            or not network.reads(tuple(encoding.shape))
            or encoding.scaling.shape != (2, network.inputs)
            or not np.isfinite(encoding.scaling).all()
            or (encoding.device_bounds is not None and encoding.device_bounds.shape != (2, network.inputs))
        ):
            raise ValueError("the encoding does not fit the layers")
        if (
            self.output_activation not in {*BUILT_IN, *self.own_activations}
            or self.link not in LINKS
            or self.precision not in ("float32", "float64")
        ):
            raise ValueError("an unknown activation, link or precision")
        self.formulas()
