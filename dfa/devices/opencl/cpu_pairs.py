"""Rounds a matmul's operands to bf16, two terms to a word, in a thread's own room."""

from dfa.basics.parts import LINE, ceil_div, round_up, row_stride
from dfa.devices.memory import Arena, View
from dfa.devices.opencl.records import Operand, Pair, Record

Paired = tuple[View, list[Record]]
"""A matrix of words, and the records that fill it."""


def paired_left(a: View, room: View) -> Paired:
    """Half as many columns."""
    if a.transposed:
        words, records = _down(a.T, room, row_stride(a.shape[0] + LINE))
        return words.T, records
    width = ceil_div(a.shape[1], 2)
    words = Arena.overlay(room, a.shape[0], width, row_stride(width + LINE))
    return words, [_pair(a.cut(None, strip.columns), words, False, strip.columns.start) for strip in a.strips()]


def paired_right(panel: View, room: View) -> Paired:
    """Half as many rows."""
    return _down(panel, room, round_up(panel.shape[1], LINE))


def _down(source: View, room: View, stride: int) -> Paired:
    words = Arena.overlay(room, ceil_div(source.shape[0], 2), source.shape[1], stride)
    columns = [strip.columns for strip in source.strips()]
    return words, [_pair(source.cut(None, some), words.cut(None, some), down=True) for some in columns]


def _pair(source: View, out: View, down: bool, first_term: int = 0) -> Pair:
    return Pair(*source.shape, down, first_term, Operand.of(out), Operand.of(source))
