"""Turn a few features of several rows into vectors across those rows."""

from __future__ import annotations

from collections.abc import Sequence

from skdist_kernels.cpu.llvm.ir import Pointer, Value, size_of

_SEGMENT_BYTES = 16
"""A vector is made of segments of this size. Shuffles are cheap only within a segment, while a load
can fill any of them."""


def features_at_once(row: Pointer) -> int:
    """Return how many features of a row fill a segment."""
    return _SEGMENT_BYTES // size_of(row.element)


def joined(parts: list[Value]) -> Value:
    """Return one vector with the lanes of all ``parts``, whose number is a power of two."""
    if len(parts) > 1 and parts[0].width == 1:
        vector = parts[0].spread(len(parts))
        for lane in range(1, len(parts)):
            vector = vector.with_lane(lane, parts[lane])
        return vector
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.width), high) for low, high in pairs]
    return parts[0]


def _interleaved(a: Value, b: Value, side: int, first: int) -> Value:
    """Within each segment of ``side`` lanes, take those of a and b in turn, from ``first`` on."""
    lanes = []
    for segment in range(0, a.width, side):
        for place in range(segment + first, segment + first + side // 2):
            lanes += [place, a.width + place]
    return a.shuffle(lanes, b)


def transposed(rows: Sequence[Pointer], feature: Value | int) -> list[Value]:
    """For each of ``features_at_once`` features from ``feature`` on, return its value in all rows.

    With four features to a segment, vector v is loaded from the rows v, v + 4, v + 8 and so on. The
    segments at one place in the four vectors then form a square, and two rounds of interleaving
    transpose all the squares at once::

        a0 a1 a2 a3        a0 c0 a1 c1        a0 b0 c0 d0
        b0 b1 b2 b3   ->   a2 c2 a3 c3   ->   a1 b1 c1 d1
        c0 c1 c2 c3        b0 d0 b1 d1        a2 b2 c2 d2
        d0 d1 d2 d3        b2 d2 b3 d3        a3 b3 c3 d3
    """
    side = features_at_once(rows[0])
    next_power_of_two = 1 << (len(rows) - 1).bit_length()
    n_padding_rows = max(side, next_power_of_two) - len(rows)
    segments = [row.load(feature, side) for row in rows]
    segments += [segments[-1]] * n_padding_rows
    vectors = [joined(segments[first::side]) for first in range(side)]

    half = side // 2
    n_rounds = side.bit_length() - 1
    for _ in range(n_rounds):
        mixed = []
        for a, b in zip(vectors[:half], vectors[half:], strict=True):
            mixed.append(_interleaved(a, b, side, first=0))
            mixed.append(_interleaved(a, b, side, first=half))
        vectors = mixed
    return [vector.shuffle(range(len(rows))) for vector in vectors]


def by_lane(rows: Value, n_rows: int) -> list[Value]:
    """For a vector of ``n_rows`` rows end to end, return each feature's value in all the rows."""
    n_features = rows.width // n_rows
    if n_rows == 1:
        return [rows.shuffle([lane]) for lane in range(n_features)]
    spare = rows.code.stack(rows.element, rows.width)
    spare[0] = rows
    starts = [spare + row * n_features for row in range(n_rows)]
    vectors = []
    for feature in range(0, n_features, features_at_once(spare)):
        vectors += transposed(starts, feature)
    return vectors
