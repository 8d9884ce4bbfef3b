// Replaces each distance of a block by a fold's gradient by that distance. Each thread takes one
// pair.
//
// The rendered part supplies pair_gradient and IS_WEIGHTED.
#include "reductions.cuh"
#include "rendered.cuh"

// distances           (items, rows, columns)
// grad                (items, rows, outputs): the gradient by the fold's results.
// chosen              (1, items, rows) or empty: the only column of each row that has a gradient.
// column0             The column of the whole matrix at which the block starts.
// skipped_diagonal    Without `chosen`, the pair (i, j) has none if j - i == skipped_diagonal.
// The other arrays are as in fold.cu.
KERNEL(1) fold_gradient(
    Out<Real> distances, In<Real> grad, In<Real> scalars, In<Real> weights, In<Real> row_offsets,
    In<Real> column_offsets, In<Index> chosen, Index column0, Index skipped_diagonal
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

    const bool has_gradient = chosen.columns ? chosen.row(0, item)[row] == column0 + column
                                             : column - row != skipped_diagonal;
    Real& value = distances.row(item, row)[column];
    value = pair_gradient(
        {scalars.data}, value, row_offsets.row(0, item), row, column_offsets.row(0, item), column,
        has_gradient ? incoming : Real(0)
    );
}
