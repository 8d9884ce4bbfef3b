// A derivative that has a value for each feature of a pair. A team of threads owns one row of
// `out`, and takes that row's pairs in turn, so no sum is shared. Unless the rows are paired, the
// other side is cut into runs. Each run has an item of `out` to itself, and add_runs.cu adds them.
//
// The rendered part supplies:
//     IS_PAIRED   whether row i of x meets only row i of y, or else every row.
//     OWNS_X      whether the rows of `out` are those of x, or else those of y.
//     pair_row    which stores one pair's row to `out` if IS_PAIRED, or else adds it.
#include "reductions.cuh"
#include "rendered.cuh"

// `grad` is (items, x rows, y rows), and `out` is (items * runs, own rows, features). If IS_PAIRED,
// `grad` is (items, rows, 1) and there is one run.
KERNEL(1) pair_rows(
    In<Element> x, In<Element> x_tangent, In<Element> y, In<Element> y_tangent,
    In<Real> param_buffers, In<Real> grad, Index team_size, Out<Result> out
) {
    const Team team(team_size);
    // Spare teams must take part in the shuffles. They repeat the last row, and write nothing.
    const Index flat_row = lesser(team.number, out.items * out.rows - 1);
    const Index flat_run = flat_row / out.rows;
    const Index own = flat_row - flat_run * out.rows;
    Row<Result> result = out.row(flat_run, own);
    const bool is_spare = flat_row < team.number;
    if (is_spare) result.size = 0;

    const Index n_others = OWNS_X ? y.rows : x.rows;
    const Index n_runs = IS_PAIRED ? 1 : ceil_div(n_others, RUN);
    const Index item = flat_run / n_runs;
    const Index first = IS_PAIRED ? own : flat_run % n_runs * RUN;
    const Index n_turns = IS_PAIRED ? 1 : lesser(n_others, RUN);
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    for (Index turn = 0; turn < n_turns; ++turn) {
        // The team of a short last run goes on to the end too, for the sake of the shuffles.
        if (first + turn >= n_others) result.size = 0;
        const Index other = lesser(first + turn, n_others - 1);
        const Index i = OWNS_X ? own : other;
        const Index j = OWNS_X ? other : own;
        pair_row(
            param_buffer, x.row(item, i), y.row(item, j), x_tangent.row(item, i),
            y_tangent.row(item, j), team, grad.row(item, i)[IS_PAIRED ? 0 : j], result
        );
    }
}
