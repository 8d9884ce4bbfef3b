// Adds each item's runs to its accumulators, in turn. `runs` is (items * runs, rows, features).
#include "views.cuh"
#include "rendered.cuh"

KERNEL(1) add_runs(In<Real> runs, Out<double> accumulators) {
    const Index line = thread_in_grid() / accumulators.columns;
    const Index feature = thread_in_grid() % accumulators.columns;
    const Index item = line / accumulators.rows, row = line % accumulators.rows;
    if (item >= accumulators.items) return;
    const Index n_runs = runs.items / accumulators.items;
    double total = accumulators.row(item, row)[feature];
#pragma unroll 8
    for (Index run = 0; run < n_runs; ++run) total += runs.row(item * n_runs + run, row)[feature];
    accumulators.row(item, row)[feature] = total;
}
