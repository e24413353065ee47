"""What passes are told about the device and the run."""

from typing import NamedTuple


class Options(NamedTuple):
    keeps_zeros: bool = False
    """Whether the input may come without its late offsets, for a device that skips zeros."""
    skips_losers: bool = False
    """Whether the device has `AddWinners` and `SpreadWinners`."""
    scatters: bool = False
    """Whether its `ScatterAdd` costs little beside a matmul."""
    largest_head: float = 0
    """That its `Attention` takes."""
    packed_input: bool = False
    """Whether the input's pixels are stored with no gaps between them, as the samples are."""
    rounds: bool = False
    """Whether the matmuls with the weights are to be in bf16."""
    above_is_near: bool = False
    """Whether the whole block above is on this rank, and so can write into this slice's memory."""
