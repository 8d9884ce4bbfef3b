// Counts the features of each pair that attain its maximum, among which its gradient is shared.
// A thread takes one pair. The rendered part supplies N_INPUTS and count_ties.
#include "reductions.cuh"
#include "rendered.cuh"

// `out` is (items, x rows, y rows), and `inputs` has N_INPUTS such planes for each item.
KERNEL(1) ties(
    In<Element> x, In<Element> y, In<Real> param_buffers, In<Real> inputs, Out<Real> out
) {
    const Index flat_row = thread_in_grid() / out.columns;
    const Index j = thread_in_grid() % out.columns;
    const Index item = flat_row / out.rows;
    const Index i = flat_row % out.rows;
    if (item >= out.items) return;

    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, x.columns};
    const Real* const first_input = &inputs.row(item * N_INPUTS, i)[j];
    const Row<const Real> pair_inputs{first_input, N_INPUTS, inputs.item_stride};
    out.row(item, i)[j] = count_ties(param_buffer, x.row(item, i), y.row(item, j), pair_inputs);
}
