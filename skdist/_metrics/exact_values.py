"""Let a float kernel compare values that its dtype cannot tell apart."""

from __future__ import annotations

import numpy as np

from skdist._inputs.mixed import OBJECT, MixedOperand
from skdist._inputs.operand import Entries, Operand, as_contiguous, placeholder
from skdist._metrics.spec import Params
from skdist._utils.chunking import Items
from skdist._utils.options import FLOAT32, FLOAT64

_MAX_EXACT_INTEGER = {FLOAT32: 2**24, FLOAT64: 2**53}


class _Unrounded(Operand):
    """An operand whose values are read as Python's numbers."""

    def __init__(self, source: MixedOperand) -> None:
        super().__init__(placeholder(source.shape, OBJECT), source.name)
        self._source = source

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self._source.read_as(OBJECT, items, rows)


def _unrounded(operand: Operand) -> Operand:
    return _Unrounded(operand) if isinstance(operand, MixedOperand) and operand.rounds else operand


def is_exact_in(dtype: np.dtype, given: np.dtype) -> bool:
    """Whether the float ``dtype`` holds every value of the ``given`` one."""
    return given != OBJECT and given.itemsize <= dtype.itemsize - (given.kind in "iu")


def _survives(operand: Operand, dtype: np.dtype) -> bool:
    if operand.dtype == OBJECT or is_exact_in(dtype, operand.dtype):
        return operand.dtype != OBJECT
    if operand.dtype.kind in "iu":
        lowest, highest = operand.min_max()
        return max(-int(lowest), int(highest)) <= _MAX_EXACT_INTEGER[dtype]
    return all(
        np.array_equal(as_contiguous(part, dtype), part, equal_nan=True)
        for part in operand.values()
    )


class _Coded(Operand):
    """An operand whose values are replaced, as they are read, by their rank among ``values``."""

    def __init__(self, source: Operand, values: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(placeholder(source.shape, dtype), source.name)
        self._source, self._values = source, values

    def read(self, items: tuple, rows: slice) -> np.ndarray:
        return self._code(self._source.read(items, rows))

    def entries(self, rows: slice) -> Entries:
        entries = self._source.entries(rows)
        return entries._replace(values=self._code(entries.values))

    @property
    def row_starts(self) -> np.ndarray:
        return self._source.row_starts

    def _code(self, block: np.ndarray) -> np.ndarray:
        known = block == block
        ranks = np.searchsorted(self._values, block[known].astype(self._values.dtype))
        # Counting up through the bit patterns gives far more distinct floats than integers do.
        first = np.array(np.finfo(self.dtype).tiny).view(f"i{self.dtype.itemsize}")
        coded = np.full(block.shape, np.nan, self.dtype)
        coded[known] = (ranks.astype(first.dtype) + first).view(self.dtype)
        coded[block == 0] = 0  # So that sparse rows stay sparse.
        return coded


def encode_exactly(
    x: Operand, y: Operand, dtype: np.dtype, params: Params
) -> tuple[Operand, Operand]:
    """The operands themselves if no two values would round to one, and else their ranks."""
    x, y = (_unrounded(x),) * 2 if y is x else (_unrounded(x), _unrounded(y))
    if _survives(x, dtype) and (y is x or _survives(y, dtype)):
        return x, y
    # Only Python compares a large integer with a float, or with another kind of integer, exactly.
    common = np.result_type(x.dtype, y.dtype) if x.dtype.kind == y.dtype.kind else OBJECT
    blocks = (block for operand in (x, y) for block in operand.values())
    parts = [np.unique(block[block == block]).astype(common) for block in blocks]
    values = np.unique(np.concatenate(parts))
    coded = _Coded(x, values, dtype)
    return coded, coded if y is x else _Coded(y, values, dtype)
