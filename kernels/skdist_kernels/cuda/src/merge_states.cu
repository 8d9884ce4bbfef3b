// Merges the runs that fold.cu wrote into the states of their rows, in the order of their columns
// and in double precision. So that a few long rows still fill the GPU, each row may be cut into
// parts, which have states of their own. Each thread takes one output of one part of one row.
//
// The rendered part supplies State, STATE_SIZE, COLUMN_SLOT, empty_state and merged, with Real as
// double. COLUMN_SLOT is the place in a state of the number that is a column, or else -1.
#include "reductions.cuh"
#include "rendered.cuh"

// runs            (items * runs in the block, rows, outputs * STATE_SIZE)
// first_run       How many runs of the whole row come before the block.
// run_length      The columns in each run. It is 0 if the runs hold columns of the whole matrix.
// runs_per_part   The length of a part, and n_parts their number in the whole row.
// states          (items * parts, rows, outputs * STATE_SIZE). A part's first run overwrites them.
KERNEL(1) merge_states(
    In<Run> runs, Index first_run, Index run_length, Index runs_per_part, Index n_parts,
    Out<double> states
) {
    const Index n_outputs = states.columns / STATE_SIZE;
    const Index flat_row = thread_in_grid() / n_outputs;
    const Index flat_part = flat_row / states.rows;
    const Index row = flat_row % states.rows;
    if (flat_part >= states.items) return;

    const Index item = flat_part / n_parts;
    const Index n_runs = runs.items / (states.items / n_parts);
    const Index part_start = flat_part % n_parts * runs_per_part;
    const Index start = greater(part_start, first_run);
    const Index stop = lesser(part_start + runs_per_part, first_run + n_runs);
    if (start >= stop) return;

    const Index first_slot = thread_in_grid() % n_outputs * STATE_SIZE;
    const Row<double> stored = states.row(flat_part, row);
    State state = empty_state();
#pragma unroll
    for (int slot = 0; slot < STATE_SIZE; ++slot) {
        if (start > part_start) state.numbers[slot] = stored[first_slot + slot];
    }

    for (Index run = start; run < stop; ++run) {
        const Row<const Run> numbers = runs.row(item * n_runs + run - first_run, row);
        State run_state;
#pragma unroll
        for (int slot = 0; slot < STATE_SIZE; ++slot) {
            run_state.numbers[slot] = numbers[first_slot + slot];
            // A run counts columns from its own start.
            if (slot == COLUMN_SLOT) run_state.numbers[slot] += double(run * run_length);
        }
        state = merged(state, run_state);
    }

#pragma unroll
    for (int slot = 0; slot < STATE_SIZE; ++slot) stored[first_slot + slot] = state.numbers[slot];
}
