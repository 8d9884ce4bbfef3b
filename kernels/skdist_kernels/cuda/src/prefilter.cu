// Rules pairs out of a euclidean search with float16 products, and lists the columns of the rest.
// The rendered part supplies `limit`: the largest squared distance for a value within a bound.
#include "panels.cuh"
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int SPAN = 8, TILE = PANEL;

// The most by which a computed squared distance exceeds the true one, as a share of the two
// squared norms: for rounding both rows to float16, for each truncated step, and for the rest.
inline float error_share(int n_steps) { return 0x1p-10f + n_steps * 0x1p-19f + 0x1p-16f; }

// `distances` and `indices` are (1, rows, capacity), with the k nearest so far in order at the
// front. `counts` is the entries in use, and a row falls back to a direct search once that exceeds the capacity.
// A block walks across `n_tiles` tiles. Every `skipped`-th column is left out, unless that is 0.
KERNEL(2) prefilter(
    In<int> x_panels, In<int> y_panels, In<Real> param_buffers, Index n_columns, Index n_tiles,
    Index skipped, Index k, In<Real> distances, Out<Index> indices, Out<int> counts
) {
    __shared__ float rooms[TILE], factors[TILE];
    __shared__ bool is_open[TILE];
    const unsigned down = ceil_div(indices.rows, TILE);
    const Index top = Index(blockIdx.x % down) * TILE, first = blockIdx.x / down * n_tiles * TILE;
    const Panel x(x_panels, 0, top);
    const int n_steps = parts_in(x_panels), capacity = indices.columns;
    const float kept = 1 - error_share(n_steps);
    int* const count = counts.data + top;

    if (const int row = threadIdx.x; row < TILE) {
        is_open[row] = top + row < indices.rows && count[row] <= capacity;
        const Real bound = is_open[row] ? distances.row(0, top + row)[k - 1] : 0;
        // The constant covers whatever underflows float32.
        const float most = limit({param_buffers.data, 0}, bound) + 0x1p-100f;
        rooms[row] = most - kept * x.squared_norms()[row];
        factors[row] = -2 * x.scales()[row];
    }
    __syncthreads();
    unsigned long long open = 0;
    for (int i = 0; i < SPAN; ++i) open |= (is_open[own_row(i)] ? 0xffull : 0) << i * SPAN;

    const Index stop = lesser(first + n_tiles * TILE, n_columns);
    for (Index left = first; left < stop; left += TILE) {
        const Panel y(y_panels, 0, left);
        const Quad *x_quad = x.quad(warp_row()), *y_quad = y.quad(warp_column());
        float sums[SPAN / 2][SPAN / 2][4] = {};
#pragma unroll 2
        for (int step = 0; step < n_steps; ++step, x_quad += PART_QUADS, y_quad += PART_QUADS)
#pragma unroll
            for (int j = 0; j < SPAN / 2; ++j)
#pragma unroll
                for (int i = 0; i < SPAN / 2; ++i) add_products(x_quad, i, y_quad, j, sums[i][j]);

        unsigned long long passed = 0;
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            const float scale = (y.scales() + first_column())[COLUMN_STEP * j];
            const float norm = kept * (y.squared_norms() + first_column())[COLUMN_STEP * j];
#pragma unroll
            for (int i = 0; i < SPAN; ++i) {
                const float product = sums[i / 2][j / 2][i % 2 + j % 2 * 2] * scale;
                // NaN passes: it stands for no bound yet, or for a norm out of range.
                if (!(fused(product, factors[own_row(i)], norm) > rooms[own_row(i)]))
                    passed |= 1ull << (i * SPAN + j);
            }
        }

        for (; passed &= open; passed &= passed - 1) {
            const int cell = __ffsll(passed) - 1, row = own_row(cell / SPAN);
            const Index column = left + first_column() + COLUMN_STEP * (cell % SPAN);
            if (column >= n_columns || (skipped && unsigned(column) % unsigned(skipped) == 0))
                continue;
            const int slot = atomicAdd(count + row, 1);
            if (slot < capacity) indices.row(0, top + row)[slot] = column;
            else open &= ~(0xffull << cell / SPAN * SPAN);
        }
        __syncwarp();  // A warp must reach a product together.
    }
}
