"""The kernels of a backward pass, for one block of pairs. ``backward.py`` describes the terms."""

from __future__ import annotations

import numpy as np

from skdist_kernels.backward import GRAD, TIES, Backward
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import (
    RUN,
    THREADS,
    Kernel,
    ceil_div,
    empty_argument,
    plain_kernel,
)
from skdist_kernels.cuda.render import AT_FEATURE, PAIR, Scope
from skdist_kernels.expression import Expr, X, Y, cost
from skdist_kernels.lazy import bounded_cache

# A thread block of src/gradient.cu has this many threads along the features, and this many rows.
_SIDE = 16
_ROWS = 64

_LONG_TERM_INSTRUCTIONS = 40
"""A thread takes one feature of a term this long, as unrolling it only fills the code cache."""


class GradientKernel:
    """The kernels that add what a block of pairs gives to the gradient of one side.

    ``span`` is the number of features that one thread takes.
    """

    def __init__(self, backward: Backward, dtype: np.dtype, span: int) -> None:
        self.backward = backward
        self._dtype = dtype
        self._span = span
        self._inputs = {leaf: f"inputs[{index}]" for index, leaf in enumerate(backward.inputs)}
        # The rows of the side whose gradient this is, and the rows that it sums over.
        self._own = backward.side
        self._other = "y" if backward.side == "x" else "x"

        types = {"Real": dtype, "Element": dtype}
        self.kernels = {"gradient": Kernel("gradient", types, self._render_gradient())}
        if backward.ties is not None:
            self.kernels["ties"] = Kernel("ties", types, self._render_ties(backward.ties))

    def _new_scope(self) -> Scope:
        scope = Scope(self._dtype, self.backward.parameters)
        scope.define_constant("N_INPUTS", len(self._inputs))
        return scope

    def _render_ties(self, ties: Expr) -> str:
        scope = self._new_scope()
        with scope.block(f"Real count_ties({PAIR}, Row<const Real> inputs)", self._inputs):
            scope.write(f"return {scope.reduce_and_evaluate(ties)};")
        return scope.text

    def _render_gradient(self) -> str:
        scope = self._new_scope()
        scope.define_constant("SPAN", self._span)
        self._write_coefficients(scope)
        self._write_add_term(scope)
        self._write_add_exact_terms(scope)
        return scope.text

    def _write_coefficients(self, scope: Scope) -> None:
        """Write the function that stores a pair's coefficients, and says whether to recompute."""
        coefficients = self.backward.coefficients
        # C++ has no array of length 0.
        scope.define_constant("N_COEFFICIENTS", max(len(coefficients), 1))
        head = (
            "__forceinline__ bool store_coefficients(ParamBuffer<Real> param_buffer, Real grad, "
            "const Real* inputs, Row<const Real> ties, Index j, Real* out)"
        )
        with scope.block(head, self._inputs | {GRAD: "grad", TIES: "ties[j]"}):
            for index, node in enumerate(coefficients.values()):
                scope.write(f"out[{index}] = {scope.evaluate(node)};")
            scope.write(f"return {scope.evaluate(self.backward.needs_recompute)};")

    def _write_add_term(self, scope: Scope) -> None:
        """Write the function that adds one feature of a pair to a sum, from its coefficients."""
        backward = self.backward
        head = (
            "__forceinline__ void add_term(Real& sum, ParamBuffer<Real> param_buffer, "
            f"Index feature, const Real* coefficients, Element {self._own}, Element {self._other})"
        )
        given = {leaf: f"coefficients[{index}]" for index, leaf in enumerate(backward.coefficients)}
        with scope.block(head, given | {X: "x", Y: "y"}):
            if backward.term.op == "mul":
                # The masked term is where(is_used, term, 0).
                is_used = scope.evaluate(backward.masked_term.args[0])
                left = scope.evaluate(backward.term.args[0])
                right = scope.evaluate(backward.term.args[1])
                scope.write(f"if ({is_used}) sum = fused({left}, {right}, sum);")
            else:
                scope.write(f"sum += {scope.evaluate(backward.masked_term)};")

    def _write_add_exact_terms(self, scope: Scope) -> None:
        """Write the function that adds some features of a pair that needs recomputing."""
        head = (
            "__noinline__ void add_exact_terms(ParamBuffer<Real> param_buffer, "
            f"Row<const Element> {self._own}, Row<const Element> {self._other}, Real grad, "
            "Index first, Index stop, int step, Row<Real> sums)"
        )
        with scope.block(head, {GRAD: "grad"}):
            scope.reduce([self.backward.exact])
            loop = "for (Index feature = first; feature < stop; feature += step)"
            with scope.block(loop, AT_FEATURE):
                scope.write(f"sums[feature] += {scope.evaluate(self.backward.exact)};")

    def __call__(
        self,
        gpu: Gpu,
        x: DeviceArray,
        y: DeviceArray,
        param_buffers: DeviceArray,
        grad: DeviceArray,
        inputs: DeviceArray,
        accumulators: DeviceArray,
    ) -> None:
        """Add to the float64 ``accumulators``, of shape (items, rows of the side, features).

        ``grad`` has shape (items, x rows, y rows). For each item in turn, ``inputs`` has one such
        plane for each of ``backward.inputs``.
        """
        n_items, n_rows, n_features = accumulators.shape
        if "ties" in self.kernels:
            ties = gpu.xp.empty((n_items, *grad.shape[1:]), self._dtype)
            n_blocks = ceil_div(ties.size, THREADS)
            self.kernels["ties"](gpu, n_blocks, x, y, param_buffers, inputs, ties)
        else:
            ties = empty_argument(gpu, self._dtype)

        # The kernel takes its own side first, in the rows and in the planes.
        own, other = x, y
        if self.backward.side == "y":
            own, other = y, x
            grad = grad.swapaxes(1, 2)
            inputs = inputs.swapaxes(1, 2)
            ties = ties.swapaxes(1, 2)

        n_runs = ceil_div(other.shape[1], RUN)
        run_sums = gpu.xp.empty((n_items * n_runs, n_rows, n_features), self._dtype)
        blocks_per_run = ceil_div(n_rows, _ROWS) * ceil_div(n_features, _SIDE * self._span)
        n_blocks = n_items * n_runs * blocks_per_run
        gradient = self.kernels["gradient"]
        gradient(gpu, n_blocks, own, other, param_buffers, grad, inputs, ties, run_sums)

        add_runs(gpu, run_sums, accumulators)


def add_runs(gpu: Gpu, run_sums: DeviceArray, accumulators: DeviceArray) -> None:
    """Add the sums (items * runs, rows, features) in turn to float64 ``accumulators``."""
    kernel = plain_kernel("add_runs", run_sums.dtype)
    kernel(gpu, ceil_div(accumulators.size, THREADS), run_sums, accumulators)


_cached_gradient_kernel = bounded_cache(GradientKernel)


def gradient_kernel(backward: Backward, dtype: np.dtype, n_features: int) -> GradientKernel:
    """Return the kernels whose threads take as many features as the rows and registers allow."""
    if n_features <= _SIDE or cost([backward.term]) >= _LONG_TERM_INSTRUCTIONS:
        span = 1
    elif n_features > 4 * _SIDE and dtype == np.float32:
        span = 8
    else:
        span = 4
    return _cached_gradient_kernel(backward, dtype, span)
