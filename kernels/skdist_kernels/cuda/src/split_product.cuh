// The contraction for a float32 dot product on tensor cores. Each value is split into a high and a
// low float16 part, and a product is high x high + high x low + low x high. The split, and leaving
// out low x low, together cost at most 2^-21 of each product.
#include "pairs.cuh"
#include "panels.cuh"

static_assert(TILE == PANEL && sizeof(Sums) == sizeof(float));

// A run here is 1,024 features, as tiles.py knows. It still makes only 64 rounded additions.
constexpr int STEPS_IN_RUN = 64;

// Adds one step to the sums of the thread's pairs. `x` and `y` are its quads in the high parts.
// Tensor cores truncate, and that error would pile up, so they start from 0 at every step.
__forceinline__ void add_step(Cells& runs, const Quad* x, const Quad* y) {
    const Quad* const x_low = x + PART_QUADS;
    const Quad* const y_low = y + PART_QUADS;
#pragma unroll
    for (int j = 0; j < SPAN / 2; ++j) {
#pragma unroll
        for (int i = 0; i < SPAN / 2; ++i) {
            // The mixed products are added outside the tensor core, so (y, x) gets the same bits.
            float sums[4] = {};
            float mirrored[4] = {};
            add_products(x_low, i, y, j, sums);
            add_products(x, i, y_low, j, mirrored);
#pragma unroll
            for (int at = 0; at < 4; ++at) sums[at] += mirrored[at];
            add_products(x, i, y, j, sums);
#pragma unroll
            for (int at = 0; at < 4; ++at) runs[2 * i + at % 2][2 * j + at / 2].r0.add(sums[at]);
        }
    }
}

// Computes the dot products of the tile at (top, left). Every thread of the block must call it.
__forceinline__ void contract(const Pairs& pairs, Index top, Index left, Cells& totals) {
    constexpr int STEP_QUADS = 2 * PART_QUADS;
    const Panel x(pairs.x_panels, pairs.item, top);
    const Panel y(pairs.y_panels, pairs.item, left);
    const Quad* x_quad = x.quad(warp_row());
    const Quad* y_quad = y.quad(warp_column());
    Cells runs;
    int steps_left = count_parts(pairs.x_panels) / 2;
    do {
        const int n_steps = ONE_RUN ? steps_left : lesser(steps_left, STEPS_IN_RUN);
#pragma unroll 1
        for (int step = 0; step < n_steps; ++step, x_quad += STEP_QUADS, y_quad += STEP_QUADS) {
            add_step(runs, x_quad, y_quad);
        }
        close_runs(totals, runs);
        steps_left -= n_steps;
    } while (steps_left);

    // This undoes the scaling of the rows. The scales are powers of two.
    const float* const y_scales = y.scales() + first_column();
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            totals[i][j].r0.value *= x.scales()[own_row(i)] * y_scales[COLUMN_STEP * j];
        }
    }
}
