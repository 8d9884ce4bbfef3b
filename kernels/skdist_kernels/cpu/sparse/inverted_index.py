"""The entries of some sparse rows, sorted by their columns.

Column c is in the bucket ``c * factor >> shift``. For narrow rows that is c itself. For wide ones
it is a hash, so that the size of an index follows its entries however wide the rows are.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, GOLDEN_RATIO, Code, Pointer, Value
from skdist_kernels.cpu.sparse.rows import Row, SparseRows, row_types

MAX_ROWS = 4096
"""The most rows in one index. The tallies of so many pairs stay in a core's own caches."""

# A record has a 64-bit field for each of these, and then one for each further mark.
KEY_FIELD = 0
"""The key is ``column * MAX_ROWS + row``."""
VALUE_FIELD = 1
FIRST_MARK_FIELD = 2


class InvertedIndex(NamedTuple):
    """The index of some rows.

    Attributes
    ----------
    buckets : the first record of each bucket, and the end of the last.
    records : shape (entries, fields). Within a bucket they are in the order of their rows.
    factor, shift : they lead from a column to its bucket.
    """

    buckets: Argument
    records: Argument
    factor: Argument
    shift: Argument

    def bucket_of(self, column: Value) -> Pointer:
        """In a kernel: the place in ``buckets`` that has the start of a column's bucket."""
        return self.buckets.data + ((column * self.factor) >> self.shift)

    def record(self, place: Value, n_marks: int) -> Pointer:
        """In a kernel: the address of a record."""
        return self.records.data + (FIRST_MARK_FIELD + n_marks) * place


INDEX_TYPES = InvertedIndex(
    buckets=ArrayType(np.int64, 1), records=ArrayType(np.int64, 2), factor=INTEGER, shift=INTEGER
)


def _each_entry(code: Code, rows: SparseRows) -> Iterator[tuple[Value, Value, Value]]:
    """Write a loop over the stored entries, with the row, the column and the place of each."""
    with code.loop(0, rows.starts.shape[0] - 1) as j:
        row = Row.of(rows, j)
        with code.loop(0, row.n_stored) as entry:
            yield j, row.columns[entry], rows.starts.data[j] + entry


@cache
def _index_loop(dtype: np.dtype, n_marks: int) -> Kernel:
    """Return a counting sort, whose arguments are the rows and then an index with zero buckets.

    The count for bucket b goes to place b + 2. After the running sum, place b + 1 has the start of
    bucket b, and serves as its cursor. That leaves it at the start of bucket b + 1.
    """

    def write(code: Code, *arguments: Argument) -> None:
        n_row_fields = len(SparseRows._fields)
        rows = SparseRows._make(arguments[:n_row_fields])
        index = InvertedIndex._make(arguments[n_row_fields:])
        buckets = index.buckets.data

        for _, column, _ in _each_entry(code, rows):
            count = index.bucket_of(column) + 2
            count[0] = count[0] + 1
        with code.loop(1, index.buckets.shape[0]) as bucket:
            buckets[bucket] = buckets[bucket] + buckets[bucket - 1]

        for j, column, entry in _each_entry(code, rows):
            cursor = index.bucket_of(column) + 1
            place = cursor[0]
            cursor[0] = place + 1
            record = index.record(place, n_marks)
            record[KEY_FIELD] = column * MAX_ROWS + j
            (record + VALUE_FIELD).view(rows.values.data.element)[0] = rows.values.data[entry]
            for mark in range(n_marks):
                record.view(F64)[FIRST_MARK_FIELD + mark] = rows.marks.row(entry)[mark]

    return build_kernel(write, [*row_types(dtype), *INDEX_TYPES], "sparse index", n_marks)


def build_index(rows: SparseRows, width: int) -> InvertedIndex:
    """Index up to ``MAX_ROWS`` prepared rows, which have ``width`` columns."""
    n_entries, n_marks = rows.marks.shape
    records = np.empty((n_entries, FIRST_MARK_FIELD + n_marks), np.int64)
    # With this many buckets, two columns whose keys wrap around to one are in different buckets.
    n_bits = max(n_entries, MAX_ROWS).bit_length()
    if width < 2**n_bits:
        index = InvertedIndex(np.zeros(width + 2, np.int64), records, factor=1, shift=0)
    else:
        buckets = np.zeros(2**n_bits + 2, np.int64)
        index = InvertedIndex(buckets, records, factor=GOLDEN_RATIO, shift=64 - n_bits)
    _index_loop(rows.values.dtype, n_marks)((*rows, *index))
    return index
