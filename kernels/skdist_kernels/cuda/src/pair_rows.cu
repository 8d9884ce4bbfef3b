// A derivative that has a value for each feature of a pair. A team of threads owns one row of
// `out`, and takes that row's pairs in turn, so no sum is shared.
//
// The rendered part supplies:
//     IS_PAIRED   whether row i of x meets only row i of y, or else every row.
//     OWNS_X      whether the rows of `out` are those of x, or else those of y.
//     pair_row    which stores one pair's row to `out` if IS_PAIRED, or else adds it.
#include "reductions.cuh"
#include "rendered.cuh"

// `grad` is (items, x rows, y rows), or (items, rows, 1) if IS_PAIRED.
KERNEL(1) pair_rows(
    In<Element> x, In<Element> x_tangent, In<Element> y, In<Element> y_tangent,
    In<Real> param_buffers, In<Real> grad, Index team_size, Out<Result> out
) {
    const Team team(team_size);
    // Spare teams must take part in the shuffles. They repeat the last row, and write nothing.
    const Index flat_row = lesser(team.number, out.items * out.rows - 1);
    const Index item = flat_row / out.rows;
    const Index own = flat_row - item * out.rows;
    Row<Result> result = out.row(item, own);
    const bool is_spare = flat_row < team.number;
    if (is_spare) result.size = 0;

    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    const Index n_others = OWNS_X ? y.rows : x.rows;
    const Index first = IS_PAIRED ? own : 0;
    const Index stop = IS_PAIRED ? own + 1 : n_others;
    for (Index other = first; other < stop; ++other) {
        const Index i = OWNS_X ? own : other;
        const Index j = OWNS_X ? other : own;
        pair_row(
            param_buffer, x.row(item, i), y.row(item, j), x_tangent.row(item, i),
            y_tangent.row(item, j), team, grad.row(item, i)[IS_PAIRED ? 0 : j], result
        );
    }
}
