// Multiplies a few numbers by a factor. That shows that a GPU compiles a kernel, takes its
// arguments and computes as the other kernels assume.
#include "views.cuh"
#include "rendered.cuh"

KERNEL(1) probe(In<Real> values, Real factor, Out<Real> out) {
    const Index at = thread_in_grid();
    if (at < out.columns) out.row(0, 0)[at] = factor * values.row(0, 0)[at];
}
