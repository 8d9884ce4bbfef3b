// Arithmetic on whole results, in place. CuPy's own kernels would flush float32 subnormals.
#include "views.cuh"
#include "rendered.cuh"

// As in whole_arrays.py.
enum Update { ADD, DECAY };

// Both arrays have shape (1, 1, size). DECAY makes each value exp(-rate * value).
KERNEL(1) update(In<Real> terms, Index form, double rate, Out<Real> values) {
    const Index at = thread_in_grid();
    if (at >= values.columns) return;
    Real& value = values.flat(at);
    value = form == ADD ? value + terms.flat(at) : Real(exp(-rate * double(value)));
}
