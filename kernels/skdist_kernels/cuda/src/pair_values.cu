// A derivative with one value for each pair, which a team of threads computes. With `paired`, row i
// meets row i alone. Where `side` is not 0, `out` is one condensed row for a square of that side,
// in which the block starts at (top, left). The rendered part supplies pair_value.
#include "reductions.cuh"
#include "rendered.cuh"

KERNEL(1) pair_values(
    In<Element> x, In<Element> x_tangent, In<Element> y, In<Element> y_tangent,
    In<Real> param_buffers, Index paired, Index top, Index left, Index side, Index team_size,
    Out<Real> out
) {
    const Team team(team_size);
    const Index width = paired ? 1 : y.rows;
    // Spare teams take part in the shuffles, on the last pair, and write nothing.
    const Index pair = lesser(team.number, out.items * x.rows * width - 1), line = pair / width;
    const Index item = line / x.rows, i = line - item * x.rows, column = pair - line * width;
    const Index j = paired ? i : column;
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    const Real value = pair_value(
        param_buffer, x.row(item, i), y.row(item, j), x_tangent.row(item, i),
        y_tangent.row(item, j), team
    );
    if (pair < team.number || team.member) return;
    if (!side)
        out.row(item, i)[column] = value;
    else if (left + j > top + i)
        out.row(item, 0)[condensed_at(side, top + i, left + j)] = value;
}
