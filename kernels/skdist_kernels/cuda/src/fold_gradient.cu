// Replaces each distance of a block by a fold's gradient by that distance. Each thread takes one
// pair.
//
// The rendered part supplies pair_gradient and IS_WEIGHTED.
#include "reductions.cuh"
#include "rendered.cuh"

// distances           (items, rows, columns)
// grad                (items, rows, outputs): the gradient by the fold's results.
// marked_columns      (1, items, rows): one column of the block for each row.
// only_marked_count   If true, only the marked column has a gradient. Otherwise it alone has none.
// The other arrays are as in fold.cu.
KERNEL(1) fold_gradient(
    Out<Real> distances, In<Real> grad, In<Real> scalars, In<Real> weights, In<Real> row_offsets,
    In<Real> column_offsets, In<Index> marked_columns, Index only_marked_count
) {
    const Index row_in_batch = thread_in_grid() / distances.columns;
    const Index column = thread_in_grid() % distances.columns;
    const Index item = row_in_batch / distances.rows;
    const Index row = row_in_batch % distances.rows;
    if (item >= distances.items) return;

    const Row<const Real> row_grad = grad.row(item, row);
    Real incoming = 0;
    if (IS_WEIGHTED) {
        for (Index output = 0; output < grad.columns; ++output)
            incoming = fused(weights.row(item, output)[column], row_grad[output], incoming);
    } else {
        incoming = row_grad[0];
    }

    const bool is_marked = marked_columns.row(0, item)[row] == column;
    const bool has_gradient = only_marked_count ? is_marked : !is_marked;
    Real& value = distances.row(item, row)[column];
    value = pair_gradient(
        {scalars.data}, value, row_offsets.row(0, item), row, column_offsets.row(0, item), column,
        has_gradient ? incoming : Real(0)
    );
}
