// A derivative that has one value for each pair, which a team of threads computes.
// The rendered part supplies pair_value.
#include "reductions.cuh"
#include "rendered.cuh"

// With `is_paired`, row i of x meets only row i of y, and `out` is (items, rows, 1). A nonzero
// `condensed_side` makes it (items, 1, pairs): the condensed form of a square of that side, in
// which this block starts at (top, left). Otherwise it is (items, x rows, y rows).
KERNEL(1) pair_values(
    In<Element> x, In<Element> x_tangent, In<Element> y, In<Element> y_tangent,
    In<Real> param_buffers, Index is_paired, Index top, Index left, Index condensed_side,
    Index team_size, Out<Real> out
) {
    const Team team(team_size);
    const Index width = is_paired ? 1 : y.rows;
    // Spare teams must take part in the shuffles. They repeat the last pair, and write nothing.
    const Index pair = lesser(team.number, out.items * x.rows * width - 1);
    const Index flat_row = pair / width;
    const Index item = flat_row / x.rows;
    const Index i = flat_row - item * x.rows;
    const Index column = pair - flat_row * width;
    const Index j = is_paired ? i : column;

    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    const Real value = pair_value(
        param_buffer, x.row(item, i), y.row(item, j), x_tangent.row(item, i),
        y_tangent.row(item, j), team
    );

    const bool is_spare = pair < team.number;
    if (is_spare || team.member != 0) return;
    if (condensed_side == 0) {
        out.row(item, i)[column] = value;
    } else if (left + j > top + i) {
        out.row(item, 0)[condensed_at(condensed_side, top + i, left + j)] = value;
    }
}
