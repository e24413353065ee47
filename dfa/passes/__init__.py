"""Rewrites that make a graph faster. Any may be left out, and none but `round_to_bf16` changes more than rounding.

Each takes a graph's outputs and gives those of a better graph. All but `gather_activations` come after autodiff, so
the nodes that they make need no derivative.
"""

from collections.abc import Callable, Iterator, Sequence

from dfa.graph import Node
from dfa.passes.convolve_backwards import convolve_backwards
from dfa.passes.fold_views import fold_views
from dfa.passes.fuse_activation import fuse_activation
from dfa.passes.fuse_bias import fuse_bias
from dfa.passes.fuse_dropout import fuse_dropout
from dfa.passes.fuse_multiply_add import fuse_multiply_add
from dfa.passes.fuse_optimizer import fuse_optimizer
from dfa.passes.fuse_pooling import fuse_pooling
from dfa.passes.fuse_slope import fuse_slope, scale_in_place
from dfa.passes.gather_activations import gather_activations
from dfa.passes.keep_zeros import keep_zeros
from dfa.passes.merge_duplicates import merge_duplicates
from dfa.passes.narrow_products import narrow_products
from dfa.passes.options import Options
from dfa.passes.round_to_bf16 import round_to_bf16
from dfa.passes.skip_losers import skip_losers
from dfa.passes.work_before_broadcasting import work_before_broadcasting

Pass = Callable[[Sequence[Node], Options], list[Node]]
BEFORE_AUTODIFF: Sequence[Pass] = (gather_activations,)
PASSES: Sequence[Pass] = (
    fold_views,
    work_before_broadcasting,
    merge_duplicates,
    fuse_bias,
    keep_zeros,
    fuse_pooling,
    skip_losers,
    convolve_backwards,
    narrow_products,
    round_to_bf16,
    fuse_activation,
    fuse_dropout,
    scale_in_place,
    fuse_slope,
    fuse_optimizer,
    fuse_multiply_add,
)


def stages(outputs: Sequence[Node], options: Options) -> Iterator[tuple[str, list[Node]]]:
    """The graph as it was traced, and after each pass."""
    outputs = list(outputs)
    yield "traced", outputs
    for rewrite in PASSES:
        outputs = rewrite(outputs, options)
        yield rewrite.__name__, outputs


def optimised(outputs: Sequence[Node], options: Options) -> list[Node]:
    *_, (_, last) = stages(outputs, options)
    return last
