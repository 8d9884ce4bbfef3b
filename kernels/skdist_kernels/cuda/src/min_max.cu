// Finds the least and the greatest of 0 and the numbers of an array, and whether any is NaN.
#include "views.cuh"
#include "short_floats.cuh"
#include "rendered.cuh"

// Each block writes its minimum, its maximum and its flag to `out`, of shape (1, blocks, 3).
KERNEL(1) min_max(In<Source> values, Index n_threads, Out<Result> out) {
    __shared__ Result lows[THREADS], highs[THREADS];
    __shared__ bool nans[THREADS];
    const Index size = values.items * values.rows * values.columns;
    Result low = 0, high = 0;
    bool has_nan = false;
#pragma unroll 4
    for (Index at = thread_in_grid(); at < size; at += n_threads) {
        const Result value = SourceForm{values.flat(at)};
        low = value < low ? value : low;
        high = value > high ? value : high;
        has_nan |= value != value;
    }
    const int own = threadIdx.x;
    for (int gap = THREADS / 2; gap; gap /= 2) {
        if (own >= gap && own < 2 * gap) lows[own] = low, highs[own] = high, nans[own] = has_nan;
        __syncthreads();
        if (own >= gap) continue;
        low = lows[own + gap] < low ? lows[own + gap] : low;
        high = highs[own + gap] > high ? highs[own + gap] : high;
        has_nan |= nans[own + gap];
    }
    const auto found = out.row(0, blockIdx.x);
    if (own == 0) found[0] = low, found[1] = high, found[2] = has_nan;
}
