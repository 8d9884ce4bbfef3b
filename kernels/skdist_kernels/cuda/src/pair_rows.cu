// A derivative with a value for each feature of a pair. A team of threads owns one row of `out`,
// and takes that row's pairs in turn, so no sum is shared. The rendered part supplies IS_PAIRED,
// IS_X and pair_row, which stores to `out` or adds to it.
#include "reductions.cuh"
#include "rendered.cuh"

KERNEL(1) pair_rows(
    In<Element> x, In<Element> x_tangent, In<Element> y, In<Element> y_tangent,
    In<Real> param_buffers, In<Real> grad, Index team_size, Out<Result> out
) {
    const Team team(team_size);
    // Spare teams take part in the shuffles, on the last row, and write nothing.
    const Index line = lesser(team.number, out.items * out.rows - 1);
    const Index item = line / out.rows, own = line - item * out.rows;
    Row<Result> result = out.row(item, own);
    if (line < team.number) result.size = 0;
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    const Index first = IS_PAIRED ? own : 0, stop = IS_PAIRED ? own + 1 : IS_X ? y.rows : x.rows;
    for (Index other = first; other < stop; ++other) {
        const Index i = IS_X ? own : other, j = IS_X ? other : own;
        pair_row(
            param_buffer, x.row(item, i), y.row(item, j), x_tangent.row(item, i),
            y_tangent.row(item, j), team, grad.row(item, i)[IS_PAIRED ? 0 : j], result
        );
    }
}
