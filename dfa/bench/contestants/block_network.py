"""The standard blocks once more, in a peer's own operations, on the tensors of a model file."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Values = Any
"""A peer's tensor. Images have their channels last."""


class Operations(ABC):
    @abstractmethod
    def linear(self, x: Values, weight: Values, bias: Values | None) -> Values: ...

    @abstractmethod
    def convolve(self, x: Values, weight: Values, bias: Values | None, stride: int) -> Values: ...

    @abstractmethod
    def normalise(self, kind: str, x: Values, gain: Values | None, bias: Values | None) -> Values:
        """`kind` is norm or batchnorm."""

    @abstractmethod
    def attend(self, packed: Values, heads: int, causal: bool) -> Values: ...

    @abstractmethod
    def activate(self, name: str, x: Values) -> Values: ...

    @abstractmethod
    def pool(self, kind: str, x: Values, size: int) -> Values:
        """`kind` is avgpool or pool."""

    @abstractmethod
    def held(self, x: Values) -> Values:
        """With no gradient."""

    @abstractmethod
    def cross_entropy(self, sums: Values, labels: Values) -> Values: ...


class PeerNetwork:
    def __init__(self, ops: Operations, blocks: Sequence[str], activation: str, is_language: bool) -> None:
        """`blocks` has the words of each hidden block, with commas between them."""
        self._ops, self._blocks, self._activation, self._is_language = ops, blocks, activation, is_language

    def loss(self, tensors: Mapping[str, Values], x: Values, labels: Values, rule: str) -> Values:
        """Under DFA each block adds a term that is zero, and whose gradient is the block's feedback."""
        ops, zeros = self._ops, []
        for index, words in enumerate(self._blocks):
            x = self._block(words, _of_layer(tensors, index), x)
            if rule == "dfa":
                zeros.append(x - ops.held(x))
                x = ops.held(x)
        head = _of_layer(tensors, len(self._blocks))
        if self._is_language:
            return ops.cross_entropy(self._linear(head, "", self._norm("norm", head, "norm_", sum(zeros, x))), labels)
        sums = self._linear(head, "", _channel_first(x))
        for index, zero in enumerate(zeros):
            feedback = ops.held(tensors[f"layers.{index}.feedback"])
            sums = sums + _channel_first(zero) @ feedback.reshape(-1, feedback.shape[-1])
        return ops.cross_entropy(sums, labels)

    def _block(self, words: str, own: Mapping[str, Values], x: Values) -> Values:
        word, *pools = words.split(",")
        word, _, norm = word.partition("+")
        numbers = [int(number) for number in re.findall(r"\d+", word)]
        stride = numbers[2] if numbers[2:] else 1

        def activated(sums: Values) -> Values:
            return self._ops.activate(self._activation, self._norm(norm, own, "norm_", sums) if norm else sums)

        def convolved(name: str, image: Values, step: int) -> Values:
            return self._ops.convolve(image, own[f"{name}weight"], own.get(f"{name}bias"), step)

        match re.split(r"\d", word)[0]:
            case "":
                x = activated(self._linear(own, "", x))
            case "conv":
                x = activated(convolved("", x, stride))
            case "res":
                x = self._linear(own, "entry_", x) if "entry_weight" in own else x
                x = x + self._linear(
                    own, "down_", activated(self._linear(own, "up_", self._ops.normalise("norm", x, None, None)))
                )
            case "resconv":
                branch = convolved("down_", activated(convolved("up_", x, stride)), 1)
                x = branch + (convolved("entry_", x, stride) if "entry_weight" in own else x)
            case "embed":
                x = own["tokens"][x] + own["positions"]
            case "transformer":
                x = self._transformer(own, x, numbers[1], activated)
            case kind:
                x = self._norm(kind, own, "", x)
        for pool in pools:
            kind, size = pool.rstrip("0123456789"), re.findall(r"\d+", pool)
            x = self._ops.pool(kind, x, int(size[0])) if size else x.reshape(len(x), -1, x.shape[-1]).mean(1)
        return x

    def _transformer(
        self, own: Mapping[str, Values], x: Values, heads: int, activated: Callable[[Values], Values]
    ) -> Values:
        x = own["tokens"][x] if "tokens" in own else x.reshape(len(x), -1, x.shape[-1])
        x = self._linear(own, "entry_", x) if "entry_weight" in own else x
        x = x + own["positions"] if "positions" in own else x
        packed = self._linear(own, "attention_", self._norm("norm", own, "attention_norm_", x))
        x = x + self._linear(own, "mixing_", self._ops.attend(packed, heads, self._is_language))
        return x + self._linear(own, "down_", activated(self._linear(own, "up_", self._norm("norm", own, "norm_", x))))

    def _linear(self, own: Mapping[str, Values], name: str, x: Values) -> Values:
        return self._ops.linear(x, own[f"{name}weight"], own.get(f"{name}bias"))

    def _norm(self, kind: str, own: Mapping[str, Values], name: str, x: Values) -> Values:
        return self._ops.normalise(kind, x, own[f"{name}gain"], own.get(f"{name}bias"))


def _of_layer(tensors: Mapping[str, Values], index: int) -> dict[str, Values]:
    start = f"layers.{index}."
    return {name.removeprefix(start): values for name, values in tensors.items() if name.startswith(start)}


def _channel_first(x: Values) -> Values:
    return x.reshape(len(x), -1, x.shape[-1]).swapaxes(1, 2).reshape(len(x), -1)
