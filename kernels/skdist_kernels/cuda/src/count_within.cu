// Counts the pairs within each row's radius. Atomic additions are safe here, because sums of
// integers are the same in any order.
#include "filter.cuh"
#include "tile.cuh"

// The counts of one tile's rows, with what decides whether a pair counts.
struct TileCounts {
    Filter<Real> filter;
    Index top, first_index;  // The tile's first query, and its first reference.
    Real radii[TILE];
    unsigned counts[TILE];
};

// Counts a pair if the filter admits it. Inlined, it would be repeated for each pair of a thread.
__noinline__ void count_pair(TileCounts& tile, int row, int column, Real distance) {
    if (!tile.filter.admits(tile.top + row, tile.first_index + column, distance)) return;
    // The filter may have raised the distance to a floor.
    if (distance <= tile.radii[row]) atomicAdd(tile.counts + row, 1u);
}

// The sink that counts each pair within its row's radius.
struct CountWithin {
    TileCounts& tile;

    struct Line {
        TileCounts& tile;
        Real radius;
        int row, column;

        void take(int offset, Real value) const {
            if (value <= radius) count_pair(tile, row, column + offset, value);
        }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, int column) const { return {tile, tile.radii[row], row, column}; }
};

// Row j of `y` is the reference first_index + j. `radii` is (1, 1, rows or 1), and `counts`, to
// which the block is added, is (1, 1, rows).
KERNEL(BLOCKS_AT_ONCE) count_within(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    In<Index> skipped, In<int> query_groups, In<Real> query_floors, In<Byte> allowed,
    In<int> groups, In<Real> floors, Index wants_same_group, Real max_distance,
    Index first_index, In<Real> radii, Out<Index> counts
) {
    __shared__ TileCounts tile;
    const Place place(x.rows, y.rows);
    const int row = threadIdx.x;
    const bool owns_row = row < TILE && place.top + row < x.rows;
    if (threadIdx.x == 0) {
        tile.filter = make_filter(
            skipped, query_groups, query_floors, allowed, groups, floors, wants_same_group,
            max_distance
        );
        tile.top = place.top;
        tile.first_index = first_index + place.left;
    }
    if (owns_row) {
        tile.radii[row] = radii.row(0, 0)[place.top + row];
        tile.counts[row] = 0;
    }

    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, 0};
    Cells totals;
    // The barriers inside this call also come between the writes above and the sink's reads.
    contract(pairs, place.top, place.left, totals);
    run_epilogue(pairs, place.top, place.left, totals, CountWithin{tile});
    __syncthreads();

    if (!owns_row || tile.counts[row] == 0) return;
    auto* const count = reinterpret_cast<unsigned long long*>(&counts.row(0, 0)[place.top + row]);
    atomicAdd(count, (unsigned long long)tile.counts[row]);
}
