// Fills a matrix, its upper triangle, or the condensed form of that.
#include "tile.cuh"

// As in layout.py.
enum Layout { FULL, UPPER, CONDENSED };

// The sink that writes each value to its place in the result.
struct Store {
    Real* corner;      // The place of the tile's first pair.
    Index row_stride;  // The step from the tile's first row to its second.
    bool is_condensed;
    // The tile's first row wants the columns from this one on, and each later row one fewer.
    int first_wanted;

    struct Line {
        Real* values;

        void take(int offset, Real value) const { values[offset] = value; }
    };

    unsigned unwanted(int row) const { return columns_before(first_wanted + row); }

    Line line(int row, int column) const {
        // Each condensed row is one shorter than the last, which adds up to a triangular number.
        Real* const full_row = corner + row * row_stride;
        const int shortening = is_condensed ? row * (row - 1) / 2 : 0;
        return {full_row + (column - shortening)};
    }
};

// The first pair of x and y is at (row_offset, column_offset) in the whole matrix, which for a
// triangle is a square of side n. `out` is their own part of it, or for CONDENSED the whole result,
// as (items, 1, pairs). Its columns must be next to each other. If `differs` is not empty, it holds
// the flag of equal.cu for the two operands, and a FULL matrix of equal ones becomes UPPER.
KERNEL(BLOCKS_AT_ONCE) store(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    In<int> x_panels, In<int> y_panels, Out<Real> out, Index layout, In<Index> differs,
    Index row_offset, Index column_offset, Index n
) {
    const bool is_full = layout == FULL && (!differs.columns || *differs.data);
    const Place place(x.rows, y.rows);
    const Index row = row_offset + place.top;
    const Index column = column_offset + place.left;
    const bool is_condensed = layout == CONDENSED;
    // UPPER starts on the diagonal, and CONDENSED just after it. From -TILE on, all is wanted.
    const Index first_wanted =
        is_full ? -TILE : greater(row - column + (is_condensed ? 1 : 0), -TILE);
    if (first_wanted >= TILE) return;

    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item, x_panels, y_panels};
    Cells totals;
    contract(pairs, place.top, place.left, totals);

    const Index offset =
        is_condensed ? condensed_at(n, row, column) : place.top * out.row_stride + place.left;
    const Index row_stride = is_condensed ? n - row - 2 : out.row_stride;
    Real* const corner = out.row(place.item, 0).data + offset;
    const Store sink{corner, row_stride, is_condensed, int(first_wanted)};
    run_epilogue(pairs, place.top, place.left, totals, sink);
}
