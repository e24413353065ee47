"""Each operation of `dfa.tensor` as a function of one array, written so that plain NumPy can run it too."""

from types import SimpleNamespace

import numpy as np


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _conv2d(x, weights, stride=1, padding=0):
    x = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(x, weights.shape[2:], (1, 2))[:, ::stride, ::stride]
    return np.einsum("nyxcij,ocij->nyxo", patches, weights)


def _max_pool(x, size, stride):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride].max(axis=(4, 5))


_SAME = "exp log sqrt tanh maximum minimum where sum mean max argmax reshape transpose concatenate take dot reciprocal"
_SAME += " min stack"
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in _SAME.split()},
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    softmax=_softmax,
    log_softmax=lambda x, axis: np.log(_softmax(x, axis)),
    conv2d=_conv2d,
    max_pool=_max_pool,
    avg_pool=lambda x, size: np.lib.stride_tricks.sliding_window_view(x, size, (1, 2))[:, :: size[0], :: size[1]].mean(
        (4, 5)
    ),
    normalise=lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
    mean_squared_error=lambda a, b: ((a - b) ** 2).mean(),
)


def fixed(*shape):
    """Numbers that depend only on the shape."""
    return np.random.default_rng(shape).normal(size=shape)


def _image(m, x):
    return m.reshape(x, (1, *x.shape[:2], -1))


# Each takes a namespace and an array of three axes, and gives such an array.
STEPS = {
    "add": lambda m, x: x + fixed(x.shape[2]),
    "subtract": lambda m, x: fixed(x.shape[1], 1) - x - x[:1],
    "multiply": lambda m, x: 0.5 * x * x[:, :, ::-1],
    "divide": lambda m, x: x / (1 + x[:, :1] ** 2),
    "power": lambda m, x: (1 + x * x) ** m.tanh(x) + 2 ** m.tanh(x) - (1 + x * x) ** -0.5,
    "exp and log": lambda m, x: m.log(1 + m.exp(m.tanh(x))),
    "sqrt and reciprocal": lambda m, x: m.reciprocal(m.sqrt(1 + x**2)) * x,
    "sigmoid": lambda m, x: m.sigmoid(-x),
    "relu": lambda m, x: m.relu(x - 0.1234) + 0.3 * abs(x + 0.4321),
    "maximum": lambda m, x: m.maximum(x, fixed(*x.shape)) - 0.3 * m.minimum(x, 0.2345),
    "where": lambda m, x: m.where((x > 0.1357) & ~(x >= 0.9753) | (x == 7), x * x, -x),
    "not equal": lambda m, x: x * (1 + (x != m.max(x, 2, keepdims=True))),
    "softmax": lambda m, x: m.softmax(x, 2) + m.softmax(x, 0) + 0.1 * x,
    "sum": lambda m, x: x + 0.1 * m.sum(x, (0, 2), keepdims=True) + 0.1 * x.sum(1)[:, None],
    "mean": lambda m, x: x - 0.5 * m.mean(x) * x.mean(-1, keepdims=True),
    "max": lambda m, x: x + m.max(x + fixed(*x.shape), 1, keepdims=True) - m.max(x + fixed(*x.shape)),
    "argmax": lambda m, x: x + m.argmax(x + fixed(*x.shape), 2)[..., None] / 50 + m.argmax(fixed(*x.shape) + x) / 999,
    "squared error": lambda m, x: x + 0.1 * m.mean_squared_error(x, fixed(*x.shape)),
    "reshape": lambda m, x: m.reshape(x, (x.shape[2], x.shape[0], -1)),
    "transpose": lambda m, x: m.transpose(x, (1, 2, 0)),
    "reverse axes": lambda m, x: x.T,
    "slices": lambda m, x: x[-1:, ::2] + x[0, 0, -1],
    "concatenate": lambda m, x: m.concatenate([x, m.concatenate([2 * x, x[:, :, :1]], -1)[:, :1, 1:]], axis=1),
    "take": lambda m, x: m.take(x, [0, -1, 0], axis=1) + m.take(x, 0),
    "index by a result": lambda m, x: x + x[:, m.argmax(x[0] + fixed(*x.shape[1:]), 0), np.arange(x.shape[2])][:, None],
    "dot": lambda m, x: m.dot(x, fixed(x.shape[2], 19)) / 4 + fixed(19),
    "matmul on the left": lambda m, x: fixed(5, x.shape[1]) @ x / 4,
    "batched matmul": lambda m, x: m.tanh(x @ x.transpose(0, 2, 1) / 9 + x[:, :, :1]),
    "transposed matmul": lambda m, x: m.tanh(x.transpose(0, 2, 1) @ m.tanh(x) / 9),
    "vectors": lambda m, x: x + m.tanh(x @ x[0, 0] / 9)[..., None] + m.tanh(x[0, :, 0] @ x[0] / 9),
    "a number for a bias": lambda m, x: x @ fixed(x.shape[2], 37) / 9 + x[0, 0, 0],
    "a mean of a broadcast": lambda m, x: x * m.mean(x @ fixed(x.shape[2], 20) + x[0, 0, 0]),
    "log_softmax": lambda m, x: m.log_softmax(x, 2) / 3 + x,
    "stack and min": lambda m, x: m.min(m.stack([x, fixed(*x.shape)], -2), 2),
    "conv2d": lambda m, x: m.conv2d(_image(m, x), fixed(4, x.shape[2], 3, 2) * x[0, 0, 0], 2, 1)[0] / 9,
    "avg_pool": lambda m, x: m.avg_pool(_image(m, x), (min(2, x.shape[0]), 1))[0],
    "normalise": lambda m, x: m.normalise(x + 3 * fixed(*x.shape)) + x,
    "max_pool": lambda m, x: m.max_pool(_image(m, x + fixed(*x.shape)), min(2, *x.shape[:2]), 1)[0],
}


def chained(m, names):
    def function(x):
        for name in names:
            x = STEPS[name](m, x)
        return x

    return function
