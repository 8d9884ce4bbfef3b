"""Read two tables as floats with one meaning, which the reference rows decide."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from skdist._inputs import tables
from skdist._inputs.operand import Operand, placeholder
from skdist._inputs.tables import CATEGORY, NUMBER, Column, TableOperand
from skdist._metrics.spec import Params
from skdist._utils.chunking import Items
from skdist._utils.options import FLOAT64

_NUMBERS: Column = {"kind": NUMBER, "values": np.zeros(1)}
"""Stands for any column of an operand that is not a table."""
_Reader = Callable[[Column], np.ndarray]


class _Coded(Operand):
    """An operand whose columns each pass through a reader."""

    def __init__(self, source: Operand, table: list[Column] | None, readers: list[_Reader]) -> None:
        super().__init__(placeholder(source.shape, FLOAT64), source.name)
        self._source, self._table, self._readers = source, table, readers

    def read(self, items: Items, rows: slice) -> np.ndarray:
        if self._table is None:
            block = self._source.read(items, rows)[0]
            columns = [{"kind": NUMBER, "values": values} for values in block.T]
        else:
            columns = [tables.cut(column, rows) for column in self._table]
        floats = [read(column) for read, column in zip(self._readers, columns, strict=True)]
        return np.stack(floats, axis=1, dtype=np.float64)[None]


def _is_empty(column: Column) -> bool:
    values = column["values"]
    return not (values >= 0 if column["kind"] == CATEGORY else values == values).any()


def _can_meet(own: Column, reference: Column) -> bool:
    """Numbers and times can meet categories that are themselves numbers or times."""
    if own["kind"] == reference["kind"]:
        return True
    if reference["kind"] == CATEGORY:
        return own["kind"] in map(tables.kind_of, reference["categories"])
    return set(map(tables.kind_of, own.get("categories", ()))) == {reference["kind"]}


def _category_reader(own: Column, reference: Column) -> _Reader:
    codes = {category: code for code, category in enumerate(reference["categories"])}

    def translation(column: Column) -> np.ndarray:
        # Only references are compared with, so all unseen categories can share one code. As a
        # rank, it is as far as can be from every other.
        return np.array([*(codes.get(each, np.inf) for each in column["categories"]), np.nan])

    if own["kind"] == CATEGORY:
        translated = translation(own)
        return lambda column: translated[column["values"]]

    def read(column: Column) -> np.ndarray:
        column = tables.as_categories(column)
        return translation(column)[column["values"]]

    return read


def _match(own: Column, reference: Column, origin: Any, where: str) -> tuple[Column, _Reader]:
    """``own``, and the way to read it in the terms of ``reference``."""
    if _is_empty(own) or _is_empty(reference):
        return own, lambda column: np.full(len(column["values"]), np.nan)
    if not _can_meet(own, reference):
        raise ValueError(
            f"{where} holds {own['kind']}, but that of the reference rows holds "
            f"{reference['kind']}. Give both one type."
        )
    if reference["kind"] == CATEGORY:
        return own, _category_reader(own, reference)
    if own["kind"] == CATEGORY:
        own = tables.as_measures(own)
    return own, lambda column: tables.as_floats(column, origin)


def _code(operand: Operand, references: list[Column], origins: list[Any]) -> Operand:
    table = operand.table if isinstance(operand, TableOperand) else None
    labels = operand.columns or range(operand.n_features)
    matches = [
        _match(
            table[k] if table else _NUMBERS,
            references[k],
            origins[k],
            f"Column {label!r} of {operand.name}",
        )
        for k, label in enumerate(labels)
    ]
    columns, readers = map(list, zip(*matches, strict=True))
    return _Coded(operand, columns if table else None, readers)


def encode_tables(
    x: Operand, y: Operand, dtype: np.dtype, params: Params
) -> tuple[Operand, Operand]:
    if not isinstance(y, TableOperand):
        is_table = isinstance(x, TableOperand)
        return _code(x, [_NUMBERS] * y.n_features, [None] * y.n_features) if is_table else x, y
    # As codes, identifiers stay distinct that would round to one float.
    references = [
        tables.as_categories(column) if is_categorical else column
        for column, is_categorical in zip(y.table, params["categorical"], strict=True)
    ]
    coded_y = y.with_table(references)
    return coded_y if x is y else _code(x, references, y.origins), coded_y
