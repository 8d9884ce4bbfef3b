// Rules pairs out of a euclidean search with float16 products, and lists the columns of the rest.
//
// With e as the error_share below, the true squared distance of a pair is at least
//
//     (1 - e) |x|^2 + (1 - e) |y|^2 - 2 x.y,
//
// where x.y is the computed product. The pair is ruled out if that exceeds its row's limit. The
// first term is the same along a row, so it is moved to the limit's side to make a threshold.
//
// The rendered part supplies squared_limit: the largest squared distance of a pair within a bound.
#include "panels.cuh"
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int SPAN = 8;
constexpr int TILE = PANEL;

// Returns the most by which a computed squared distance exceeds the true one, as a share of
// |x|^2 + |y|^2. That sum is at least twice the sum of the products' sizes.
inline float error_share(int n_steps) {
    constexpr float ROUNDING_TO_HALF = 0x1p-10f;  // Each of two factors errs by up to 2^-11.
    constexpr float TRUNCATED_STEP = 0x1p-19f;    // This is above 10 units of 2^-23.
    constexpr float OTHER_ROUNDING = 0x1p-16f;    // It is ample for the few operations in float32.
    return ROUNDING_TO_HALF + n_steps * TRUNCATED_STEP + OTHER_ROUNDING;
}

// The bits of one row, in a word that has bit i * SPAN + j for a thread's pair (i, j).
constexpr unsigned long long ROW_BITS = (1 << SPAN) - 1;

// `distances` and `indices` are (1, rows, capacity), with the k nearest so far in order at the
// front. `counts` has the entries in use. A row whose count exceeds the capacity has overflowed: it
// takes no more, and is searched directly afterwards.
//
// A block takes `tiles_per_block` tiles in a row. Unless `seen_spacing` is 0, the columns that are
// multiples of it were in an earlier round, and are left out.
KERNEL(2) prefilter(
    In<int> x_panels, In<int> y_panels, In<Real> param_buffers, Index n_columns,
    Index tiles_per_block, Index seen_spacing, Index k, In<Real> distances, Out<Index> indices,
    Out<int> counts
) {
    __shared__ float thresholds[TILE], product_factors[TILE];
    __shared__ bool is_open[TILE];  // Whether a row exists, and has not overflowed.
    const unsigned tiles_down = ceil_div(indices.rows, TILE);
    const Index top = Index(blockIdx.x % tiles_down) * TILE;
    const Index start = blockIdx.x / tiles_down * tiles_per_block * TILE;
    const Panel x(x_panels, 0, top);
    const int n_steps = count_parts(x_panels);
    const int capacity = indices.columns;
    const float norm_share = 1 - error_share(n_steps);
    int* const row_counts = counts.data + top;

    if (const int row = threadIdx.x; row < TILE) {
        is_open[row] = top + row < indices.rows && row_counts[row] <= capacity;
        const Real bound = is_open[row] ? distances.row(0, top + row)[k - 1] : 0;
        constexpr float UNDERFLOW_MARGIN = 0x1p-100f;  // It covers whatever underflows float32.
        const float limit = squared_limit({param_buffers.data, 0}, bound) + UNDERFLOW_MARGIN;
        thresholds[row] = limit - norm_share * x.squared_norms()[row];
        product_factors[row] = -2 * x.scales()[row];
    }
    __syncthreads();
    unsigned long long open_pairs = 0;
    for (int i = 0; i < SPAN; ++i) open_pairs |= (is_open[own_row(i)] ? ROW_BITS : 0) << i * SPAN;

    const Index stop = lesser(start + tiles_per_block * TILE, n_columns);
    for (Index left = start; left < stop; left += TILE) {
        // First come the products of the scaled rows, in the order that add_products gives.
        const Panel y(y_panels, 0, left);
        const Quad* x_quad = x.quad(warp_row());
        const Quad* y_quad = y.quad(warp_column());
        float sums[SPAN / 2][SPAN / 2][4] = {};
#pragma unroll 2
        for (int step = 0; step < n_steps; ++step, x_quad += PART_QUADS, y_quad += PART_QUADS) {
#pragma unroll
            for (int j = 0; j < SPAN / 2; ++j) {
#pragma unroll
                for (int i = 0; i < SPAN / 2; ++i) add_products(x_quad, i, y_quad, j, sums[i][j]);
            }
        }

        // Then each pair is tested against its row's threshold.
        unsigned long long passed = 0;
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            const float y_scale = (y.scales() + first_column())[COLUMN_STEP * j];
            const float y_term = norm_share * (y.squared_norms() + first_column())[COLUMN_STEP * j];
#pragma unroll
            for (int i = 0; i < SPAN; ++i) {
                const float product = sums[i / 2][j / 2][i % 2 + j % 2 * 2] * y_scale;
                const float estimate = fused(product, product_factors[own_row(i)], y_term);
                // NaN passes. It stands for no bound yet, or for a norm that is out of range.
                if (!(estimate > thresholds[own_row(i)])) passed |= 1ull << (i * SPAN + j);
            }
        }

        // Last, the pairs that passed are appended to their rows' lists, lowest bit first.
        for (passed &= open_pairs; passed; passed &= (passed - 1) & open_pairs) {
            const int cell = __ffsll(passed) - 1;
            const int row = own_row(cell / SPAN);
            const Index column = left + first_column() + COLUMN_STEP * (cell % SPAN);
            if (column >= n_columns) continue;
            if (seen_spacing && unsigned(column) % unsigned(seen_spacing) == 0) continue;
            const int slot = atomicAdd(row_counts + row, 1);
            if (slot < capacity) {
                indices.row(0, top + row)[slot] = column;
            } else {
                open_pairs &= ~(ROW_BITS << cell / SPAN * SPAN);
            }
        }
        __syncwarp();  // The threads of a warp must reach the next product together.
    }
}
