// Fills a matrix, its upper triangle, or the condensed form of that.
#include "contraction.cuh"

enum Layout { FULL, UPPER, CONDENSED };

struct Store {
    Real* corner;
    Index row_stride, column_stride;
    // The tile's first row wants the columns from this one on, and each later row one fewer.
    int first_column;
    bool condensed;

    bool wants(int row, int column) const { return column - row >= first_column; }

    void take(int row, int column, Real value) const {
        // Each condensed row is one shorter than the last.
        const int shortfall = condensed ? row * (row - 1) / 2 : 0;
        corner[row * row_stride + (column - shortfall) * column_stride] = value;
    }
};

// (row0, column0) is the place of the first pair in the whole matrix, a square of side n.
// `out` is the block's own part, or for CONDENSED the whole result, as (items, 1, pairs).
KERNEL(BLOCKS_AT_ONCE) store(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> tables,
    Out<Real> out, Index layout, Index row0, Index column0, Index n
) {
    const Place place(x.rows, y.rows);
    const Index row = row0 + place.top, column = column0 + place.left;
    const bool condensed = layout == CONDENSED;
    const Index first = layout == FULL ? -TILE : greater(row - column + condensed, -TILE);
    if (first >= TILE) return;

    Store sink{nullptr, out.row_stride, out.column_stride, int(first), condensed};
    if (condensed) {
        sink.corner = &out.row(place.item, 0)[condensed_at(n, row, column)];
        sink.row_stride = (n - row - 2) * out.column_stride;
    } else {
        sink.corner = &out.row(place.item, place.top)[place.left];
    }
    run_tile({x, y, x_totals, y_totals, tables, place.item}, place.top, place.left, sink);
}
