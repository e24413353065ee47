"""Finds a compiled program that will do, so that predicting uses the one that training compiled."""

from collections.abc import Callable
from typing import NamedTuple

from dfa.devices.opencl import kernel_cache
from dfa.devices.opencl.encoder import Wants
from dfa.devices.opencl.runtime import cl


class Variant(NamedTuple):
    wants: Wants
    rounds: bool
    training: str
    """What tells one loss, rule and optimizer from another."""
    source: str = ""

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


def chosen(device: cl.Device, family: str, wanted: Variant, numbered: int, source: Callable[[], str]) -> Variant:
    """An earlier one of the family, or else the wanted one, which is noted for later."""
    for (activations, *flags), *fields in kernel_cache.earlier_variants(device, family):
        earlier = Variant(Wants(tuple(tuple(map(tuple, rows)) for rows in activations), *flags), *fields)
        if earlier.serves(wanted, numbered):
            return earlier
    variant = wanted._replace(source=source())
    kernel_cache.note_variant(device, family, variant)
    return variant
