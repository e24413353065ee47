"""All of a model but its tensors, and its form as a file's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dfa.basics.arrays import Array
from dfa.data.encoding import Encoding
from dfa.errors import DfaError
from dfa.formulas.activations import ACTIVATIONS, BUILT_IN, STRICTLY_RISING
from dfa.formulas.expr import evaluate, variable
from dfa.formulas.losses import LOGISTIC
from dfa.formulas.stored import Stored, restore
from dfa.formulas.traced import Formulas
from dfa.network import Layer, Network, Window
from dfa.network.layers import check_window

FORMAT_VERSION = 1
LINKS = ("softmax", "sigmoid", LOGISTIC, "linear")


@dataclass(frozen=True)
class Description:
    network: Network
    encoding: Encoding
    output_activation: str
    link: str
    """How class scores become probabilities."""
    precision: str
    own_activations: dict[str, Stored]

    @cached_property
    def metadata(self) -> dict[str, str]:
        architecture = {
            "layers": [asdict(layer) for layer in self.network.layers],
            **{name: getattr(self, name) for name in ("output_activation", "link", "precision", "own_activations")},
        }
        texts = {"architecture": json.dumps(architecture), "encoding": json.dumps(self.encoding.as_json())}
        return {"format": "dfa", "format_version": str(FORMAT_VERSION), **texts}

    @staticmethod
    def parse(metadata: Mapping[str, str], origin: object) -> Description:
        if metadata.get("format") != "dfa":
            raise DfaError(f"{origin} was not saved by dfa, so it does not say how to use its tensors")
        try:
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise DfaError(f"{origin} has format version {version}: open it with a newer dfa")
            fields = json.loads(metadata["architecture"])
            network = Network(tuple(map(_layer, fields.pop("layers"))))
            description = Description(network, Encoding.from_json(json.loads(metadata["encoding"])), **fields)
            description._check()
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DfaError(f"{origin} has damaged metadata: {error!r}") from None
        return description

    def formulas(self, **training: Any) -> Formulas:
        return Formulas(
            own_activations={name: restore(stored) for name, stored in self.own_activations.items()}, **training
        )

    def activation(self, name: str) -> Any:
        return restore(self.own_activations[name]) if name in self.own_activations else ACTIVATIONS[name]

    def activated(self, sums: Array) -> Array:
        """The outputs, from the last layer's sums."""
        if self.output_activation == "identity":
            return sums
        a = variable("a")
        return np.asarray(evaluate([self.activation(self.output_activation)(a)], {a: sums})[0])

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
        shape = tuple(encoding.shape)
        for layer in network.layers:
            check_window(layer)
            window = layer.window
            expected = np.prod([*shape[2:], *window.kernel] if window else shape, dtype=int)
            if (
                layer.inputs != expected
                or type(layer.width) is not int
                or layer.width < 1
                or (window and window.image != shape[:2])
            ):
                raise ValueError("the layers do not fit each other")
            shape = layer.shape
        if (
            shape != (encoding.targets.outputs,)
            or encoding.scaling.shape != (2, network.inputs)
            or not np.isfinite(encoding.scaling).all()
            or (encoding.device_bounds is not None and encoding.device_bounds.shape != (2, network.inputs))
        ):
            raise ValueError("the encoding does not fit the layers")
        used = {layer.activation for layer in network.layers[:-1]} | {self.output_activation}
        if (
            not used <= {*BUILT_IN, *self.own_activations}
            or self.link not in LINKS
            or self.precision not in ("float32", "float64")
        ):
            raise ValueError("an unknown activation, link or precision")
        self.formulas()


def _layer(fields: dict[str, Any]) -> Layer:
    window = fields["window"] and Window(
        **{name: (int(down), int(across)) for name, (down, across) in fields["window"].items()}
    )
    return Layer(fields["inputs"], fields["width"], fields["activation"], window)
