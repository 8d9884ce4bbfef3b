"""Which pairs of a matrix a kernel takes, on any device."""

from enum import IntEnum


class Layout(IntEnum):
    """Which pairs (i, j) are stored, and where."""

    FULL = 0
    UPPER = 1
    """Those with j >= i, at their place in the full matrix."""
    CONDENSED = 2
    """Those with j > i, row after row, in an array of shape (items, 1, pairs)."""


class Diagonal(IntEnum):
    """What a fold does with the pairs (i, i)."""

    KEEP = 0
    ZERO = 1
    """Their distance counts as 0."""
    SKIP = 2


WORD_BITS = 34
"""A weighted histogram adds the whole part of a product to one int64 word, and so many bits of its
fraction to the next. The whole part has no more bits than that either."""
