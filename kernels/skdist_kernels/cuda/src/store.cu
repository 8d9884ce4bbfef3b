// Fills a matrix, its upper triangle, or the condensed form of that.
#include "tile.cuh"

enum Layout { FULL, UPPER, CONDENSED };

struct Store {
    Real* corner;
    Index row_stride;
    bool condensed;
    // The tile's first row wants the columns from this one on, and each later row one fewer.
    int first;

    struct Line {
        Real* values;

        void take(int further, Real value) const { values[further] = value; }
    };

    unsigned unwanted(int row) const { return columns_before(first + row); }

    Line line(int row, int column) const {
        // Each condensed row is one shorter than the last.
        return {corner + row * row_stride + (column - (condensed ? row * (row - 1) / 2 : 0))};
    }
};

// (row0, column0) is the place of the first pair in the whole matrix, a square of side n.
// `out` is the block's own part, or for CONDENSED the whole result, as (items, 1, pairs). Its
// columns must be next to each other.
KERNEL(BLOCKS_AT_ONCE) store(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    In<int> x_panels, In<int> y_panels, Out<Real> out, Index layout, Index row0, Index column0,
    Index n
) {
    const Place place(x.rows, y.rows);
    const Index row = row0 + place.top, column = column0 + place.left;
    const bool condensed = layout == CONDENSED;
    const Index first = layout == FULL ? -TILE : greater(row - column + condensed, -TILE);
    if (first >= TILE) return;

    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item, x_panels, y_panels};
    Cells totals;
    contract(pairs, place.top, place.left, totals);

    const Index offset =
        condensed ? condensed_at(n, row, column) : place.top * out.row_stride + place.left;
    const Index row_stride = condensed ? n - row - 2 : out.row_stride;
    const Store sink{out.row(place.item, 0).data + offset, row_stride, condensed, int(first)};
    run_epilogue(pairs, place.top, place.left, totals, sink);
}
