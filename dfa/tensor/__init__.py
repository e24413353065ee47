"""Tensor expressions that are differentiated and compiled: `jit`, `grad` and `jvp`. See docs/tensor.md."""

from dfa.tensor.networks import conv2d, dropout, log_softmax, max_pool, mean_squared_error, relu, sigmoid, softmax
from dfa.tensor.operations import (
    argmax,
    concatenate,
    dot,
    exp,
    log,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    reciprocal,
    reshape,
    sqrt,
    stack,
    stop_gradient,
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
    "log_softmax", "matmul", "max", "max_pool", "maximum", "mean", "mean_squared_error", "min", "minimum",
    "reciprocal", "relu", "reshape", "sigmoid", "softmax", "sqrt", "stack", "stop_gradient", "sum", "take", "tanh",
    "transpose", "value_and_grad", "where",
]  # fmt: skip
