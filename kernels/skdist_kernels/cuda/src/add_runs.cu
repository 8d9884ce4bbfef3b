// The last step of a backward pass: adds the sums of gradient.cu or pair_rows.cu in a fixed order.
#include "views.cuh"
#include "rendered.cuh"

// `run_sums` is (items * runs, rows, features), and `accumulators` is (items, rows, features).
// A thread takes one accumulator.
KERNEL(1) add_runs(In<Real> run_sums, Out<double> accumulators) {
    const Index flat_row = thread_in_grid() / accumulators.columns;
    const Index feature = thread_in_grid() % accumulators.columns;
    const Index item = flat_row / accumulators.rows;
    const Index row = flat_row % accumulators.rows;
    if (item >= accumulators.items) return;

    const Index n_runs = run_sums.items / accumulators.items;
    double total = accumulators.row(item, row)[feature];
#pragma unroll 8
    for (Index run = 0; run < n_runs; ++run) {
        total += run_sums.row(item * n_runs + run, row)[feature];
    }
    accumulators.row(item, row)[feature] = total;
}
