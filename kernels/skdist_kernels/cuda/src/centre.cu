// Finds a centre for each item of a sample, with the same operations as centre_of on the host, so
// that the host need not wait for the sample. A block takes one item, and a thread some features.
#include "reductions.cuh"
#include "rendered.cuh"

// sample          (items, rows, features)
// n_tested_rows   If so many first rows hold only whole numbers, the centre is rounded.
// centres         (items, 1, features)
KERNEL(1) centre(In<Real> sample, Index n_tested_rows, Out<Real> centres) {
    const Index item = blockIdx.x;
    bool has_fraction = false;
    for (Index feature = threadIdx.x; feature < sample.columns; feature += THREADS) {
        for (Index row = 0; row < lesser(n_tested_rows, sample.rows); ++row) {
            const double value = sample.row(item, row)[feature];
            has_fraction |= value != rint(value);
        }
    }
    const bool is_whole = !__syncthreads_or(has_fraction);

    for (Index feature = threadIdx.x; feature < sample.columns; feature += THREADS) {
        const Real first = sample.row(item, 0)[feature];
        Real sum = 0;
        for (Index row = 0; row < sample.rows; ++row) sum += sample.row(item, row)[feature] - first;
        const double mean = sum / Real(sample.rows) + first;
        const double finite_mean = fabs(mean) < infinity<double>() ? mean : 0;
        centres.row(item, 0)[feature] = Real(is_whole ? rint(finite_mean) : finite_mean);
    }
}
