// Adds each row of values to that row's sums, by the labels of the columns. One thread owns each
// sum and takes the columns in rising order, so no bit depends on the grid or on the block's shape.
#include "views.cuh"
#include "rendered.cuh"

// values             (items, rows, columns)
// labels             (items, labelings, columns)
// skipped_diagonal   The value (i, j) is left out if j - i == skipped_diagonal.
// n_parts            The threads for each row, a power of two. Each owns every n_parts-th label.
// sums               (items, labels, rows)
KERNEL(1) label_sums(
    In<Real> values, In<Index> labels, Index skipped_diagonal, Index n_parts, Out<double> sums
) {
    const Index row = thread_in_grid() % values.rows;
    const Index part = thread_in_grid() / values.rows % n_parts;
    const Index item = thread_in_grid() / values.rows / n_parts;
    if (item >= sums.items) return;

    const Row<const Real> own_values = values.row(item, row);
    for (Index column = 0; column < values.columns; ++column) {
        if (column - row == skipped_diagonal) continue;
        for (Index labeling = 0; labeling < labels.rows; ++labeling) {
            const Index label = labels.row(item, labeling)[column];
            if ((label & (n_parts - 1)) == part) sums.row(item, label)[row] += own_values[column];
        }
    }
}
