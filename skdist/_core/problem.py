"""A call, checked once and bound into one object for a back end to solve."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED
from skdist._metrics.spec import AnyBoundMetric, Context, MetricSpec, Params
from skdist._utils.options import Options
from skdist._utils.reporting import progress_bar
from skdist_kernels.lazy import cached_property


@dataclass(eq=False)
class Problem:
    """The distances from the rows of ``x`` to those of ``y``, which is ``x`` if there is one input.

    Attributes
    ----------
    params : the metric's parameters as the caller gave them.
    fits_on : the operands that missing parameters are estimated from.
    may_hold_nan : whether NaN or infinity in the input was let through.
    metric, ensure_all_finite : as the caller gave them, to pose the problem again elsewhere.
    references : stands for ``y`` before the metric, where ``y`` is only a block of the references.
    """

    spec: MetricSpec
    params: Params
    x: Operand
    y: Operand
    batch: tuple[int, ...]
    dtype: np.dtype
    options: Options
    sklearn: bool
    fits_on: tuple[Operand, ...]
    may_hold_nan: bool = True
    given_metric: Any = None
    ensure_all_finite: Any = False
    references: Operand | None = None

    @property
    def is_dask(self) -> bool:
        return isinstance(self.x, DaskOperand) or isinstance(self.y, DaskOperand)

    @property
    def n_rows(self) -> int:
        return self.x.n_rows

    @property
    def n_columns(self) -> int:
        return self.x.n_features if self.spec is PRECOMPUTED else self.y.n_rows

    @cached_property
    def fitted_params(self) -> Params:
        if self.spec.fitter is None or not self.fits_on:
            return self.params
        return self.spec.fitter(self.fits_on, self.params)

    @cached_property
    def metric(self) -> AnyBoundMetric:
        boolean = self.x.dtype.kind == self.y.dtype.kind == "b"
        references = (self.references or self.y) if self.spec.samples_references else None
        context = Context(self.x.n_features, self.dtype, self.sklearn, boolean, references)
        return self.spec.bind(context, self.fitted_params)

    @cached_property
    def encoded(self) -> tuple[Operand, Operand]:
        """The operands as the metric reads them."""
        if self.spec.encode is None:
            return self.x, self.y
        return self.spec.encode(self.x, self.y, self.dtype, self.fitted_params)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether one triangle of the matrix gives the other."""
        return self.spec.symmetric and self.x.has_same_rows(self.y)

    @property
    def fits_by_item(self) -> bool:
        """Whether each batch item has a metric of its own, and so must be solved alone."""
        return bool(self.batch) and self.spec.fitter is not None

    def items(self) -> Iterator[tuple[tuple[int, ...], Problem]]:
        """Each batch item as a problem with no progress bar of its own."""
        quiet = replace(self, batch=(), options=replace(self.options, progress=False))
        for index in np.ndindex(self.batch):
            x = self.x.item(index)
            y = x if self.y is self.x else self.y.item(index)
            fits_on = tuple(x if each is self.x else y for each in self.fits_on)
            yield index, replace(quiet, x=x, y=y, fits_on=fits_on)

    def by_item(self, out: Any, solve: Callable[[Problem, Any], object]) -> None:
        """Call ``solve`` with each batch item and its part of ``out``."""
        if not out.size:
            return
        with progress_bar(self.options.progress, math.prod(self.batch), "item") as report:
            for index, item in self.items():
                solve(item, out[index])
                if report is not None:
                    report(1)


class Engine(Protocol):
    """A back end, bound to a problem. Where ``out`` is None it allocates the result."""

    def matrix(self, out: Any, rows: slice) -> Any:
        """Those rows of the matrix, with shape (*batch, rows, n_columns)."""

    def condensed(self, out: Any) -> Any:
        """The pairs i < j, with shape (*batch, pairs)."""

    def paired(self) -> Any:
        """Row i with row i."""

    def matrix_backward(self, grad: Any, distances: Any, wrt: str) -> list[Any]:
        """The gradient with respect to each of ``wrt``, "x" or "y", in the shape of that operand.

        ``grad``, and ``distances`` unless None, have the matrix's shape, and any dtype and strides.
        """

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        """The gradient with respect to ``x``, from arrays with the shape of :meth:`condensed`."""

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        """The distances and indices of each row's first k columns in a stable sort."""

    def within(self, radius: Any, skip_self: bool) -> tuple[Any, Any, Any]:
        """The values, indices and row starts of the sorted radius graph, on the host."""
