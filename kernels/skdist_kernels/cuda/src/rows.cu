// Gives each row, or each row of x with the same row of y, to a thread of its own. This serves
// preparations, a row's own reductions and paired distances. The rendered part supplies map_row.
#include "reductions.cuh"
#include "rendered.cuh"

KERNEL(1) rows(In<Element> x, In<Element> y, In<Real> tables, Out<Result> out) {
    const Index item = thread_in_grid() / out.rows, row = thread_in_grid() % out.rows;
    if (item >= out.items) return;
    const Table<Real> table{tables.row(item, 0).data, x.columns};
    map_row(table, x.row(item, row), y.row(item, row), out.row(item, row));
}
