// Gives each row, or each row of x with the same row of y, to a team of threads. This serves
// preparations, a row's own reductions and paired distances. The rendered part supplies map_row.
#include "reductions.cuh"
#include "rendered.cuh"

KERNEL(1) rows(
    In<Element> x, In<Element> y, In<Real> param_buffers, Index team_size, Out<Result> out
) {
    const Team team(team_size);
    // Spare teams take part in the shuffles, on the last row, and write nothing.
    const Index line = lesser(team.number, out.items * out.rows - 1);
    const Index item = out.items == 1 ? 0 : line / out.rows, row = line - item * out.rows;
    Row<Result> result = out.row(item, row);
    if (line < team.number) result.size = 0;
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    map_row(param_buffer, x.row(item, row), y.row(item, row), team, result);
}
