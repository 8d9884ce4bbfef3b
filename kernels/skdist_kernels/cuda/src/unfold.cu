// A block of the matrix from its condensed form, with zeros on and below the diagonal.
#include "views.cuh"
#include "short_floats.cuh"
#include "rendered.cuh"

// `condensed` is (items, 1, pairs) for n rows, and the block's first pair is (row0, column0).
KERNEL(1) unfold(In<Source> condensed, Index n, Index row0, Index column0, Out<Result> out) {
    const Index line = thread_in_grid() / out.columns, column = thread_in_grid() % out.columns;
    const Index item = line / out.rows, row = line % out.rows, i = row0 + row, j = column0 + column;
    if (item >= out.items) return;
    const auto pairs = condensed.row(item, 0);
    out.row(item, row)[column] = i < j ? Result(SourceForm{pairs[condensed_at(n, i, j)]}) : 0;
}
