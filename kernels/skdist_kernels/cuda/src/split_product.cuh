// The contraction for a float32 dot product on tensor cores, as high x high + high x low +
// low x high. The split, and leaving out low x low, together cost at most 2^-21 of each product.
#include "pairs.cuh"
#include "panels.cuh"

static_assert(TILE == PANEL && sizeof(Sums) == sizeof(float));

// Tensor cores truncate, and that error would pile up, so they sum only one step at a time.
constexpr int STEPS_IN_RUN = 64;

__forceinline__ void add_step(Cells& runs, const Quad* x, const Quad* y) {
#pragma unroll
    for (int j = 0; j < SPAN / 2; ++j)
#pragma unroll
        for (int i = 0; i < SPAN / 2; ++i) {
            // Added outside the tensor core, the mixed products give the same bits for (y, x).
            float sums[4] = {}, mirrored[4] = {};
            add_products(x + PART_QUADS, i, y, j, sums);
            add_products(x, i, y + PART_QUADS, j, mirrored);
#pragma unroll
            for (int at = 0; at < 4; ++at) sums[at] += mirrored[at];
            add_products(x, i, y, j, sums);
#pragma unroll
            for (int at = 0; at < 4; ++at) runs[2 * i + at % 2][2 * j + at / 2].r0.add(sums[at]);
        }
}

__forceinline__ void contract(const Pairs& pairs, Index top, Index left, Cells& totals) {
    const Panel x(pairs.x_panels, pairs.item, top), y(pairs.y_panels, pairs.item, left);
    const Quad *x_quad = x.quad(warp_row()), *y_quad = y.quad(warp_column());
    Cells runs;
    int steps_left = parts_in(pairs.x_panels) / 2;
    do {
        const int count = ONE_RUN ? steps_left : lesser(steps_left, STEPS_IN_RUN);
#pragma unroll 1
        for (int step = 0; step < count; ++step, x_quad += 2 * PART_QUADS, y_quad += 2 * PART_QUADS)
            add_step(runs, x_quad, y_quad);
        close_runs(totals, runs);
        steps_left -= count;
    } while (steps_left);
    const float* const y_scales = y.scales() + first_column();
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
#pragma unroll
        for (int j = 0; j < SPAN; ++j)
            totals[i][j].r0.value *= x.scales()[own_row(i)] * y_scales[COLUMN_STEP * j];
}
