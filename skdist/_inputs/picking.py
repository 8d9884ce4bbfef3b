"""Rows and values of an operand that are picked by their indices."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from skdist._costs import costs
from skdist._inputs.convert import as_operand
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.stored import StoredOperand
from skdist._inputs.tables import is_table
from skdist._utils.chunking import UNBATCHED, entry_slices, gen_slices, length

_VALUE_BYTES = 12
"""The size of a copied value: a float64, and the int32 column of a sparse entry."""

_BUDGET_DIVISOR = 8
"""Copies of picked rows take an eighth of the memory budget, and leave the rest to the engine."""


def read_at(operand: Operand, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
    """Return ``operand[rows]``, or ``operand[rows, columns]``, as an array on the host.

    Only the blocks that hold one of the rows are read, and each of them once.
    """
    order = np.argsort(rows)
    sorted_rows = rows[order]
    shape = (len(rows), operand.n_features) if columns is None else rows.shape
    values = np.empty(shape, operand.dtype)
    for items, block_rows in operand.blocks():
        first, stop = sorted_rows.searchsorted([block_rows.start, block_rows.stop])
        if first == stop:
            continue
        positions = order[first:stop]
        rows_in_block = rows[positions] - block_rows.start
        block = operand.read(items, block_rows)[0]
        if columns is None:
            values[positions] = block[rows_in_block]
        else:
            values[positions] = block[rows_in_block, columns[positions]]
    return values


def picked(operand: Operand, rows: np.ndarray) -> Operand:
    """Return an operand of copies of these rows, which may come in any order and repeat."""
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


def picked_in_place(operand: Operand, rows: np.ndarray) -> Operand:
    """Do as ``picked`` does, but leave the copies on the operand's GPU if it is on one."""
    if not isinstance(operand, GpuOperand):
        return picked(operand, rows)
    with operand.gpu.selected():
        return GpuOperand(operand.data[operand.gpu.upload(rows)], operand.name)


def _max_picked_values(budget: int) -> int:
    max_bytes = max(budget // _BUDGET_DIVISOR, costs().inputs.min_picked_bytes)
    return max_bytes // _VALUE_BYTES


def can_pick_at_once(operand: Operand, n_rows: int, budget: int) -> bool:
    """Return whether copies of so many typical rows fit the budget."""
    row_values = operand.mean_entries if isinstance(operand, SparseOperand) else operand.n_features
    return n_rows * row_values <= _max_picked_values(budget)


def pickable_slices(budget: int, *sides: tuple[Operand, np.ndarray]) -> Iterator[slice]:
    """Cut lists of row indices into slices, so that copies of a slice's rows fit the budget.

    Each side is an operand with a list of its rows. All the lists have one length.
    """
    max_values = _max_picked_values(budget)
    _, first_rows = sides[0]
    n_picks = len(first_rows)
    if not any(isinstance(operand, SparseOperand) for operand, _ in sides):
        values_per_pick = sum(operand.n_features for operand, _ in sides)
        return gen_slices(0, n_picks, max(max_values // values_per_pick, 1))
    pick_sizes = np.zeros(n_picks, np.int64)
    for operand, rows in sides:
        pick_sizes += np.diff(operand.row_starts)[rows]
    starts = np.concatenate([[0], pick_sizes.cumsum()])
    return entry_slices(starts, slice(0, n_picks), max_values)


def equal_rows(operand: Operand, rows: np.ndarray, others: np.ndarray, budget: int) -> np.ndarray:
    """Return whether each of ``rows`` has the values of its partner in ``others``.

    In dense rows NaN equals NaN.
    """
    is_equal = np.empty(len(rows), bool)
    for part in pickable_slices(budget, (operand, rows), (operand, others)):
        n_pairs = length(part)
        # One operand holds both sides, because each table measures times from its own origin.
        both = picked(operand, np.concatenate([rows[part], others[part]]))
        if isinstance(both, SparseOperand):
            differences = both.data[:n_pairs] != both.data[n_pairs:]
            is_equal[part] = np.diff(differences.indptr) == 0
        else:
            block = both.read(UNBATCHED, slice(0, 2 * n_pairs))[0]
            first, second = np.split(block, 2)
            are_both_nan = (first != first) & (second != second)
            is_equal[part] = ((first == second) | are_both_nan).all(axis=1)
    return is_equal
