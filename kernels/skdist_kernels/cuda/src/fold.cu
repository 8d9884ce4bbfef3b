// Folds each row of a tile into one state. merge_states.cu then takes the tiles in turn.
// The rendered part also supplies State, empty_state, state_of_pair, merged and IS_WEIGHTED.
#include "tile.cuh"

// As in layout.py.
enum Diagonal { KEEP, ZERO, SKIP };

// Leaves each pair with the thread that computed it.
struct Keep {
    Real (*values)[SPAN];

    struct Line {
        Real* values;

        void take(int further, Real value) const { values[further / SIDE] = value; }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, int column) const { return {values[row / SIDE] + column / SIDE}; }
};

// The pair (i, j) of the block is on the diagonal if j - i == shift. `weights` is (items, outputs,
// columns), the next two are (1, items, rows or columns), and `runs` is (items * tiles across,
// rows, outputs * 2).
KERNEL(BLOCKS_AT_ONCE) fold(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Index shift, Index diagonal, In<Real> numbers, In<Real> weights, In<Real> of_rows,
    In<Real> of_columns, Out<Real> runs
) {
    const Place place(x.rows, y.rows);
    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item};
    Cells totals;
    contract(pairs, place.top, place.left, totals);
    Real values[SPAN][SPAN];  // Only those of real pairs are written, and read.
    run_epilogue(pairs, place.top, place.left, totals, Keep{values});

    const Index run = place.item * ceil_div(y.rows, TILE) + place.left / TILE;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
        const Index row = place.top + own_row(i);
        State states[SPAN];
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            const int in_tile = first_column() + COLUMN_STEP * j;
            const Index column = place.left + in_tile;
            const Index treatment = column - row == shift ? diagonal : KEEP;
            states[j] = empty_state();
            if (row >= x.rows || column >= y.rows || treatment == SKIP) continue;
            states[j] = state_of_pair(
                {numbers.data}, treatment == ZERO ? Real(0) : values[i][j], Real(in_tile),
                of_rows.row(0, place.item), row, of_columns.row(0, place.item), column
            );
        }
        for (Index output = 0; output < runs.columns / 2; ++output) {
            State state = empty_state();
#pragma unroll
            for (int j = 0; j < SPAN; ++j) {
                State own = states[j];
                const Index column = place.left + first_column() + COLUMN_STEP * j;
                if (IS_WEIGHTED && column < y.rows)
                    own.first *= weights.row(place.item, output)[column];
                state = merged(state, own);
            }
            // The threads of one row are neighbours in a warp.
            for (int gap = SIDE / 2; gap; gap /= 2) state = merged(state, from_partner(state, gap));
            if (first_column() != 0 || row >= x.rows) continue;
            runs.row(run, row)[2 * output] = state.first;
            runs.row(run, row)[2 * output + 1] = state.second;
        }
    }
}
