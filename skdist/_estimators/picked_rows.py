"""Rows of the input that an estimator shows in a fitted attribute."""

from __future__ import annotations

import numpy as np

from skdist._inputs.arrays import is_frame
from skdist._inputs.operand import ObjectOperand, Operand
from skdist._inputs.picking import read_at
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tables import TableOperand
from skdist._inputs.types import ArrayInput


def rows_as_given(X: ArrayInput, operand: Operand, rows: np.ndarray) -> ArrayInput:
    """Return a copy of some rows of ``X``, as a host array unless that cannot hold them."""
    if isinstance(operand, TableOperand):
        if not is_frame(X):
            return np.asarray(X, object)[rows]
        import narwhals

        return narwhals.from_native(X, eager_only=True)[rows.tolist(), :].to_native()
    if isinstance(operand, ObjectOperand) or (isinstance(operand, SparseOperand) and len(rows)):
        return operand.data_of(rows)
    if type(operand.data) is np.ndarray and operand.data.dtype == operand.dtype:
        return operand.data_of(rows)
    return read_at(operand, rows)
