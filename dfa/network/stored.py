"""A network from the fields of a model file."""

from collections.abc import Mapping, Sequence
from typing import Any

from dfa.formulas.activations import BUILT_IN
from dfa.formulas.stored import Formula
from dfa.graph.images import Window
from dfa.network import Network
from dfa.network.block import Block
from dfa.network.convolution import Convolution
from dfa.network.dense import Dense
from dfa.network.own_block import OwnBlock


def restore_network(layers: Sequence[Mapping[str, Any]], own_activations: Mapping[str, Formula]) -> Network:
    """Raises ValueError, TypeError or LookupError for anything but a network."""
    formulas = {**own_activations, **BUILT_IN}
    *hidden, last = layers
    network = Network((*(_hidden(fields, formulas) for fields in hidden), _last(last)))
    if not all(network.reads(network.input_shape(index), index) for index in range(1, len(layers))):
        raise ValueError("the layers do not fit each other")
    return network


def _hidden(fields: Mapping[str, Any], formulas: Mapping[str, Formula]) -> Block:
    if "graph" in fields:
        return OwnBlock.from_json(fields)
    (inputs, width), activation = _sizes(fields), fields["activation"]
    if not fields["window"]:
        return Dense(inputs, width, activation, formulas[activation], _has_bias(fields))
    pairs = {name: (int(down), int(across)) for name, (down, across) in fields["window"].items()}
    pool = pairs.pop("pool")
    if inputs % (window := Window(**pairs)).taps:
        raise ValueError("a convolution does not fit its kernel")
    return Convolution(inputs, width, activation, formulas[activation], window, pool, _has_bias(fields))


def _last(fields: Mapping[str, Any]) -> Block:
    return OwnBlock.from_json(fields) if "graph" in fields else Dense(*_sizes(fields), None, bias=_has_bias(fields))


def _has_bias(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("bias", True))


def _sizes(fields: Mapping[str, Any]) -> tuple[int, int]:
    if not all(type(fields[name]) is int and fields[name] > 0 for name in ("inputs", "width")):
        raise ValueError("a layer's sizes must be whole numbers")
    return fields["inputs"], fields["width"]
