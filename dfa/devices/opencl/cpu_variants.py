"""Finds a compiled program that will do, so that predicting uses the one that training compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dfa.devices.opencl import kernel_cache
from dfa.devices.opencl.encoder import Wants
from dfa.devices.opencl.runtime import cl


class Variant(NamedTuple):
    wants: Wants
    rounds: bool
    training: str
    """A checksum of what tells one loss, rule and optimizer from another."""

    def serves(self, other: "Variant", numbered: int) -> bool:
        """Records already use the other's first `numbered` activations by their numbers."""
        own, wanted = self.wants, other.wants
        fixed = max(1, numbered) if wanted.activations else 0  # the first has the fastest epilogue
        return (
            own.activations[:fixed] == wanted.activations[:fixed]
            and set(own.activations) >= set(wanted.activations)
            and own.images >= wanted.images
            and own.tensors >= wanted.tensors
            and self.rounds >= other.rounds
            and (self.training == other.training or not wanted.trains)
        )


def chosen(
    device: cl.Device, family: str, wanted: Variant, numbered: int, source: Callable[[], str]
) -> tuple[Variant, str]:
    """An earlier one of the family, or else the wanted one, which is noted for later. Each comes with its source."""
    earlier = kernel_cache.earlier_variant(device, family, lambda note: _from_note(note).serves(wanted, numbered))
    if earlier:
        return _from_note(earlier[0]), earlier[1]
    text = source()
    kernel_cache.note_variant(device, family, wanted, text)
    return wanted, text


def _from_note(note: Any) -> Variant:
    (activations, *flags), *fields = note
    return Variant(Wants(tuple(tuple(map(tuple, rows)) for rows in activations), *flags), *fields)
