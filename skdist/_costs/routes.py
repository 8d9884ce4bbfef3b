"""The time of the CPU's dense loops, and the choice among those that give the same bits.

The numbers were tuned on 2 AMD Zen 3 cores. The benchmark groups ``core`` and ``sweep`` depend on
those of the loops, and ``metrics`` on those of the row preparations.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouteCosts:
    """These numbers change a call's time, and never a bit of its result."""

    # The time of the direct form.
    instruction_byte_ns: float = 0.003
    """The time of one vector instruction, divided by the bytes that it works on."""
    stored_byte_ns: float = 0.1
    """The time to store one byte of the result."""
    packed_row_ns: float = 2
    """The fixed time to pack a row."""
    packed_byte_ns: float = 1 / 16
    """The time to pack each byte of a row."""

    # A thin block goes to the pair loop, because packing it would cost more than tiles save.
    thin_pairs_per_row: int = 5
    """A block of wide rows is thin if it has at most this many pairs for each row and column."""
    thin_diagonal_ratio: int = 4
    """That limit is so many times as high for a triangle on the diagonal.

    Such a block has half the pairs, and half of each of its tiles is wasted.
    """
    max_thin_pairs: int = 24
    """A block of narrow rows is thin if it has at most this many pairs."""
    max_thin_columns: int = 3
    """It is also thin if it has at most this many columns, and no long side."""

    # The tiny items of a large batch run as paired rows.
    min_across_items_per_row: int = 100
    """The batch needs this many items for each row of one item."""
    max_across_terms: int = 64
    """An item may have this many terms, which are its pairs times its features."""
    min_counted_features: int = 4
    """A narrower row counts as this many features there, for the fixed cost of a pair."""

    # A block with one long side and one short side takes a tile of another shape.
    long_side_rows: int = 512
    """A side is long from this many rows."""
    max_transposed_vectors: float = 1.25
    """A tall block is transposed if its columns fill at most this many vector registers."""
    transposed_strip_rows: int = 4096
    """It is transposed in strips of this many rows, which stay in the cache."""

    # The time to prepare a row. These are estimates, which only size blocks and count threads.
    map_row_ns: float = 10
    """The fixed time of a ``RowMap``."""
    map_instruction_byte_ns: float = 1 / 400
    """The time of each of its instructions, for each byte of the row."""
    whiten_feature_ns: float = 2
    """The time to convert and centre one feature for ``Whiten``."""
    whiten_product_ns: float = 1 / 16
    """The time for each entry of its matrix."""
    sphere_row_ns: float = 100
    """The time of ``ToSphere``, which takes two sines and two cosines."""
    rank_feature_ns: float = 60
    """The time of ``Rank`` for each feature."""
    packed_bits_row_ns: float = 1
    """The time of ``Binarize`` for a row whose bits are packed already."""
    binarize_feature_ns: float = 1 / 4
    """The time of ``Binarize`` for each feature of any other row."""
