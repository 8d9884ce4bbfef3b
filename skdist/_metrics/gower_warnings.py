"""Warnings about columns of numbers that gower would silently compare as categories."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from skdist._inputs.labels import MAX_LISTED_COLUMNS
from skdist._inputs.operand import Operand
from skdist._inputs.tables import CATEGORY, Column, TableOperand
from skdist._inputs.types import ColumnNames
from skdist._utils.reporting import warn


def _describe_columns(positions: list[int], names: ColumnNames | None) -> str:
    """Name some columns at the start of a sentence, as in "Columns 'age', 'height'"."""
    labels = [repr(names[k] if names else k) for k in positions[:MAX_LISTED_COLUMNS]]
    description = ("Column " if len(positions) == 1 else "Columns ") + ", ".join(labels)
    if len(positions) > len(labels):
        description += f" and {len(positions) - len(labels)} more"
    return description


def _spells_numbers(column: Column) -> bool:
    """Return whether a column holds text alone, each cell of which is a number or is blank."""
    has_number = False
    for category in column.get("categories", ()):
        if not isinstance(category, str | bytes):
            return False
        try:
            number = float(category.strip() or "nan")
        except ValueError:
            return False
        has_number = has_number or math.isfinite(number)
    return has_number


def _is_text(column: Column) -> bool:
    if column["kind"] != CATEGORY:
        return False
    return all(isinstance(category, str | bytes) for category in column["categories"])


def warn_of_numbers_as_text(references: Operand, is_named_categorical: np.ndarray) -> None:
    """Warn if a table is all text and some column of it spells numbers.

    That is what ``np.array`` makes of rows that mix numbers and strings. Where any column has
    another type, the types have survived, and text such as a postal code is taken to be meant.
    """
    if not isinstance(references, TableOperand) or references.declares_categories:
        return
    suspects = [
        k
        for k, column in enumerate(references.table)
        if not is_named_categorical[k] and _spells_numbers(column)
    ]
    if suspects and all(map(_is_text, references.table)):
        warn(
            f"{_describe_columns(suspects, references.columns)} of {references.name}: the numbers "
            "are stored as text, so they only match or differ. NumPy turns numbers into text in "
            "an array that also holds strings. Keep them numbers, in a DataFrame or an array "
            "made with dtype=object. If they are codes, list their columns in categorical."
        )


def _finite_values(operand: Operand, columns: np.ndarray) -> Iterator[np.ndarray]:
    """Yield some columns in blocks of shape (n_rows, n_columns), with NaN in place of infinity."""
    for items, rows in operand.blocks():
        block = operand.read(items, rows)[..., columns].astype(np.float64)
        block[np.isinf(block)] = np.nan
        yield block.reshape(-1, len(columns))


def _one_value_of_each(operand: Operand, columns: np.ndarray) -> np.ndarray:
    """Return a finite value of each column, or NaN if it has none. One block usually suffices."""
    values = np.full(len(columns), np.nan)
    for block in _finite_values(operand, columns):
        values = np.fmin(values, np.fmin.reduce(block))
        if not np.isnan(values).any():
            break
    return values


def _holds_other_value(operand: Operand, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return whether each column has a finite value that is not its entry in ``values``."""
    differs = np.zeros(len(columns), bool)
    for block in _finite_values(operand, columns):
        differs |= ((block < values) | (block > values)).any(axis=0)
        if differs.all():
            break
    return differs


def warn_of_constant_columns(
    queries: Operand, references: Operand, columns: np.ndarray, names: ColumnNames | None
) -> None:
    """Warn if one of ``columns`` is constant among the references, and a query differs there.

    ``columns`` are the positions of the measures whose range is 0. Every difference in them counts
    as 1, however small it is. The operands must be in one coding.
    """
    if queries is references or not len(columns):
        return
    constants = _one_value_of_each(references, columns)
    is_affected = _holds_other_value(queries, columns, constants)
    if not is_affected.any():
        return
    # If the references do vary, the range of 0 is the user's own choice.
    is_affected &= ~_holds_other_value(references, columns, constants)
    if is_affected.any():
        warn(
            f"{_describe_columns(columns[is_affected].tolist(), names)}: the reference rows in "
            f"{references.name} hold one value and so give no range, and any other value in "
            f"{queries.name} differs by 1, however near it is. Give the range in ranges, or list "
            "the column in categorical if its values should only match or differ."
        )
