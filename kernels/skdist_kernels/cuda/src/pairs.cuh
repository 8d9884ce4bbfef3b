// What a contraction takes and gives. A block computes TILE x TILE pairs, and each of its threads
// holds the sums of SPAN x SPAN of them.
#include "views.cuh"

constexpr int TILE = 16 * SPAN;
// Sums that fit in 64 registers leave room for a second block. One run needs no separate totals.
constexpr int BLOCKS_AT_ONCE = sizeof(Sums) * SPAN * SPAN * (ONE_RUN ? 1 : 2) <= 256 ? 2 : 1;

// The rows of one batch item, with their own reductions and the parameters.
struct Pairs {
    In<Element> x, y;
    In<double> x_totals, y_totals;
    In<Real> param_buffers;
    Index item;
    In<int> x_panels, y_panels;  // Only tensor cores read these.

    ParamBuffer<Real> param_buffer() const { return {param_buffers.row(item, 0).data, x.columns}; }
};

using Cells = Sums[SPAN][SPAN];

__forceinline__ void close_runs(Cells& totals, Cells& runs) {
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            totals[i][j].merge(runs[i][j]);
            runs[i][j] = Sums();
        }
}
