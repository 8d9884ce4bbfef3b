// Lists the pairs within a radius, in no particular order.
#include "filter.cuh"
#include "tile.cuh"

// The list of pairs that all blocks share, with what decides whether a pair joins it.
struct HitList {
    Filter<Real> filter;
    Index first_index;
    unsigned long long* count;
    Index* queries;
    Index* references;
    Real* distances;
    Index capacity;
};

// Appends a pair if the filter admits it. Few pairs come here, so it is not inlined into the tile.
__noinline__ void append(const HitList& hits, Index i, Index j, Real distance) {
    const Index reference = hits.first_index + j;
    if (!hits.filter.admits(i, reference, distance)) return;
    const Index slot = atomicAdd(hits.count, 1ull);
    if (slot >= hits.capacity) return;
    hits.queries[slot] = i;
    hits.references[slot] = reference;
    hits.distances[slot] = distance;
}

// The sink that appends each pair within the radius.
struct Within {
    const HitList& hits;
    Real radius;
    Index top, left;

    struct Line {
        const Within& sink;
        Index i, j;

        void take(int offset, Real value) const {
            if (value <= sink.radius) append(sink.hits, i, j + offset, value);
        }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, int column) const { return {*this, top + row, left + column}; }
};

// The radius is the filter's `max_distance`. Row j of `y` is the reference first_index + j.
// `positions` is (1, 2, capacity), and gets each pair's row of x and its reference. `distances` is
// (1, 1, capacity). `count` goes on rising once they are full, which is how the host sees that.
KERNEL(BLOCKS_AT_ONCE) within(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    In<Index> skipped, In<int> query_groups, In<Real> query_floors, In<Byte> allowed,
    In<int> groups, In<Real> floors, Index wants_same_group, Real max_distance,
    Index first_index, Out<Index> count, Out<Index> positions, Out<Real> distances
) {
    __shared__ HitList hits;
    if (threadIdx.x == 0) {
        hits.filter = make_filter(
            skipped, query_groups, query_floors, allowed, groups, floors, wants_same_group,
            max_distance
        );
        hits.first_index = first_index;
        hits.count = reinterpret_cast<unsigned long long*>(count.data);
        hits.queries = positions.row(0, 0).data;
        hits.references = positions.row(0, 1).data;
        hits.distances = distances.data;
        hits.capacity = distances.columns;
    }
    __syncthreads();

    const Place place(x.rows, y.rows);
    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, 0};
    Cells totals;
    contract(pairs, place.top, place.left, totals);
    const Within sink{hits, max_distance, place.top, place.left};
    run_epilogue(pairs, place.top, place.left, totals, sink);
}
