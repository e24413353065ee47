"""Where a hidden block's δh comes from.

For a block h = f(a), autodiff multiplies the cotangent by f'(a). So `direct` is Direct Feedback Alignment,

    δa = (B e) ⊙ f'(a)

and `layerwise` is backprop, δa = (W_aboveᵀ δa_above) ⊙ f'(a).
"""

from functools import reduce

from dfa.rules.arrivals import Arrivals
from dfa.tracing import Tensor


def direct(given: Arrivals) -> Tensor:
    B, e = given.feedback, given.signal
    return B @ e


def identity(given: Arrivals) -> Tensor:
    """`direct` where B is the identity, as the aligned B of a residual stream is."""
    return given.signal


def layerwise(given: Arrivals) -> Tensor:
    return reduce(Tensor.__add__, given.from_above)
