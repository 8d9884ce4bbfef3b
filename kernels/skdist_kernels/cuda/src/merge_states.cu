// Merges the runs that fold.cu wrote into the states of their rows, in the order of their columns
// and in double precision. Each thread takes one output of one row.
//
// The rendered part supplies State, STATE_SIZE, COLUMN_SLOT, empty_state and merged, with Real as
// double. COLUMN_SLOT is the place in a state of the number that is a column, or else -1.
#include "reductions.cuh"
#include "rendered.cuh"

// runs          (items * runs in a row, rows, outputs * STATE_SIZE)
// column0       The column of the whole matrix at which the first run starts.
// run_length    The columns in each run.
// states        (items, rows, outputs * STATE_SIZE). They are not read if column0 is 0.
KERNEL(1) merge_states(In<Run> runs, Index column0, Index run_length, Out<double> states) {
    const Index n_outputs = states.columns / STATE_SIZE;
    const Index row_in_batch = thread_in_grid() / n_outputs;
    const Index item = row_in_batch / states.rows;
    const Index row = row_in_batch % states.rows;
    if (item >= states.items) return;

    const Index first_slot = thread_in_grid() % n_outputs * STATE_SIZE;
    const Row<double> stored = states.row(item, row);
    State state = empty_state();
#pragma unroll
    for (int slot = 0; slot < STATE_SIZE; ++slot) {
        if (column0 > 0) state.numbers[slot] = stored[first_slot + slot];
    }

    const Index n_runs = runs.items / states.items;
    for (Index run = 0; run < n_runs; ++run) {
        const Row<const Run> numbers = runs.row(item * n_runs + run, row);
        State run_state;
#pragma unroll
        for (int slot = 0; slot < STATE_SIZE; ++slot) {
            run_state.numbers[slot] = numbers[first_slot + slot];
            // A run counts columns from its own start.
            if (slot == COLUMN_SLOT) run_state.numbers[slot] += double(column0 + run * run_length);
        }
        state = merged(state, run_state);
    }

#pragma unroll
    for (int slot = 0; slot < STATE_SIZE; ++slot) stored[first_slot + slot] = state.numbers[slot];
}
