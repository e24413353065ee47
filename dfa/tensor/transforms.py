"""`jit`, `grad` and `jvp`, with the meanings that JAX gives them."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial, update_wrapper, wraps
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from optree import PyTreeSpec as Structure
from optree import tree_flatten

from dfa import graph, passes
from dfa.basics import machine
from dfa.basics.arrays import EXACT_IN_FLOAT32, Array
from dfa.config.sources import resolve
from dfa.errors import DfaError
from dfa.graph import Name, Node
from dfa.graph.autodiff import pull_back, push_forward
from dfa.passes.options import Options
from dfa.tensor.compiled import Compiled
from dfa.tracing import Kind, ShapeError, Tensor, as_tensor, is_tracing, kind_of, tracing

Function = Callable[..., Any]
_flatten: Callable[[Any], tuple[list[Any], Structure]] = tree_flatten
"""Arguments and results may be lists, tuples and dictionaries of arrays, nested to any depth."""
_RESULT_TYPES: dict[str, type] = {"b": np.bool, "i": np.int64}
_SIGNATURE = attrgetter("shape", "dtype")


class Trace(NamedTuple):
    arguments: list[Node]
    outputs: list[Node]
    kinds: list[Kind]
    structure: Structure


class Version(NamedTuple):
    """A function for one combination of shapes and types."""

    compiled: Compiled
    structure: Structure
    """Of its results."""
    checked: list[int]
    """The arguments whose whole numbers could be too long for it."""
    casts: list[tuple[int, type]]
    """The results that are not floats."""


class Jitted:
    """A function that is traced and compiled once for each combination of shapes and types."""

    def __init__(self, function: Function, **settings: Any) -> None:
        self._function, self._settings = function, resolve(settings)
        self._versions: dict[Hashable, Version] = {}
        update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if is_tracing():
            return self._function(*arguments, **named)
        leaves, structure = _flatten((arguments, named or None))
        arrays = list(map(np.asarray, leaves))
        key = os.getpid(), structure, *map(type, leaves), *map(_SIGNATURE, arrays)
        if not (version := self._versions.get(key)):
            version = self._versions[key] = self._compile(structure, arrays, _precision(leaves))
        for place in version.checked:
            _require_exact(arrays[place])
        results = version.compiled(arrays)
        for place, dtype in version.casts:
            results[place] = results[place].astype(dtype)
        return version.structure.unflatten(results)

    def _compile(self, structure: Structure, arrays: Sequence[Array], precision: str) -> Version:
        trace = self._trace(structure, arrays)
        compiled = Compiled(trace.arguments, trace.outputs, replace(self._settings, precision=precision))
        checked = [place for place, array in enumerate(arrays) if array.dtype.kind in "iu" and precision == "float32"]
        casts = [(place, _RESULT_TYPES[kind]) for place, kind in enumerate(trace.kinds) if kind != "f"]
        return Version(compiled, trace.structure, checked, casts)

    def graphs(self, *arguments: Any, **named: Any) -> dict[str, str]:
        """The graph for these arguments as text: as it was traced, and after each pass."""
        leaves, structure = _flatten((arguments, named))
        outputs = self._trace(structure, list(map(np.asarray, leaves))).outputs
        return {name: graph.as_text(nodes) for name, nodes in passes.stages(outputs, Options())}

    def _trace(self, structure: Structure, arrays: Sequence[Array]) -> Trace:
        names = (Name("number", place) for place in range(len(arrays)))
        tensors = [Tensor(graph.argument(array.shape, next(names)), kind_of(array.dtype)) for array in arrays]
        arguments, named = _unflatten(structure, tensors)
        with tracing():
            result_structure, results = _tensors_of(self._function(*arguments, **named or {}))
        nodes, outputs = [tensor.node for tensor in tensors], [result.node for result in results]
        if any(node.primitive == "argument" and node not in nodes for node in graph.ordered(outputs)):
            raise DfaError("the function uses a tensor that was kept from an earlier trace. Pass it as an argument")
        return Trace(nodes, outputs, [result.kind for result in results], result_structure)


def jit(function: Function, device: str = "auto", **settings: Any) -> Jitted:
    """`device` is as for training, and so are the `settings`: threads, gpus and kernels."""
    if unknown := settings.keys() - {"threads", "gpus", "kernels"}:
        raise DfaError(f"jit takes device, threads, gpus and kernels, and not {', '.join(sorted(unknown))}")
    return Jitted(function, device=device, **settings)


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives a scalar function's value, and its gradient by one argument or by several.

    With `has_aux`, the function returns a pair, of which the second is only passed on.
    """
    places = [argnums] if isinstance(argnums, int) else list(argnums)

    @wraps(function, updated=())
    def both(*arguments: Any, **named: Any) -> Any:
        if not all(-len(arguments) <= place < len(arguments) for place in places):
            raise DfaError(f"argnums is {argnums}, and the function was given {len(arguments)} arguments")
        if len({place % len(arguments) for place in places}) < len(places):
            raise DfaError(f"argnums is {argnums}, which names an argument twice")
        if not is_tracing():
            return _at_once(
                partial(_with_some, both, arguments, named, places), *(arguments[place] for place in places)
            )
        structure, inputs = _marked(tuple(arguments[place] for place in places))
        result = _with_some(function, arguments, named, places, *_unflatten(structure, inputs))
        if isinstance(result, tuple | list) != has_aux:
            raise ShapeError("grad needs a function that returns one number, or with has_aux=True a pair")
        value = as_tensor(result[0] if has_aux else result)
        if value.shape:
            raise ShapeError(f"grad needs a function that returns one number, and this gives shape {value.shape}")
        nodes = pull_back(value.node, graph.constant(1), [tensor.node for tensor in inputs])
        gradients = _unflatten(structure, map(Tensor, nodes))
        return result, gradients[0] if isinstance(argnums, int) else gradients

    return both


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    both = value_and_grad(function, argnums, has_aux)

    @wraps(function, updated=())
    def gradient(*arguments: Any, **named: Any) -> Any:
        result, gradients = both(*arguments, **named)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The function's results at `primals`, and their derivatives in the direction of `tangents`."""
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise DfaError("jvp takes its primals and tangents as tuples, with an entry for each argument")
    if not is_tracing():
        return _at_once(partial(jvp, function), primals, tangents)
    (structure, inputs), (other, changes) = _marked(tuple(primals)), _tensors_of(tuple(tangents))
    if structure != other or [each.shape for each in inputs] != [each.shape for each in changes]:
        raise ShapeError("each tangent must have the structure and the shape of its primal")
    structure, results = _tensors_of(function(*_unflatten(structure, inputs)))
    given = {primal.node: change.node for primal, change in zip(inputs, changes, strict=True)}
    derivatives = push_forward([result.node for result in results], given)
    return _unflatten(structure, results), _unflatten(structure, map(Tensor, derivatives))


def public(operation: Function, tensors: int = 1, lists: bool = False) -> Function:
    """Lets an operation take arrays outside a trace too. Its first arguments are `tensors`, or `lists` of them."""

    @wraps(operation)
    def either(*arguments: Any, **named: Any) -> Any:
        if is_tracing():
            return operation(*arguments, **named)
        arrays = [list(map(np.asarray, each)) if lists else _as_leaf(each) for each in arguments[:tensors]]
        return _at_once(lambda *some: operation(*some, *arguments[tensors:], **named), *arrays)

    return either


def _unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return structure.unflatten(leaves)


def _as_leaf(operand: Any) -> Any:
    return np.asarray(operand) if isinstance(operand, list | tuple) else operand


def _at_once(function: Function, *arguments: Any) -> Any:
    return Jitted(function, device="numpy", threads=machine.own_core_count())(*arguments)


def _with_some(function: Function, arguments: Sequence[Any], named: Any, places: list[int], *others: Any) -> Any:
    """Calls the function with the arguments at these places replaced."""
    changed = list(arguments)
    for place, other in zip(places, others, strict=True):
        changed[place] = other
    return function(*changed, **named)


def _tensors_of(tree: Any) -> tuple[Structure, list[Tensor]]:
    leaves, structure = _flatten(tree)
    return structure, list(map(as_tensor, leaves))


def _marked(tree: Any) -> tuple[Structure, list[Tensor]]:
    """Fresh nodes for these values: reshapes that change nothing.

    Other uses of the same values, as in a closure, then count as constants.
    """
    structure, tensors = _tensors_of(tree)
    if any(tensor.kind != "f" for tensor in tensors):
        raise DfaError("derivatives are taken by floats, and this argument has whole numbers. Write 2.0 for 2")
    return structure, [Tensor(Node("reshape", tensor.shape, (tensor.node,))) for tensor in tensors]


def _precision(leaves: Sequence[Any]) -> str:
    """Python's own floats ask for float64 only if no array has floats."""
    types = [np.asarray(leaf).dtype for leaf in leaves if type(leaf) is not float]
    sizes = [dtype.itemsize for dtype in types if dtype.kind == "f"]
    return "float32" if sizes and max(sizes) <= 4 else "float64"


def _require_exact(whole_numbers: Array) -> None:
    if max(-int(whole_numbers.min()), int(whole_numbers.max())) > EXACT_IN_FLOAT32:
        raise DfaError(f"float32 holds whole numbers only up to {EXACT_IN_FLOAT32:,}. Pass float64 arrays")
