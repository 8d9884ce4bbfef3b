// What a contraction takes and gives. A contraction is the loop over the features that computes the
// joint reductions of a tile. A block computes TILE x TILE pairs, and each of its threads holds the
// sums of SPAN x SPAN of them.
//
// The rendered part supplies SPAN, ONE_RUN and Sums.
#include "views.cuh"

constexpr int TILE = 16 * SPAN;

// A thread holds the sums of the current run and, unless there is only one run, their totals. If
// those fit in 64 registers of 4 bytes, a multiprocessor has room for a second block.
constexpr int SUMS_BYTES = sizeof(Sums) * SPAN * SPAN * (ONE_RUN ? 1 : 2);
constexpr int BLOCKS_AT_ONCE = SUMS_BYTES <= 64 * 4 ? 2 : 1;

// The rows of one batch item, with their own reductions and the parameters.
struct Pairs {
    In<Element> x, y;
    In<double> x_totals, y_totals;
    In<Real> param_buffers;
    Index item;
    In<int> x_panels, y_panels;  // Only tensor cores read these.

    ParamBuffer<Real> param_buffer() const { return {param_buffers.row(item, 0).data, x.columns}; }
};

// The sums of one thread's pairs.
using Cells = Sums[SPAN][SPAN];

// Adds the sums of a finished run to the totals, and starts the next run.
__forceinline__ void close_runs(Cells& totals, Cells& runs) {
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            totals[i][j].merge(runs[i][j]);
            runs[i][j] = Sums();
        }
    }
}
