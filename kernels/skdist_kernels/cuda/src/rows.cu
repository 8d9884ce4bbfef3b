// Gives each row, or each row of x with the same row of y, to a team of threads. This serves row
// preparations, a row's own reductions and paired distances. The rendered part supplies map_row.
#include "reductions.cuh"
#include "rendered.cuh"

KERNEL(1) rows(
    In<Element> x, In<Element> y, In<Real> param_buffers, Index team_size, Out<Result> out
) {
    const Team team(team_size);
    // Spare teams must take part in the shuffles. They repeat the last row, and write nothing.
    const Index flat_row = lesser(team.number, out.items * out.rows - 1);
    const Index item = out.items == 1 ? 0 : flat_row / out.rows;
    const Index row = flat_row - item * out.rows;
    Row<Result> result = out.row(item, row);
    const bool is_spare = flat_row < team.number;
    if (is_spare) result.size = 0;

    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    map_row(param_buffer, x.row(item, row), y.row(item, row), team, result);
}
