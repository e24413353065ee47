"""Arguments and results may be lists, tuples and dictionaries of arrays, nested to any depth."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

Structure = Hashable
"""All of a tree but its leaves."""
_LEAF = "leaf"


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the tree's leaves."""
    if type(tree) is np.ndarray:  # the usual case first, since each call of a compiled function pays for this
        leaves.append(tree)
        return _LEAF
    if isinstance(tree, (list, tuple)):
        return type(tree), None, tuple([flatten(branch, leaves) for branch in tree])
    if isinstance(tree, dict):
        keys = tuple(sorted(tree))
        return dict, keys, tuple([flatten(tree[key], leaves) for key in keys])
    if tree is None:
        return None
    leaves.append(tree)
    return _LEAF


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, branches = structure
    values = [next(leaves) if branch is _LEAF else unflatten(branch, leaves) for branch in branches]
    if kind is dict:
        return dict(zip(keys, values, strict=True))
    return kind(*values) if hasattr(kind, "_fields") else kind(values)
