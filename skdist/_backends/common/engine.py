"""How an engine on one machine runs any request, whatever its device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from skdist._backends.common.backward import BackwardPass
from skdist._backends.common.elementwise import add_into
from skdist._backends.common.pair_pass import JVP, PairPass, Tangents
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Matrix, Paired, Reduction, Request
from skdist._core.results import allocate_on, check_out, map_arrays, zero_diagonal
from skdist._inputs.devices import device_context
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import DenseOperand
from skdist._utils.chunking import gen_slices
from skdist_kernels.layout import Layout

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

_GRADIENT_ADVICE = "A gradient is dense, even of sparse rows. Pass fewer rows at a time."


class LocalEngine:
    """A device's subclass fills matrices, and may have fused loops for some reductions.

    Attributes
    ----------
    result_gpu : where results belong, or None for the host.
    fused : for a type of reduction, the function of the engine and the request that runs it.
    """

    fused: ClassVar[dict[type, Callable[[Any, Any], Any]]]

    def __init__(self, problem: Problem, result_gpu: Gpu | None = None) -> None:
        self.problem, self.result_gpu = problem, result_gpu

    def _for(self, problem: Problem) -> LocalEngine:
        """An engine like this one for another problem."""
        raise NotImplementedError

    def _fill(self, out: Any, rows: slice, layout: Layout) -> None:
        """Fill some rows of the matrix, or one triangle and its mirror image, or the condensed."""
        raise NotImplementedError

    def _fill_paired(self, out: Any) -> None:
        raise NotImplementedError

    def _count(self, request: Histogram, counts: np.ndarray) -> None:
        """Add to the counts on the host."""
        raise NotImplementedError

    def _mirroring_is_faster(self) -> bool:
        return True

    def _backward_pass(self, request: Request, grad: Any, result: Any) -> BackwardPass:
        raise NotImplementedError

    def _pair_pass(self, request: Request, grad: Any, result: Any) -> PairPass:
        raise NotImplementedError

    def run(self, request: Request, out: Any = None) -> Any:
        problem, shape = self.problem, request.shape(self.problem)
        if isinstance(request, Histogram):
            return self._histogram(request)
        if isinstance(request, Reduction):
            if problem.fits_by_item or 0 in problem.batch:
                return self.reduce_by_item(request)
            return self.fused.get(type(request), LocalEngine._reduce)(self, request)
        if out is None:
            out = allocate_on(self.result_gpu, shape, problem.dtype)
        else:
            check_out(self.result_gpu, out, shape, problem.x.data, problem.y.data)
        if not out.size:
            return out
        is_paired_batch = problem.batch and isinstance(request, Paired)
        if problem.fits_by_item or (is_paired_batch and not _are_arrays(problem)):
            problem.by_item(lambda index, item: self._for(item).run(request, out[index]))
        elif is_paired_batch:
            self._for(_pairs_as_items(problem)).run(Matrix(), out[..., None, None])
        elif isinstance(request, Paired):
            self._fill_paired(out)
        elif isinstance(request, Condensed):
            self._fill(out, slice(0, problem.n_rows), Layout.CONDENSED)
        else:
            rows = slice(request.first_row, request.first_row + shape[-2])
            is_whole = shape[-2] == problem.n_rows
            use_symmetry = is_whole and self._mirroring_is_faster() and problem.is_symmetric
            self._fill(out, rows, Layout.UPPER if use_symmetry else Layout.FULL)
            if problem.has_zero_diagonal:
                zero_diagonal(out, rows.start)
        return out

    def _histogram(self, request: Histogram) -> Any:
        counts = np.zeros(request.shape(self.problem), np.int64)
        if self.problem.fits_by_item:
            self.problem.by_item(lambda _, item: self._for(item)._count(request, counts))
        elif math.prod(Matrix().shape(self.problem)):
            self._count(request, counts)
        return self._delivered(counts)

    def _delivered(self, result: Any) -> Any:
        """Move a small result from the host to where it belongs."""
        if self.result_gpu is None:
            return result
        with self.result_gpu.selected():
            return map_arrays(self.result_gpu.upload, result)

    def reduce_by_item(self, request: Reduction) -> Any:
        """Run a reduction on one batch item after another."""
        shape, dtypes = request.shape(self.problem), request.dtypes(self.problem)
        results = tuple(allocate_on(self.result_gpu, shape, dtype) for dtype in dtypes)

        def fill(index: tuple[int, ...], item: Problem) -> None:
            parts = self._for(item).run(request.for_item(index))
            with device_context(results[0]):
                for result, part in zip(results, parts if len(results) > 1 else [parts]):
                    result[index] = part

        self.problem.by_item(fill)
        return results if len(results) > 1 else results[0]

    def _reduce(self, request: Reduction) -> Any:
        """Reduce as many whole rows at a time as fit in a quarter of the budget."""
        problem, shape = self.problem, request.shape(self.problem)
        results = [allocate_on(self.result_gpu, shape, dtype) for dtype in request.dtypes(problem)]
        row_bytes = math.prod(problem.batch) * problem.n_columns * problem.dtype.itemsize
        height = max(problem.options.budget // 4 // max(row_bytes, 1), 1)
        for rows in gen_slices(0, problem.n_rows, height):
            with device_context(results[0]):
                parts = request.reduce(self.run(Matrix(rows)))
                for result, part in zip(results, parts if len(results) > 1 else [parts]):
                    result[(slice(None),) * len(problem.batch) + (rows,)] = part
        return tuple(results) if len(results) > 1 else results[0]

    def vjp(
        self, request: Request, wrt: str, grad: Any, result: Any, tangents: Tangents | None = None
    ) -> list[Any]:
        """With a tangent for each operand, it gives the tangent of each gradient instead."""
        problem = self.problem
        operands = [getattr(problem, side) for side in wrt]
        gradients = [
            allocate_on(self.result_gpu, operand.shape, problem.dtype, _GRADIENT_ADVICE)
            for operand in operands
        ]
        has_terms = grad.size and problem.n_columns and problem.x.n_features
        if has_terms and not problem.fits_by_item:
            sides = dict(zip(wrt, gradients))
            if tangents or isinstance(request, Paired):
                self._pair_pass(request, grad, result).run_along(tangents, sides)
            else:
                self._backward_pass(request, grad, result).run(sides)
            return gradients

        def add_item(index: tuple[int, ...], item: Problem) -> None:
            given, along = (
                None if result is None else result[index],
                tangents and _of(index, tangents),
            )
            own = request.for_item(index)
            parts = self._for(item).vjp(own, wrt, grad[index], given, along)
            for gradient, operand, part in zip(gradients, operands, parts):
                add_into(gradient[operand.own_index(index)], part)

        for gradient in gradients:
            with device_context(gradient):
                gradient.fill(0)
        if has_terms:
            problem.by_item(add_item)
        return gradients

    def jvp(self, request: Request, tangents: Tangents, out: Any = None) -> Any:
        """The tangent of the distances. The engine must run on the device of its results."""
        problem = self.problem
        if out is None:
            out = allocate_on(self.result_gpu, request.shape(problem), problem.dtype)
        if not (out.size and problem.x.n_features):
            with device_context(out):
                out.fill(0)
        elif problem.fits_by_item:
            problem.by_item(
                lambda at, item: self._for(item).jvp(request, _of(at, tangents), out[at])
            )
        else:
            self._pair_pass(request, None, None).run_along(tangents, {JVP: out})
        return out


def _of(index: tuple[int, ...], tangents: Tangents) -> Tangents:
    return tangents[0].item(index), tangents[1].item(index)


def _are_arrays(problem: Problem) -> bool:
    return all(isinstance(each, DenseOperand | GpuOperand) for each in (problem.x, problem.y))


def _pairs_as_items(problem: Problem) -> Problem:
    """Make each pair of a batch an item with one row on each side."""
    x, y = (type(each)(each.data[..., None, :], each.name) for each in (problem.x, problem.y))
    return replace(problem, x=x, y=y, batch=(*problem.batch, problem.n_rows), fits_on=())
