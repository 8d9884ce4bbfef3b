// Adds each item's runs to its totals, in turn. `runs` is (items * runs, rows, features).
#include "views.cuh"
#include "rendered.cuh"

KERNEL(1) add_runs(In<Real> runs, Out<double> totals) {
    const Index line = thread_in_grid() / totals.columns;
    const Index feature = thread_in_grid() % totals.columns;
    const Index item = line / totals.rows, row = line % totals.rows;
    if (item >= totals.items) return;
    const Index n_runs = runs.items / totals.items;
    double total = totals.row(item, row)[feature];
#pragma unroll 8
    for (Index run = 0; run < n_runs; ++run) total += runs.row(item * n_runs + run, row)[feature];
    totals.row(item, row)[feature] = total;
}
