// Merges each item's runs of fold.cu into its states, in turn and in double precision.
// The rendered part supplies State and merged, with Real as double.
#include "reductions.cuh"
#include "rendered.cuh"

// `states` is (items, rows, outputs * 2). A column in run r counts from column0 + r * step.
KERNEL(1) merge_states(In<Run> runs, Index column0, Index step, Out<double> states) {
    const Index n_outputs = states.columns / 2, line = thread_in_grid() / n_outputs;
    const Index item = line / states.rows, row = line % states.rows;
    if (item >= states.items) return;
    const Index at = thread_in_grid() % n_outputs * 2, n_runs = runs.items / states.items;
    const Row<double> own = states.row(item, row);
    State state{own[at], own[at + 1]};
    for (Index run = 0; run < n_runs; ++run) {
        const Row<const Run> next = runs.row(item * n_runs + run, row);
        state = merged(state, {next[at], next[at + 1] + double(column0 + run * step)});
    }
    own[at] = state.first;
    own[at + 1] = state.second;
}
