// Folds each row of a tile into one state for each output. That is a run, and merge_states.cu then
// merges the runs of a row in turn.
//
// The rendered part also supplies State, STATE_SIZE, IS_WEIGHTED, empty_state, state_of_pair and
// merged.
#include "tile.cuh"

// What becomes of the pair of a row with itself, as in layout.py.
enum Diagonal { KEEP, ZERO, SKIP };

// The sink that leaves each distance in the registers of the thread that computed it.
struct KeepInThread {
    Real (*distances)[SPAN];

    struct Line {
        Real* distances;

        void take(int further, Real value) const { distances[further / SIDE] = value; }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, int column) const { return {distances[row / SIDE] + column / SIDE}; }
};

// Merges the states of the threads that share a row of the tile. They are neighbours in a warp, and
// all threads of the warp must call this.
inline State merged_across_row(State state) {
    for (int gap = SIDE / 2; gap > 0; gap /= 2) state = merged(state, from_partner(state, gap));
    return state;
}

// diagonal_shift   The pair (i, j) of the block is on the diagonal if j - i == diagonal_shift.
// scalars          The values of the fold's scalars.
// weights          (items, outputs, columns)
// row_offsets      (1, items, rows)
// column_offsets   (1, items, columns)
// runs             (items * tiles across, rows, outputs * STATE_SIZE)
KERNEL(BLOCKS_AT_ONCE) fold(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Index diagonal_shift, Index diagonal, In<Real> scalars, In<Real> weights, In<Real> row_offsets,
    In<Real> column_offsets, Out<Real> runs
) {
    const Place place(x.rows, y.rows);
    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item};
    Cells totals;
    contract(pairs, place.top, place.left, totals);
    // A pair beyond the edge of the block is neither written nor read.
    Real distances[SPAN][SPAN];
    run_epilogue(pairs, place.top, place.left, totals, KeepInThread{distances});

    const Index run = place.item * ceil_div(y.rows, TILE) + place.left / TILE;
    const Index n_outputs = runs.columns / STATE_SIZE;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
        const Index row = place.top + own_row(i);

        State pair_states[SPAN];
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            const int column_in_tile = first_column() + COLUMN_STEP * j;
            const Index column = place.left + column_in_tile;
            const Index treatment = column - row == diagonal_shift ? diagonal : KEEP;
            pair_states[j] = empty_state();
            if (row >= x.rows || column >= y.rows || treatment == SKIP) continue;
            const Real distance = treatment == ZERO ? Real(0) : distances[i][j];
            pair_states[j] = state_of_pair(
                {scalars.data}, distance, row_offsets.row(0, place.item), row,
                column_offsets.row(0, place.item), column, Real(column_in_tile)
            );
        }

        for (Index output = 0; output < n_outputs; ++output) {
            State state = empty_state();
#pragma unroll
            for (int j = 0; j < SPAN; ++j) {
                const Index column = place.left + first_column() + COLUMN_STEP * j;
                State weighted = pair_states[j];
                if (IS_WEIGHTED && column < y.rows)
                    weighted.numbers[0] *= weights.row(place.item, output)[column];
                state = merged(state, weighted);
            }
            state = merged_across_row(state);
            // Every thread of the row now has the state, and the first one stores it.
            if (first_column() != 0 || row >= x.rows) continue;
#pragma unroll
            for (int slot = 0; slot < STATE_SIZE; ++slot)
                runs.row(run, row)[output * STATE_SIZE + slot] = state.numbers[slot];
        }
    }
}
