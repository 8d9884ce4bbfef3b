// Finds the least and the greatest of 0 and the numbers of an array, and whether any is NaN.
// The rendered part supplies Source, SourceValue and Result.
#include "views.cuh"
#include "short_floats.cuh"
#include "rendered.cuh"

// Each block writes its minimum, its maximum and its flag to `out`, of shape (1, blocks, 3). The
// grid has `n_threads`.
KERNEL(1) min_max(In<Source> values, Index n_threads, Out<Result> out) {
    __shared__ Result lows[THREADS], highs[THREADS];
    __shared__ bool nan_flags[THREADS];
    const Index size = values.items * values.rows * values.columns;
    Result low = 0;
    Result high = 0;
    bool has_nan = false;
#pragma unroll 4
    for (Index at = thread_in_grid(); at < size; at += n_threads) {
        const Result value = SourceValue{values.flat(at)};
        low = value < low ? value : low;
        high = value > high ? value : high;
        has_nan |= value != value;
    }

    // In each round, the upper half of the remaining threads hands its results to the lower half.
    const int thread = threadIdx.x;
    for (int gap = THREADS / 2; gap; gap /= 2) {
        if (thread >= gap && thread < 2 * gap) {
            lows[thread] = low;
            highs[thread] = high;
            nan_flags[thread] = has_nan;
        }
        __syncthreads();
        if (thread >= gap) continue;
        low = lows[thread + gap] < low ? lows[thread + gap] : low;
        high = highs[thread + gap] > high ? highs[thread + gap] : high;
        has_nan |= nan_flags[thread + gap];
    }

    const auto block_result = out.row(0, blockIdx.x);
    if (thread == 0) {
        block_result[0] = low;
        block_result[1] = high;
        block_result[2] = has_nan;
    }
}
