// Counts the pairs in each bin of a histogram. Atomic additions are safe here, because sums of
// integers are the same in any order.
#include "tile.cuh"

// The first bins are counted in shared memory, where the atomics of many blocks do not collide.
// They take 4 KiB, which fits beside the tile.
constexpr int SHARED_BINS = 1024;

// The sink that adds each pair to its bin.
struct Count {
    const Real* edges;
    Index n_bins;
    unsigned* shared_counts;
    unsigned long long* global_counts;
    // The tile's first row counts the columns from this one on, and each later row one fewer.
    int first_counted;

    struct Line {
        const Count& sink;

        void take(int, Real value) const { sink.add(value); }
    };

    unsigned unwanted(int row) const { return columns_before(first_counted + row); }

    Line line(int, int) const { return {*this}; }

    // Finds the value's bin by a binary search. Inlined, it would be repeated for each of a
    // thread's pairs.
    __noinline__ void add(Real value) const {
        const bool is_inside = value >= edges[0] && value <= edges[n_bins];  // NaN is not.
        if (!is_inside) return;
        Index bin = 0;
        for (Index n_candidates = n_bins; n_candidates > 1; n_candidates -= n_candidates / 2) {
            const Index middle = bin + n_candidates / 2;
            if (edges[middle] <= value) bin = middle;
        }
        if (bin < SHARED_BINS) atomicAdd(shared_counts + bin, 1u);
        else atomicAdd(global_counts + bin, 1ull);
    }
};

// min_shift   Only the pairs (i, j) of the block with j - i >= min_shift count.
// edges       The lowest value of each bin, and then the highest value of the last.
// counts      (1, 1, bins): the counts that the block is added to.
KERNEL(BLOCKS_AT_ONCE) count(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Index min_shift, In<Real> edges, Out<Index> counts
) {
    __shared__ unsigned shared_counts[SHARED_BINS];
    const Place place(x.rows, y.rows);
    // From -TILE down, all the tile's pairs count. Stopping there makes the number fit in an int.
    const Index first_counted = greater(place.top - place.left + min_shift, -TILE);
    if (first_counted >= TILE) return;

    const Index n_shared = lesser(counts.columns, SHARED_BINS);
    for (int bin = threadIdx.x; bin < n_shared; bin += THREADS) shared_counts[bin] = 0;

    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item};
    Cells totals;
    // The barriers inside this call also come between the zeros above and the first counts.
    contract(pairs, place.top, place.left, totals);
    auto* const global_counts = reinterpret_cast<unsigned long long*>(counts.data);
    const Count sink{edges.data, counts.columns, shared_counts, global_counts, int(first_counted)};
    run_epilogue(pairs, place.top, place.left, totals, sink);
    __syncthreads();

    for (int bin = threadIdx.x; bin < n_shared; bin += THREADS) {
        const unsigned long long in_block = shared_counts[bin];
        if (in_block > 0) atomicAdd(global_counts + bin, in_block);
    }
}
