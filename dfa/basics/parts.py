"""Cutting counts and ranges into parts, and padding rows."""

LINE = 16
"""Rows start on multiples of this many numbers: a cache line of float32, and the widest vector."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()


def even_parts(whole: range, parts: int, unit: int = 1) -> list[range]:
    """At most `parts` nearly equal, non-empty parts of `whole`, cut at multiples of `unit`. Larger ones first."""
    units = ceil_div(len(whole), unit)
    parts = min(parts, units)
    size, larger = divmod(units, max(parts, 1))
    cuts = [(part * size + min(part, larger)) * unit for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in zip(cuts, cuts[1:], strict=False)]


def row_stride(width: int) -> int:
    """An odd number of cache lines, so that a column's entries do not compete for one cache set."""
    return (ceil_div(width, LINE) | 1) * LINE
