// Replaces each distance by the gradient of a fold by it.
// The rendered part supplies pair_gradient and IS_WEIGHTED.
#include "reductions.cuh"
#include "rendered.cuh"

// `grad` is (items, rows, outputs). Each row has a `marked` column, which is left out, or else is
// the `only` one that counts. The other arrays are as in fold.cu.
KERNEL(1) fold_gradient(
    Out<Real> distances, In<Real> grad, In<Real> numbers, In<Real> weights, In<Real> of_rows,
    In<Real> of_columns, In<Index> marked, Index only
) {
    const Index line = thread_in_grid() / distances.columns;
    const Index column = thread_in_grid() % distances.columns;
    const Index item = line / distances.rows, row = line % distances.rows;
    if (item >= distances.items) return;
    const Row<const Real> incoming = grad.row(item, row);
    Real total = IS_WEIGHTED ? 0 : incoming[0];
    for (Index output = 0; IS_WEIGHTED && output < grad.columns; ++output)
        total = fused(weights.row(item, output)[column], incoming[output], total);
    const bool counts = (marked.row(0, item)[row] == column) == bool(only);
    Real& value = distances.row(item, row)[column];
    value = pair_gradient(
        {numbers.data}, value, counts ? total : Real(0), of_rows.row(0, item), row,
        of_columns.row(0, item), column
    );
}
