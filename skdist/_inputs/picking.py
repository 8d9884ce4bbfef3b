"""Rows and values of an operand that are picked by their indices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._inputs.convert import as_operand
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.stored import StoredOperand
from skdist._inputs.tables import is_table
from skdist._utils.chunking import UNBATCHED, entry_slices, gen_slices, length
from skdist._utils.options import MIB

_VALUE_BYTES = 12  # As a float64, with the column of a sparse entry.


def read_at(operand: Operand, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
    """These rows, or one value of each, on the host. It reads only the blocks that hold them."""
    order = np.argsort(rows)
    ordered = rows[order]
    shape = (len(rows), operand.n_features) if columns is None else rows.shape
    values = np.empty(shape, operand.dtype)
    for items, block in operand.blocks():
        places = order[slice(*ordered.searchsorted([block.start, block.stop]))]
        if len(places):
            within = slice(None) if columns is None else columns[places]
            values[places] = operand.read(items, block)[0][rows[places] - block.start, within]
    return values


def picked(operand: Operand, rows: Any) -> Operand:
    """An operand of copies of these rows, which may come in any order and repeat."""
    if isinstance(operand, StoredOperand | GpuOperand):
        return DenseOperand(read_at(operand, rows), operand.name)
    data = operand.data_of(rows)
    if is_table(operand.data) and not is_table(data):  # A frame of numbers has become an array.
        return as_operand(data, operand.name, batched=False)
    part = type(operand)(data, operand.name)
    if isinstance(part, SparseOperand) and isinstance(operand, SparseOperand):
        # The density chooses between two routes whose last bits differ.
        part.mean_entries = operand.mean_entries
    return part


def pickable_slices(budget: int, *sides: tuple[Operand, np.ndarray]) -> Iterator[slice]:
    """Cut lists of rows, which have one length, so that their copies take little of the budget."""
    max_values = max(budget // 8, MIB) // _VALUE_BYTES
    if not any(isinstance(operand, SparseOperand) for operand, _ in sides):
        width = sum(operand.n_features for operand, _ in sides)
        return gen_slices(0, len(sides[0][1]), max(max_values // width, 1))
    sizes = sum(np.diff(operand.row_starts)[rows].astype(np.int64) for operand, rows in sides)
    starts = np.r_[0, np.cumsum(sizes)]
    return entry_slices(starts, slice(0, len(starts) - 1), max_values)


def equal_rows(operand: Operand, rows: np.ndarray, others: np.ndarray, budget: int) -> np.ndarray:
    """Whether each of ``rows`` has the values of its partner in ``others``, NaN included."""
    is_equal = np.empty(len(rows), bool)
    for part in pickable_slices(budget, (operand, rows), (operand, others)):
        # One operand holds both sides, as a table's floats are offsets of its own.
        both, n = picked(operand, np.r_[rows[part], others[part]]), length(part)
        if isinstance(both, SparseOperand):
            is_equal[part] = np.diff((both.data[:n] != both.data[n:]).indptr) == 0
        else:
            a, b = np.split(both.read(UNBATCHED, slice(0, 2 * n))[0], 2)
            is_equal[part] = ((a == b) | ((a != a) & (b != b))).all(axis=1)
    return is_equal
