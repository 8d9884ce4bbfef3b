// The backward pass for one side. A block owns ROWS rows and WIDTH features of the gradient, and
// meets the other side's rows in order, DEPTH at a time. So no sum is shared between threads, and
// nothing is held for each pair and feature.
//
// The rendered part supplies N_INPUTS, N_COEFFICIENTS, coefficients, add_term and exact.
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int SIDE = 16, DEPTH = 16, ROW_SPAN = 4, ROWS = SIDE * ROW_SPAN, WIDTH = SIDE * SPAN;

static_assert(SIDE * SIDE == THREADS && RUN % DEPTH == 0);

struct Runs {
    Real at[SPAN];
};

// Inlined, this would keep an address in registers for every sum.
__noinline__ void close_runs(Runs runs, Row<double> totals, Index first) {
#pragma unroll
    for (int f = 0; f < SPAN; ++f)
        if (first + SIDE * f < totals.size) totals[first + SIDE * f] += runs.at[f];
}

// `grad` and `ties` are (items, own rows, other rows), and `inputs` has N_INPUTS such planes for
// each item. The result is added to `totals`, so the other side may come in blocks of whole runs.
KERNEL(1) gradient(
    In<Element> own, In<Element> other, In<Real> tables, In<Real> grad, In<Real> inputs,
    In<Real> ties, Out<double> totals
) {
    __shared__ Real weights[DEPTH][ROWS + 1][N_COEFFICIENTS];
    __shared__ bool doubts[DEPTH][ROWS];
    __shared__ Element others[DEPTH][WIDTH];

    const Index n_features = own.columns;
    const unsigned across = parts(n_features, WIDTH), down = parts(own.rows, ROWS);
    const Index item = blockIdx.x / across / down, top = Index(blockIdx.x / across % down) * ROWS;
    const Index left = Index(blockIdx.x % across) * WIDTH;
    const Table<Real> table{tables.row(item, 0).data, n_features};
    const int first_row = threadIdx.x / SIDE, first_feature = threadIdx.x % SIDE;

    // Past an edge a thread repeats the last row or feature, and stores nothing.
    Index features[SPAN];
    Element mine[ROW_SPAN][SPAN];
    Runs runs[ROW_SPAN] = {};
#pragma unroll
    for (int f = 0; f < SPAN; ++f) {
        features[f] = lesser(left + first_feature + SIDE * f, n_features - 1);
#pragma unroll
        for (int r = 0; r < ROW_SPAN; ++r) {
            const Index i = lesser(top + first_row + SIDE * r, own.rows - 1);
            mine[r][f] = own.row(item, i)[features[f]];
        }
    }

    for (Index start = 0; start < other.rows; start += DEPTH) {
        const int count = lesser(other.rows - start, DEPTH);
        bool met_doubt = false;
        for (int cell = threadIdx.x; cell < DEPTH * ROWS; cell += THREADS) {
            const bool transposed = grad.row_stride == 1;
            const int depth = transposed ? cell / ROWS : cell % DEPTH;
            const int row = transposed ? cell % ROWS : cell / DEPTH;
            if (depth >= count) continue;
            const Index i = lesser(top + row, own.rows - 1), j = start + depth;
            const Row<const Real> known{
                inputs.row(item * N_INPUTS, i).data + j * inputs.column_stride, N_INPUTS,
                inputs.item_stride,
            };
            met_doubt |= doubts[depth][row] = coefficients(
                table, grad.row(item, i)[j], known, ties.row(item, i), j, weights[depth][row]
            );
        }
        if (first_row < count) {
#pragma unroll
            for (int f = 0; f < SPAN; ++f)
                others[first_row][first_feature + SIDE * f] =
                    other.row(item, start + first_row)[features[f]];
        }
        const bool any_doubt = __syncthreads_or(met_doubt);

#pragma unroll 1
        for (int depth = 0; depth < count; ++depth)
#pragma unroll
            for (int r = 0; r < ROW_SPAN; ++r)
#pragma unroll
                for (int f = 0; f < SPAN; ++f)
                    add_term(
                        runs[r].at[f], table, features[f], weights[depth][first_row + SIDE * r],
                        mine[r][f], others[depth][first_feature + SIDE * f]
                    );

        // Pairs in doubt go straight to the totals, which only this thread touches.
        for (int cell = 0; any_doubt && cell < count * ROW_SPAN; ++cell) {
            const int depth = cell / ROW_SPAN, row = first_row + SIDE * (cell % ROW_SPAN);
            const Index i = top + row, j = start + depth;
            if (!doubts[depth][row] || i >= own.rows) continue;
            exact(
                table, own.row(item, i), other.row(item, j), grad.row(item, i)[j],
                left + first_feature, lesser(left + WIDTH, n_features), SIDE, totals.row(item, i)
            );
        }

        if ((start + DEPTH) % RUN == 0 || start + DEPTH >= other.rows) {
#pragma unroll
            for (int r = 0; r < ROW_SPAN; ++r) {
                const Index i = top + first_row + SIDE * r;
                if (i < own.rows) close_runs(runs[r], totals.row(item, i), left + first_feature);
                runs[r] = {};
            }
        }
        __syncthreads();  // The shared arrays are free for the next rows.
    }
}
