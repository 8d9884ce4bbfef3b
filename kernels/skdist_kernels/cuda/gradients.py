"""The kernels of a backward pass, for one block of pairs."""

from __future__ import annotations

import numpy as np

from skdist_kernels.backward import GRAD, TIES, Backward
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import RUN, THREADS, Kernel, ceil_div, plain_kernel
from skdist_kernels.cuda.render import AT_FEATURE, PAIR, Scope
from skdist_kernels.expression import X, Y, cost
from skdist_kernels.lazy import bounded_cache

_SIDE, _ROWS = 16, 64  # As in src/gradient.cu.
_LONG_TERM = 40


class GradientKernel:
    """Adds what a block of pairs gives to the gradient of one side."""

    def __init__(self, backward: Backward, dtype: np.dtype, span: int) -> None:
        self.backward, self._dtype, self._span = backward, dtype, span
        self._inputs = {leaf: f"known[{at}]" for at, leaf in enumerate(backward.inputs)}
        scope = self._scope()
        scope.write(f"constexpr int SPAN = {span};")
        self._write_coefficients(scope)
        self._write_terms(scope)
        types = {"Real": dtype, "Element": dtype}
        self.kernels = {"gradient": Kernel("gradient", types, scope.text)}
        if backward.ties is not None:
            scope = self._scope()
            with scope.block(f"Real count_ties({PAIR}, Row<const Real> known)", self._inputs):
                scope.write(f"return {scope.whole(backward.ties)};")
            self.kernels["ties"] = Kernel("ties", types, scope.text)

    def _scope(self) -> Scope:
        scope = Scope(self._dtype, self.backward.parameters)
        scope.write(f"constexpr int N_INPUTS = {len(self._inputs)};")
        return scope

    def _write_coefficients(self, scope: Scope) -> None:
        coefficients = self.backward.coefficients
        scope.write(f"constexpr int N_COEFFICIENTS = {max(len(coefficients), 1)};")
        arguments = "ParamBuffer<Real> param_buffer, Real grad, const Real* known, "
        arguments += "Row<const Real> ties, Index j"
        given = self._inputs | {GRAD: "grad", TIES: "ties[j]"}
        with scope.block(f"__forceinline__ bool coefficients({arguments}, Real* out)", given):
            for index, node in enumerate(coefficients.values()):
                scope.write(f"out[{index}] = {scope.evaluate(node)};")
            scope.write(f"return {scope.evaluate(self.backward.needs_recompute)};")

    def _write_terms(self, scope: Scope) -> None:
        backward = self.backward
        # The kernel passes its own side first.
        own, other = ("x", "y") if backward.side == "x" else ("y", "x")
        given = {leaf: f"weights[{at}]" for at, leaf in enumerate(backward.coefficients)}
        arguments = "Real& run, ParamBuffer<Real> param_buffer, Index feature, const Real* weights"
        head = f"__forceinline__ void add_term({arguments}, Element {own}, Element {other})"
        with scope.block(head, given | {X: "x", Y: "y"}):
            if backward.term.op == "mul":
                is_used, a, b = map(
                    scope.evaluate, (backward.masked_term.args[0], *backward.term.args)
                )
                scope.write(f"if ({is_used}) run = fused({a}, {b}, run);")
            else:
                scope.write(f"run += {scope.evaluate(backward.masked_term)};")
        rows = (
            f"ParamBuffer<Real> param_buffer, Row<const Element> {own}, Row<const Element> {other}"
        )
        features = "Index first, Index stop, int step"
        head = f"__noinline__ void exact({rows}, Real grad, {features}, Row<Real> sums)"
        with scope.block(head, {GRAD: "grad"}):
            scope.reduce([backward.exact])
            loop = "for (Index feature = first; feature < stop; feature += step)"
            with scope.block(loop, AT_FEATURE):
                scope.write(f"sums[feature] += {scope.evaluate(backward.exact)};")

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

        ``grad`` has shape (items, x rows, y rows). For each item in turn, ``inputs`` has such a
        plane for each of ``backward.inputs``.
        """
        ties = gpu.xp.empty(
            (len(accumulators), *grad.shape[1:]) if "ties" in self.kernels else (0, 0, 0),
            self._dtype,
        )
        if ties.size:
            self.kernels["ties"](
                gpu, ceil_div(ties.size, THREADS), x, y, param_buffers, inputs, ties
            )
        planes = [grad, inputs, ties]
        if self.backward.side == "y":
            x, y, planes = y, x, [plane.swapaxes(1, 2) for plane in planes]
        n_items, n_rows, n_features = accumulators.shape
        runs = gpu.xp.empty((n_items * ceil_div(y.shape[1], RUN), n_rows, n_features), self._dtype)
        n_blocks = len(runs) * ceil_div(n_rows, _ROWS) * ceil_div(n_features, _SIDE * self._span)
        self.kernels["gradient"](gpu, n_blocks, x, y, param_buffers, *planes, runs)
        plain_kernel("add_runs", self._dtype)(
            gpu, ceil_div(accumulators.size, THREADS), runs, accumulators
        )


_gradient_kernel = bounded_cache(GradientKernel)


def gradient_kernel(backward: Backward, dtype: np.dtype, n_features: int) -> GradientKernel:
    span = 8 if n_features > 4 * _SIDE and dtype.itemsize == 4 else 4
    if n_features <= _SIDE or cost([backward.term]) >= _LONG_TERM:
        span = 1
    return _gradient_kernel(backward, dtype, span)
