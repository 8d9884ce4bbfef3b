"""Turn a few features of several rows into vectors across those rows."""

from __future__ import annotations

from collections.abc import Sequence

from skdist_kernels.cpu.llvm.ir import Pointer, Value, size_of

_SEGMENT_BYTES = 16  # Shuffles are cheap only inside 128 bits; loads can fill any segment.


def features_at_once(row: Pointer) -> int:
    return _SEGMENT_BYTES // size_of(row.element)


def joined(parts: list[Value]) -> Value:
    """One vector with the lanes of all ``parts``, whose number is a power of two."""
    if len(parts) > 1 and parts[0].width == 1:
        vector = parts[0].spread(len(parts))
        for lane, part in enumerate(parts[1:], 1):
            vector = vector.with_lane(lane, part)
        return vector
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.width), high) for low, high in pairs]
    return parts[0]


def transposed(rows: Sequence[Pointer], feature: Value | int) -> list[Value]:
    """For each of ``features_at_once`` features from ``feature`` on, its value in every row."""
    side = features_at_once(rows[0])
    width = max(side, 1 << (len(rows) - 1).bit_length())
    loaded = [row.load(feature, side) for row in rows]
    loaded += loaded[-1:] * (width - len(rows))
    vectors = [joined(loaded[first::side]) for first in range(side)]

    def interleave(half: int) -> list[int]:
        return [
            segment + half * side // 2 + lane // 2 + (lane % 2) * width
            for segment in range(0, width, side)
            for lane in range(side)
        ]

    for _ in range(side.bit_length() - 1):
        vectors = [
            vectors[index].shuffle(interleave(half), vectors[index + side // 2])
            for index in range(side // 2)
            for half in (0, 1)
        ]
    return [vector.shuffle(range(len(rows))) for vector in vectors]


def by_lane(rows: Value, n_rows: int) -> list[Value]:
    """For a vector that holds ``n_rows`` rows end to end, each feature's value in every row."""
    width = rows.width // n_rows
    if n_rows == 1:
        return [rows.shuffle([lane]) for lane in range(width)]
    spare = rows.code.stack(rows.element, rows.width)
    spare[0] = rows
    starts = [spare + row * width for row in range(n_rows)]
    features = range(0, width, features_at_once(spare))
    return [vector for feature in features for vector in transposed(starts, feature)]
