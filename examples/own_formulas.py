"""One of each thing that you can add. Use it with `--plugin examples/own_formulas.py`, or import it."""

from dfa.extend import Rule, activation, convolution, exp, layer, log, loss, maximum, optimizer, rule, sign, where


@activation
def elu(a):
    return where(a > 0, a, exp(a) - 1)


@activation
def softplus(a):
    return maximum(a, 0) + log(1 + exp(-abs(a)))


@loss(softmax=True)
def focal(z, y):
    """Lin et al. 2017. With `softmax`, z is the log of a class's probability."""
    return -y * (1 - exp(z)) ** 2 * z


@optimizer(rate=3e-4, states=1)
def lion(w, g, state, lr, t):
    """Chen et al. 2023."""
    (momentum,) = state
    return [w - lr * sign(0.9 * momentum + 0.1 * g), 0.99 * momentum + 0.01 * g]


# DFA in which each entry of the error is cut down to -1, 0 or 1.
rule("ternary", Rule(signal=lambda error, target: where(abs(error) > 0.1, sign(error), 0)))


@layer(r"rows(\d+)x(\d+)")
def rows(shape, activation, channels, height):
    """rows16x3 is 16 filters that each see 3 whole rows: a convolution along time, for samples of [steps, values]."""
    return convolution(shape, activation, channels, kernel=(height, shape[1]))
