// For a maximum, counts the features of each pair that attain it. The rendered part supplies
// N_INPUTS and count_ties; `inputs` is laid out as in gradient.cu.
#include "reductions.cuh"
#include "rendered.cuh"

KERNEL(1) ties(
    In<Element> x, In<Element> y, In<Real> param_buffers, In<Real> inputs, Out<Real> out
) {
    const Index line = thread_in_grid() / out.columns, j = thread_in_grid() % out.columns;
    const Index item = line / out.rows, i = line % out.rows;
    if (item >= out.items) return;
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    const Row<const Real> known{&inputs.row(item * N_INPUTS, i)[j], N_INPUTS, inputs.item_stride};
    out.row(item, i)[j] = count_ties(param_buffer, x.row(item, i), y.row(item, j), known);
}
