// Lists the pairs within a radius, in no particular order.
#include "tile.cuh"

// The sink that appends each pair within the radius to one list, which all blocks share.
struct Within {
    Real radius;
    unsigned long long* count;
    Out<Index> positions;
    Row<Real> distances;
    Index top, left, skipped_diagonal;

    struct Line {
        const Within& sink;
        Index i, j;

        void take(int offset, Real value) const {
            if (value <= sink.radius) sink.append(i, j + offset, value);
        }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, int column) const { return {*this, top + row, left + column}; }

    void append(Index i, Index j, Real value) const {
        if (j - i == skipped_diagonal) return;
        const Index slot = atomicAdd(count, 1ull);
        if (slot >= distances.size) return;
        distances[slot] = value;
        positions.row(0, 0)[slot] = i;
        positions.row(0, 1)[slot] = j;
    }
};

// `positions` is (1, 2, capacity), and gets each pair's row of x and its row of y. `distances` is
// (1, 1, capacity). `count` goes on rising once they are full, which is how the host sees that.
// The pairs (i, i + skipped_diagonal) are left out.
KERNEL(BLOCKS_AT_ONCE) within(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Real radius, Index skipped_diagonal, Out<Index> count, Out<Index> positions, Out<Real> distances
) {
    const Place place(x.rows, y.rows);
    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, 0};
    Cells totals;
    contract(pairs, place.top, place.left, totals);
    const Within sink{
        radius, reinterpret_cast<unsigned long long*>(count.data), positions, distances.row(0, 0),
        place.top, place.left, skipped_diagonal,
    };
    run_epilogue(pairs, place.top, place.left, totals, sink);
}
