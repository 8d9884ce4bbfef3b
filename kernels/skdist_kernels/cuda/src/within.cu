// Lists the pairs within a radius, in no particular order.
#include "tile.cuh"

struct Within {
    Real radius;
    unsigned long long* count;
    Out<Index> places;
    Row<Real> values;
    Index top, left, skipped;

    struct Line {
        const Within& sink;
        Index i, j;

        void take(int further, Real value) const {
            if (value <= sink.radius) sink.append(i, j + further, value);
        }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, int column) const { return {*this, top + row, left + column}; }

    void append(Index i, Index j, Real value) const {
        if (j - i == skipped) return;
        const Index slot = atomicAdd(count, 1ull);
        if (slot >= values.size) return;
        values[slot] = value;
        places.row(0, 0)[slot] = i;
        places.row(0, 1)[slot] = j;
    }
};

// `places` is (1, 2, capacity) and gets rows and columns of the block. `count` goes on once the
// lists are full. The pairs with column - row == skipped are left out.
KERNEL(BLOCKS_AT_ONCE) within(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Real radius, Index skipped, Out<Index> count, Out<Index> places, Out<Real> values
) {
    const Place place(x.rows, y.rows);
    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, 0};
    Cells totals;
    contract(pairs, place.top, place.left, totals);
    const Within sink{
        radius, reinterpret_cast<unsigned long long*>(count.data), places, values.row(0, 0),
        place.top, place.left, skipped,
    };
    run_epilogue(pairs, place.top, place.left, totals, sink);
}
