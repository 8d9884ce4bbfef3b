// Arithmetic on whole results, in place. CuPy's own kernels would flush float32 subnormals.
#include "views.cuh"
#include "rendered.cuh"

// As in whole_arrays.py.
enum Update {
    ADD,    // Each value gets its term added.
    DECAY,  // Each value becomes exp(-rate * value).
};

// Both arrays have shape (1, 1, size). A thread takes one value.
KERNEL(1) update(In<Real> terms, Index operation, double rate, Out<Real> values) {
    const Index at = thread_in_grid();
    if (at >= values.columns) return;
    Real& value = values.flat(at);
    value = operation == ADD ? value + terms.flat(at) : Real(exp(-rate * double(value)));
}
