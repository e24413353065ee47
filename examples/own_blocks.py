"""Blocks of your own, and a rule. Use them with `--plugin examples/own_blocks.py`, or import the file."""

from dfa import tensor
from dfa.extend import Rule, block, rule


@block(r"gated(\d+)")
def gated(x, parts, width):
    """Dauphin et al. 2017."""
    x = x.reshape(-1)
    value = x @ parts.parameter("value", (len(x), width)) + parts.parameter("bias", width)
    return value * tensor.sigmoid(x @ parts.parameter("gate", (len(x), width)))


@block(r"bottleneck(\d+)")
def bottleneck(x, parts, width):
    """Two layers around a skip connection. Feedback arrives at the sum, and backprop takes it through both."""
    inner = parts.activation(x @ parts.parameter("down", (len(x), width)) + parts.parameter("bias", width))
    return x + parts.parameter("gain", 1, mean=0.5) * (inner @ parts.parameter("up", (width, len(x))))


def only_where_positive(given):
    """DFA, in which only units with a positive output take feedback."""
    return (given.feedback @ given.error) * (given.output > 0)


rule("positive", Rule(cotangent=only_where_positive))
