"""Reading two tables as floats with one meaning, which the reference rows decide.

A table numbers its categories and counts its times in its own way. Here the queries take over the
codes and the origins of the references, so that a kernel can subtract one float from the other.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from skdist._inputs import tables
from skdist._inputs.operand import Operand, placeholder
from skdist._inputs.tables import CATEGORY, NUMBER, Column, TableOperand
from skdist._utils.chunking import Items
from skdist._utils.options import FLOAT64

_ANY_NUMBERS = Column(kind=NUMBER, values=np.zeros(1))
"""Stands for any column of an operand that is a matrix of numbers, and not a table."""

_UNSEEN_CODE = np.inf
"""The code of every category that the references lack.

Queries are compared with references alone, so all such categories can share one code. As a rank,
it is as far as can be from every other.
"""


class _ColumnCoding(NamedTuple):
    """A column of the queries, with the function that turns some of its rows into floats."""

    column: Column
    to_floats: Callable[[Column], np.ndarray]


class _RecodedOperand(Operand):
    """Queries that are read in the codes and from the origins of the references."""

    def __init__(self, source: Operand, codings: list[_ColumnCoding]) -> None:
        super().__init__(placeholder(source.shape, FLOAT64), source.name)
        self._source = source
        self._codings = codings

    def read(self, items: Items, rows: slice) -> np.ndarray:
        if isinstance(self._source, TableOperand):
            columns = [tables.select_rows(coding.column, rows) for coding in self._codings]
        else:
            block = self._source.read(items, rows)[0]
            columns = [Column(kind=NUMBER, values=values) for values in block.T]
        floats = [
            coding.to_floats(column) for coding, column in zip(self._codings, columns, strict=True)
        ]
        return np.stack(floats, axis=1, dtype=np.float64)[None]


def _is_all_missing(column: Column) -> bool:
    values = column["values"]
    is_present = values >= 0 if column["kind"] == CATEGORY else values == values
    return not is_present.any()


def _all_nan(column: Column) -> np.ndarray:
    return np.full(len(column["values"]), np.nan)


def _are_comparable(query: Column, reference: Column) -> bool:
    """Return whether two columns are of one kind, or one has categories of the other's kind."""
    if query["kind"] == reference["kind"]:
        return True
    if reference["kind"] == CATEGORY:
        return query["kind"] in map(tables.kind_of, reference["categories"])
    kinds_in_query = {tables.kind_of(category) for category in query.get("categories", ())}
    return kinds_in_query == {reference["kind"]}


def _code_translation(column: Column, reference_codes: dict[Hashable, int]) -> np.ndarray:
    """Return the references' code for each code of ``column``."""
    codes = [reference_codes.get(category, _UNSEEN_CODE) for category in column["categories"]]
    codes.append(np.nan)  # MISSING_CODE picks the last entry.
    return np.array(codes)


def _category_coding(query: Column, reference: Column) -> _ColumnCoding:
    """Match the values of ``query`` to the categories of ``reference``."""
    reference_codes = {category: code for code, category in enumerate(reference["categories"])}
    if query["kind"] == CATEGORY:
        translation = _code_translation(query, reference_codes)
        return _ColumnCoding(query, to_floats=lambda part: translation[part["values"]])

    def measures_to_codes(part: Column) -> np.ndarray:
        categories = tables.as_categories(part)
        return _code_translation(categories, reference_codes)[categories["values"]]

    return _ColumnCoding(query, to_floats=measures_to_codes)


def _column_coding(
    query: Column, reference: Column, origin: np.datetime64 | None, name: str
) -> _ColumnCoding:
    """Find the way to read ``query`` in the terms of ``reference``, or raise if there is none."""
    if _is_all_missing(query) or _is_all_missing(reference):
        return _ColumnCoding(query, to_floats=_all_nan)
    if not _are_comparable(query, reference):
        raise ValueError(
            f"{name} holds {query['kind']}, but that of the reference rows holds "
            f"{reference['kind']}. Give both one type."
        )
    if reference["kind"] == CATEGORY:
        return _category_coding(query, reference)
    if query["kind"] == CATEGORY:
        query = tables.as_measures(query)
    return _ColumnCoding(query, to_floats=partial(tables.as_floats, origin=origin))


def _recoded(
    queries: Operand, references: list[Column], origins: list[np.datetime64 | None]
) -> Operand:
    if isinstance(queries, TableOperand):
        columns = queries.table
    else:
        columns = [_ANY_NUMBERS] * queries.n_features
    labels = queries.columns or range(queries.n_features)
    codings = [
        _column_coding(columns[k], references[k], origins[k], f"Column {label!r} of {queries.name}")
        for k, label in enumerate(labels)
    ]
    return _RecodedOperand(queries, codings)


def encode_tables(x: Operand, y: Operand, is_categorical: np.ndarray) -> tuple[Operand, Operand]:
    """Return the queries ``x`` and the references ``y`` as operands whose floats can be compared.

    ``is_categorical`` has a flag for each column that says whether its values match or differ.
    """
    if not isinstance(y, TableOperand):
        if isinstance(x, TableOperand):
            x = _recoded(x, [_ANY_NUMBERS] * y.n_features, origins=[None] * y.n_features)
        return x, y
    # As codes, identifiers stay distinct that would round to one float.
    references = [
        tables.as_categories(column) if is_categorical[k] else column
        for k, column in enumerate(y.table)
    ]
    coded_y = y.with_table(references)
    if x is y:
        return coded_y, coded_y
    return _recoded(x, references, y.origins), coded_y
