"""What the engines on one machine share, whatever their device.

An engine runs a request by looking up its *driver* in ``drivers``. The drivers here do what needs
no device: they allocate or check the result, split a batch, and choose a triangle. Then they call
the methods that a device's subclass fills in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from skdist._backends.common.backward import BackwardPass
from skdist._backends.common.elementwise import add_into
from skdist._backends.common.fold_backward import FoldBackward
from skdist._backends.common.pair_pass import JVP, PairPass, Tangents
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import (
    Condensed,
    Matrix,
    Paired,
    Reduction,
    Request,
    Result,
    arrays_of,
    as_result,
)
from skdist._core.results import allocate_on, check_out, zero_diagonal
from skdist._inputs.devices import device_context
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import DenseOperand, Operand
from skdist_kernels.layout import Layout

if TYPE_CHECKING:
    from skdist._inputs.types import Array
    from skdist_kernels.cuda.gpu import Gpu

Drivers: TypeAlias = Mapping[type[Request], Callable[..., Result]]
"""For each type of request, a function of the engine and the request that returns the result.

The drivers of the three requests for distances also take ``out``.
"""

EngineT = TypeVar("EngineT", bound="LocalEngine")
ReductionT = TypeVar("ReductionT", bound=Reduction)

_GRADIENT_ADVICE = "A gradient is dense, even of sparse rows. Pass fewer rows at a time."


def by_item_if_needed(
    driver: Callable[[EngineT, ReductionT], Result],
) -> Callable[[EngineT, ReductionT], Result]:
    """Wrap a driver so that it meets no empty batch, and none whose items differ in parameters."""

    @functools.wraps(driver)
    def run(engine: EngineT, request: ReductionT) -> Result:
        if engine.problem.fits_by_item or 0 in engine.problem.batch:
            return engine.reduce_by_item(request)
        return driver(engine, request)

    return run


class LocalEngine:
    """The base of the CPU and CUDA engines.

    Attributes
    ----------
    problem : Problem
        The problem that the engine is bound to.
    result_gpu : Gpu or None
        The GPU on which results belong, or None for the host.
    drivers : mapping
        The subclass's driver for each type of request.
    """

    drivers: ClassVar[Drivers]

    def __init__(self, problem: Problem, result_gpu: Gpu | None = None) -> None:
        self.problem = problem
        self.result_gpu = result_gpu

    def run(self, request: Request, out: Array | None = None) -> Result:
        """Compute the result, into ``out`` if that is given."""
        driver = self.drivers[type(request)]
        return driver(self, request) if out is None else driver(self, request, out)

    # What a device's subclass fills in. All items of the batch share their parameters here.

    def _for(self, problem: Problem) -> Self:
        """Return an engine like this one for another problem."""
        raise NotImplementedError

    def _fill(self, out: Array, rows: slice, layout: Layout) -> None:
        """Fill some rows of the matrix, or one triangle and its mirror image, or the condensed."""
        raise NotImplementedError

    def _fill_paired(self, out: Array) -> None:
        """Fill the paired distances of a problem without a batch."""
        raise NotImplementedError

    def _count_pairs(self, request: Histogram) -> Array:
        """Return the counts of a matrix that is not empty, where results belong."""
        raise NotImplementedError

    def _fold_rows(self, request: RowFold) -> Result:
        """Return a fold's result where it belongs, computed in the dtype of the problem."""
        raise NotImplementedError

    def _mirroring_is_faster(self) -> bool:
        """Whether copying one triangle to the other takes less time than computing both."""
        return True

    def _fill_whole(self, out: Array) -> None:
        """Fill all rows of the matrix, by way of one triangle if that is possible and faster."""
        use_symmetry = self._mirroring_is_faster() and self.problem.is_symmetric
        self._fill(
            out, slice(0, self.problem.n_rows), Layout.UPPER if use_symmetry else Layout.FULL
        )

    def _backward_pass(self, request: Request, grad: Array, result: Result) -> BackwardPass:
        raise NotImplementedError

    def _pair_pass(self, request: Request, grad: Array | None, result: Result) -> PairPass:
        raise NotImplementedError

    # The drivers that the devices share.

    def run_matrix(self, request: Matrix, out: Array | None = None) -> Array:
        """Compute the matrix. A whole symmetric one may be computed as one triangle."""
        problem = self.problem
        out = self._checked_out(request, out)
        if not out.size:
            return out
        if problem.fits_by_item:
            return self._fill_by_item(request, out)

        n_rows = out.shape[-2]
        rows = slice(request.first_row, request.first_row + n_rows)
        if n_rows == problem.n_rows:
            self._fill_whole(out)
        else:
            self._fill(out, rows, Layout.FULL)
        if problem.has_zero_diagonal:
            zero_diagonal(out, rows.start)
        return out

    def run_condensed(self, request: Condensed, out: Array | None = None) -> Array:
        out = self._checked_out(request, out)
        if not out.size:
            return out
        if self.problem.fits_by_item:
            return self._fill_by_item(request, out)
        self._fill(out, slice(0, self.problem.n_rows), Layout.CONDENSED)
        return out

    def run_paired(self, request: Paired, out: Array | None = None) -> Array:
        """Compute paired distances. Those of a batch of arrays become a batch of 1 x 1 matrices."""
        problem = self.problem
        out = self._checked_out(request, out)
        if not out.size:
            return out
        if not problem.batch:
            self._fill_paired(out)
        elif problem.fits_by_item or not (_is_array(problem.x) and _is_array(problem.y)):
            self._fill_by_item(request, out)
        else:
            self._for(_pairs_as_items(problem)).run(Matrix(), out[..., None, None])
        return out

    def run_histogram(self, request: Histogram) -> Array:
        problem = self.problem
        has_pairs = math.prod(Matrix().shape(problem)) > 0
        if has_pairs and not problem.fits_by_item:
            return self._count_pairs(request)

        counts = allocate_on(self.result_gpu, request.shape(problem), request.dtype)
        _fill_with_zeros(counts)

        def add_item(index: tuple[int, ...], item: Problem) -> None:
            item_counts = self._for(item)._count_pairs(request.for_item(index))
            with device_context(counts), np.errstate(all="ignore"):
                counts[:] += item_counts

        if has_pairs:
            problem.by_item(add_item)
        return counts

    @by_item_if_needed
    def run_fold(self, request: RowFold) -> Result:
        engine = self._engine_for(request.working_problem(self.problem))
        return engine._fold_rows(request)

    def reduce_by_item(self, request: Reduction) -> Result:
        """Run a reduction on one batch item after another."""
        results = self._new_results(request)

        def fill_item(index: tuple[int, ...], item: Problem) -> None:
            parts = arrays_of(self._for(item).run(request.for_item(index)))
            with device_context(results[0]):
                for result, part in zip(results, parts, strict=True):
                    result[index] = part

        self.problem.by_item(fill_item)
        return as_result(results)

    def _new_results(self, request: Reduction) -> list[Array]:
        """Allocate the arrays of a reduction's result where they belong."""
        return request.new_results(self.problem, self.result_gpu)

    def _engine_for(self, problem: Problem) -> Self:
        """Return this engine if the problem is its own, and otherwise one like it."""
        return self if problem is self.problem else self._for(problem)

    def _checked_out(self, request: Request, out: Array | None) -> Array:
        """Return ``out`` if it can take the result, or a new array if it is None."""
        problem = self.problem
        shape = request.shape(problem)
        if out is None:
            return allocate_on(self.result_gpu, shape, problem.dtype)
        check_out(self.result_gpu, out, shape, problem.x.data, problem.y.data)
        return out

    def _fill_by_item(self, request: Request, out: Array) -> Array:
        self.problem.by_item(lambda index, item: self._for(item).run(request, out[index]))
        return out

    # Derivatives.

    def vjp(
        self,
        request: Request,
        wrt: str,
        grad: Array,
        result: Result | None,
        tangents: Tangents | None = None,
    ) -> list[Array]:
        """Return a gradient for each letter of ``wrt``, as ``Engine.vjp`` describes.

        Given a tangent for each operand, it returns the tangent of each gradient instead. A fold
        has none.
        """
        if not isinstance(request, RowFold):
            return self.vjp_by_rows(request, wrt, grad, result, tangents)
        if tangents is not None:
            raise RuntimeError("The engines have no second derivative of a fold.")
        backward = FoldBackward(
            self._engine_for, self.result_gpu, self.problem, request, grad, result
        )
        sides = wrt.removesuffix("v")
        gradients = backward.by_rows(sides) if sides else []
        if "v" in wrt:
            gradients.append(backward.by_vector())
        return gradients

    def vjp_by_rows(
        self,
        request: Request,
        wrt: str,
        grad: Array,
        result: Result | None,
        tangents: Tangents | None = None,
    ) -> list[Array]:
        """Do the work of ``vjp`` for the operands "x" and "y"."""
        problem = self.problem
        operands = {"x": problem.x, "y": problem.y}
        gradients = {
            side: allocate_on(
                self.result_gpu, operands[side].shape, problem.dtype, _GRADIENT_ADVICE
            )
            for side in wrt
        }

        def add_item(index: tuple[int, ...], item: Problem) -> None:
            item_result = None if result is None else result[index]
            item_tangents = None if tangents is None else _tangents_of_item(tangents, index)
            parts = self._for(item).vjp_by_rows(
                request.for_item(index), wrt, grad[index], item_result, item_tangents
            )
            # An operand that broadcasts gets the sum over its items.
            for side, part in zip(wrt, parts):
                add_into(gradients[side][operands[side].own_index(index)], part)

        has_terms = grad.size and problem.n_columns and problem.x.n_features
        if not has_terms or problem.fits_by_item:
            for gradient in gradients.values():
                _fill_with_zeros(gradient)
            if has_terms:
                problem.by_item(add_item)
        elif tangents is not None or isinstance(request, Paired):
            self._pair_pass(request, grad, result).run_along(tangents, gradients)
        else:
            self._backward_pass(request, grad, result).run(gradients)
        return list(gradients.values())

    def jvp(self, request: Request, tangents: Tangents, out: Array | None = None) -> Array:
        """Return the tangent of the distances. The engine must run where its results belong."""
        problem = self.problem
        if out is None:
            out = allocate_on(self.result_gpu, request.shape(problem), problem.dtype)

        def fill_item(index: tuple[int, ...], item: Problem) -> None:
            self._for(item).jvp(request, _tangents_of_item(tangents, index), out[index])

        if not (out.size and problem.x.n_features):
            _fill_with_zeros(out)
        elif problem.fits_by_item:
            problem.by_item(fill_item)
        else:
            self._pair_pass(request, None, None).run_along(tangents, {JVP: out})
        return out


def _fill_with_zeros(array: Array) -> None:
    with device_context(array):
        array.fill(0)


def _tangents_of_item(tangents: Tangents, index: tuple[int, ...]) -> Tangents:
    x_tangent, y_tangent = tangents
    return x_tangent.item(index), y_tangent.item(index)


def _is_array(operand: Operand) -> bool:
    return isinstance(operand, DenseOperand | GpuOperand)


def _rows_as_items(operand: Operand) -> Operand:
    return type(operand)(operand.data[..., None, :], operand.name)


def _pairs_as_items(problem: Problem) -> Problem:
    """Make each pair of a batch of arrays an item of its own, with one row on each side."""
    return replace(
        problem,
        x=_rows_as_items(problem.x),
        y=_rows_as_items(problem.y),
        batch=(*problem.batch, problem.n_rows),
        fits_on=(),
    )
