// Lists the pairs within a radius, in no particular order.
#include "contraction.cuh"

struct Within {
    Real radius;
    unsigned long long* count;
    Out<Index> places;
    Row<Real> values;
    Index top, left;
    int diagonal;

    bool wants(int row, int column) const { return column - row != diagonal; }

    void take(int row, int column, Real value) const {
        if (value <= radius) append(row, column, value);
    }

    void append(int row, int column, Real value) const {
        const Index slot = atomicAdd(count, 1ull);
        if (slot >= values.size) return;
        values[slot] = value;
        places.row(0, 0)[slot] = top + row;
        places.row(0, 1)[slot] = left + column;
    }
};

// `places` is (1, 2, capacity) and gets rows and columns of the block. `count` goes on once the
// lists are full. The pairs with column - row == skipped are left out.
KERNEL(BLOCKS_AT_ONCE) within(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> tables,
    Real radius, Index skipped, Out<Index> count, Out<Index> places, Out<Real> values
) {
    const Place place(x.rows, y.rows);
    const Within sink{
        radius, reinterpret_cast<unsigned long long*>(count.data), places, values.row(0, 0),
        place.top, place.left, diagonal_in_tile(skipped, place.top, place.left),
    };
    run_tile({x, y, x_totals, y_totals, tables, 0}, place.top, place.left, sink);
}
