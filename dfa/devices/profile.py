"""The CPU's tuning constants, in one place. None changes a result.

`python -m dfa.bench profile` halves and doubles each, and times the benchmark's workloads. The table in `results/`
is the measurement behind each value, unless its note gives another. Sizes count numbers, and work multiply-adds.
"""

from dataclasses import dataclass
from functools import cache

from dfa.basics import machine

_MEASURED_L2_BYTES = 1 << 20


@dataclass(frozen=True)
class Profile:
    depth_block: int = 512
    """Rows of a weight panel that are stepped, and then used for the next batch, while they are in the L2 cache."""
    left_block: int = 1 << 16
    """How much of a matmul's `a` stays in the L2 cache while it meets every panel."""
    cached_weights: int = 1 << 17
    """A thread's weights and state that the L2 cache keeps from one step to the next."""
    batch_block: int = 1024
    """The most terms of a dense layer's gradient that are added at one go."""
    pixel_block: int = 256
    """The same in a convolution."""
    packed_above: int = 48
    """The tallest batch whose gradient always reads its inputs in place, without transposing them."""
    packed_vectors: int = 384
    """The vectors of δ above which a taller batch repays that."""
    blocked_above: int = 128
    """The tallest batch that goes through each panel at one go."""
    gathered_whole: int = 1 << 15
    """The largest batch that is gathered before its matmuls. A larger one is gathered block by block."""
    fewest_sparse_terms: int = 8
    """That repay looking for zeros."""
    work_a_thread: int = 110_000
    """That repays moving a thread's results to another core."""
    entry_work: int = 12
    """What an entry of an operation on rows is counted as, when it is shared among threads."""
    score_work: int = 40
    """The same for an output that is scored."""
    finish_work: int = 60
    """The same for a weight of `FinishWinners`."""
    weight_work: int = 8
    """The same for fetching a weight."""
    traffic_work: int = 8
    """The same for a number that comes from another core. It is an estimate, and not in the table."""
    handed_on_from: int = 32
    """The smallest batch that a thread hands on in parts. Each still fills a vector when it is scored."""
    own_copies: int = 2
    """The most threads that each gather all of a batch for themselves. More gather a part each, and share it.

    It is an estimate, and not in the table.
    """


@cache
def this_machine() -> Profile:
    """The sizes that fill the L2 cache follow it, by up to a factor of two."""
    scale = min(2, max(0.5, (machine.cache_bytes(level=2) or _MEASURED_L2_BYTES) / _MEASURED_L2_BYTES))
    sizes = Profile.depth_block, Profile.left_block, Profile.cached_weights, Profile.batch_block
    return Profile(*(round(size * scale) for size in sizes))
