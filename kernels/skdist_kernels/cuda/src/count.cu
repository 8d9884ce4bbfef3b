// Counts the pairs in each bin. Sums of integers are the same in any order.
#include "tile.cuh"

// The first bins are counted in shared memory, where the atomics of many blocks do not collide.
constexpr int SHARED_BINS = 1024;

struct Count {
    const Real* edges;
    Index n_bins;
    unsigned* shared;
    unsigned long long* counts;
    // The tile's first row wants the columns from this one on, and each later row one fewer.
    int first;

    struct Line {
        const Count& sink;

        void take(int, Real value) const { sink.add(value); }
    };

    unsigned unwanted(int row) const { return columns_before(first + row); }

    Line line(int, int) const { return {*this}; }

    __noinline__ void add(Real value) const {
        if (!(value >= edges[0] && value <= edges[n_bins])) return;
        Index bin = 0;
        for (Index span = n_bins; span > 1; span -= span / 2)
            if (edges[bin + span / 2] <= value) bin += span / 2;
        if (bin < SHARED_BINS) atomicAdd(shared + bin, 1u);
        else atomicAdd(counts + bin, 1ull);
    }
};

// `edges` has each bin's lowest value, and then the last bin's highest. Only the pairs (i, j) of
// the block with j - i >= lead count.
KERNEL(BLOCKS_AT_ONCE) count(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Index lead, In<Real> edges, Out<Index> counts
) {
    __shared__ unsigned shared[SHARED_BINS];
    const Place place(x.rows, y.rows);
    const Index first = greater(place.top - place.left + lead, -TILE);
    if (first >= TILE) return;
    const Index n_shared = lesser(counts.columns, SHARED_BINS);
    for (int bin = threadIdx.x; bin < n_shared; bin += THREADS) shared[bin] = 0;

    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item};
    Cells totals;
    // The barriers inside come between the zeros and the first counts.
    contract(pairs, place.top, place.left, totals);
    auto* const all = reinterpret_cast<unsigned long long*>(counts.data);
    const Count sink{edges.data, counts.columns, shared, all, int(first)};
    run_epilogue(pairs, place.top, place.left, totals, sink);
    __syncthreads();
    for (int bin = threadIdx.x; bin < n_shared; bin += THREADS)
        if (shared[bin]) atomicAdd(all + bin, (unsigned long long)shared[bin]);
}
