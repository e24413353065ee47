"""Rounds a matmul's operands to bf16, two terms to a word, in a thread's own room."""

from dfa.basics.parts import LINE, ceil_div, round_up, row_stride
from dfa.devices.memory import Arena, View
from dfa.devices.opencl.records import Kind, Operand, Record

Paired = tuple[View, list[Record]]
"""A matrix of words, and the records that fill it."""


def paired_left(a: View, room: View, lag: int) -> Paired:
    """Half as many columns."""
    if a.transposed:
        words, records = _down(a.T, room, row_stride(a.shape[0] + LINE), lag)
        return words.T, records
    width = ceil_div(a.shape[1], 2)
    words = Arena.overlay(room, a.shape[0], width, row_stride(width + LINE))
    return words, [
        _record(Kind.PAIR_ALONG, a.cut(None, strip.columns), words, lag)._replace(first_unit=strip.columns.start)
        for strip in a.strips()
    ]


def paired_right(panel: View, room: View, lag: int) -> Paired:
    """Half as many rows."""
    return _down(panel, room, round_up(panel.shape[1], LINE), lag)


def _down(source: View, room: View, stride: int, lag: int) -> Paired:
    words = Arena.overlay(room, ceil_div(source.shape[0], 2), source.shape[1], stride)
    return words, [
        _record(Kind.PAIR_DOWN, source.cut(None, strip.columns), words.cut(None, strip.columns), lag)
        for strip in source.strips()
    ]


def _record(kind: Kind, source: View, out: View, lag: int) -> Record:
    return Record(kind, lag, 0, *source.shape, out=Operand.of(out), a=Operand.of(source))
