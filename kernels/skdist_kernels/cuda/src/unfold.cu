// Makes a block of a matrix from its condensed form, with zeros on and below the diagonal.
// The rendered part supplies Source, SourceValue and Result.
#include "views.cuh"
#include "short_floats.cuh"
#include "rendered.cuh"

// `condensed` is (items, 1, pairs) for n rows. The first pair of `out` is at (row_offset,
// column_offset) in the matrix. A thread writes one element.
KERNEL(1) unfold(
    In<Source> condensed, Index n, Index row_offset, Index column_offset, Out<Result> out
) {
    const Index flat_row = thread_in_grid() / out.columns;
    const Index column = thread_in_grid() % out.columns;
    const Index item = flat_row / out.rows;
    const Index row = flat_row % out.rows;
    const Index i = row_offset + row;
    const Index j = column_offset + column;
    if (item >= out.items) return;

    const auto pairs = condensed.row(item, 0);
    out.row(item, row)[column] = i < j ? Result(SourceValue{pairs[condensed_at(n, i, j)]}) : 0;
}
