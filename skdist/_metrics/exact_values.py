"""An encoding that lets a float kernel compare values which its dtype cannot tell apart.

hamming asks only whether two values are equal. So where rounding would merge two of them, each
value is replaced by a float that stands for its rank among all the values.
"""

from __future__ import annotations

import numpy as np

from skdist._inputs.mixed import MAX_EXACT_INTEGER, OBJECT, MixedOperand
from skdist._inputs.operand import Entries, Operand, as_contiguous, placeholder
from skdist._metrics.spec import Params
from skdist._utils.chunking import Items


class _UnroundedOperand(Operand):
    """An operand whose values are read as Python's numbers."""

    def __init__(self, source: MixedOperand) -> None:
        super().__init__(placeholder(source.shape, OBJECT), source.name)
        self._source = source

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self._source.read_as(OBJECT, items, rows)


def _unrounded(operand: Operand) -> Operand:
    if isinstance(operand, MixedOperand) and operand.rounds:
        return _UnroundedOperand(operand)
    return operand


def is_exact_in(dtype: np.dtype, given: np.dtype) -> bool:
    """Return whether the float ``dtype`` holds every value of the ``given`` dtype."""
    if given == OBJECT:
        return False
    if given.kind in "iu":  # A float of the same size spends some of its bits on the exponent.
        return given.itemsize < dtype.itemsize
    return given.itemsize <= dtype.itemsize


def _converts_exactly(operand: Operand, dtype: np.dtype) -> bool:
    """Return whether ``dtype`` surely holds the values that an operand really has."""
    if operand.dtype == OBJECT:
        return False
    if is_exact_in(dtype, operand.dtype):
        return True
    if operand.dtype.kind in "iu":
        lowest, highest = operand.min_max()
        return max(-int(lowest), int(highest)) <= MAX_EXACT_INTEGER[dtype]
    return all(
        np.array_equal(as_contiguous(values, dtype), values, equal_nan=True)
        for values in operand.values()
    )


class _RankedOperand(Operand):
    """An operand whose values are replaced, as they are read, by a float for their rank."""

    def __init__(self, source: Operand, sorted_values: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(placeholder(source.shape, dtype), source.name)
        self._source = source
        self._sorted_values = sorted_values

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self._encode(self._source.read(items, rows))

    def entries(self, rows: slice) -> Entries:
        entries = self._source.entries(rows)
        return entries._replace(values=self._encode(entries.values))

    @property
    def row_starts(self) -> np.ndarray:
        return self._source.row_starts

    def _encode(self, block: np.ndarray) -> np.ndarray:
        is_present = block == block
        present = block[is_present].astype(self._sorted_values.dtype)
        ranks = np.searchsorted(self._sorted_values, present)
        # Rank r becomes the r-th float after the smallest normal one. Counting up through the bit
        # patterns gives far more distinct floats than whole numbers do.
        bits_dtype = np.dtype(f"i{self.dtype.itemsize}")
        first_bits = np.array(np.finfo(self.dtype).tiny).view(bits_dtype)
        encoded = np.full(block.shape, np.nan, self.dtype)
        encoded[is_present] = (ranks.astype(bits_dtype) + first_bits).view(self.dtype)
        encoded[block == 0] = 0  # Sparse rows then stay sparse.
        return encoded


def _sorted_distinct_values(x: Operand, y: Operand) -> np.ndarray:
    """Return the values of both operands, without NaN, in a dtype that holds all exactly."""
    # Only Python compares a large integer with a float, or with another kind of integer, exactly.
    common = np.result_type(x.dtype, y.dtype) if x.dtype.kind == y.dtype.kind else OBJECT
    parts = []
    for operand in (x, y):
        for values in operand.values():
            present = values[values == values]
            parts.append(np.unique(present).astype(common))
    return np.unique(np.concatenate(parts))


def encode_exactly(
    x: Operand, y: Operand, dtype: np.dtype, params: Params
) -> tuple[Operand, Operand]:
    """Return the operands themselves if ``dtype`` holds their values, and else their ranks."""
    is_one_operand = y is x
    x = _unrounded(x)
    y = x if is_one_operand else _unrounded(y)
    if _converts_exactly(x, dtype) and (is_one_operand or _converts_exactly(y, dtype)):
        return x, y
    sorted_values = _sorted_distinct_values(x, y)
    ranked_x = _RankedOperand(x, sorted_values, dtype)
    ranked_y = ranked_x if is_one_operand else _RankedOperand(y, sorted_values, dtype)
    return ranked_x, ranked_y
