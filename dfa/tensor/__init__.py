"""Tensor expressions that are differentiated and compiled: `jit`, `grad` and `jvp`. See docs/tensor.md."""

from dfa.tensor.networks import conv2d, dropout, max_pool, mean_squared_error, relu, sigmoid, softmax
from dfa.tensor.operations import (
    argmax,
    concatenate,
    dot,
    exp,
    log,
    max,
    maximum,
    mean,
    minimum,
    reciprocal,
    reshape,
    sqrt,
    sum,
    take,
    tanh,
    transpose,
    where,
)
from dfa.tensor.tracing import ShapeError, Tensor
from dfa.tensor.transforms import grad, jit, jvp, value_and_grad

__all__ = [
    "ShapeError", "Tensor", "argmax", "concatenate", "conv2d", "dot", "dropout", "exp", "grad", "jit", "jvp", "log",
    "max", "max_pool", "maximum", "mean", "mean_squared_error", "minimum", "reciprocal", "relu", "reshape", "sigmoid",
    "softmax", "sqrt", "sum", "take", "tanh", "transpose", "value_and_grad", "where",
]  # fmt: skip
