"""A call, checked once and bound into one object for a back end to solve."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from skdist._inputs.dask_array import LazyOperand
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED
from skdist._metrics.spec import AnyRecipe, Context, MetricRecord, Params
from skdist._utils.options import Options
from skdist._utils.reporting import progress_bar
from skdist_kernels.lazy import cached_property


@dataclass(eq=False)
class Problem:
    """The distances from the rows of ``x`` to those of ``y``, which is ``x`` if there is one input.

    Attributes
    ----------
    params : the metric's parameters as the caller gave them.
    learns_from : the operands that missing parameters are estimated from.
    may_hold_nan : whether NaN or infinity in the input was let through.
    metric, ensure_all_finite : as the caller gave them, to pose the problem again elsewhere.
    references : stands for ``y`` before the metric, where ``y`` is only a block of the references.
    """

    record: MetricRecord
    params: Params
    x: Operand
    y: Operand
    batch: tuple[int, ...]
    dtype: np.dtype
    options: Options
    sklearn: bool
    learns_from: tuple[Operand, ...]
    may_hold_nan: bool = True
    metric: Any = None
    ensure_all_finite: Any = False
    references: Operand | None = None

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.x, LazyOperand) or isinstance(self.y, LazyOperand)

    @property
    def n_rows(self) -> int:
        return self.x.n_rows

    @property
    def n_columns(self) -> int:
        return self.x.n_features if self.record is PRECOMPUTED else self.y.n_rows

    @cached_property
    def learned_params(self) -> Params:
        if self.record.learn is None or not self.learns_from:
            return self.params
        return self.record.learn(self.learns_from, self.params)

    @cached_property
    def recipe(self) -> AnyRecipe:
        boolean = self.x.dtype.kind == self.y.dtype.kind == "b"
        references = (self.references or self.y) if self.record.samples_references else None
        context = Context(self.x.n_features, self.dtype, self.sklearn, boolean, references)
        return self.record.bind(context, self.learned_params)

    @cached_property
    def encoded(self) -> tuple[Operand, Operand]:
        """The operands as the recipe reads them."""
        if self.record.encode is None:
            return self.x, self.y
        return self.record.encode(self.x, self.y, self.dtype, self.learned_params)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether one triangle of the matrix gives the other."""
        return self.record.symmetric and self.x.has_same_rows(self.y)

    @property
    def learns_by_item(self) -> bool:
        """Whether each batch item has a recipe of its own, and so must be solved alone."""
        return bool(self.batch) and self.record.learn is not None

    def items(self) -> Iterator[tuple[tuple[int, ...], Problem]]:
        """Each batch item as a problem with no progress bar of its own."""
        quiet = replace(self, batch=(), options=replace(self.options, progress=False))
        for index in np.ndindex(self.batch):
            x = self.x.item(index)
            y = x if self.y is self.x else self.y.item(index)
            learns_from = tuple(x if each is self.x else y for each in self.learns_from)
            yield index, replace(quiet, x=x, y=y, learns_from=learns_from)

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

    def matrix_backward(self, grad: Any, distances: Any, sides: str) -> list[Any]:
        """The gradient by each of ``sides``, "x" or "y", in the shape of that operand.

        ``grad``, and ``distances`` unless None, have the matrix's shape, and any dtype and strides.
        """

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        """The gradient by ``x``, from arrays with the shape of :meth:`condensed`."""

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        """The distances and indices of each row's first k columns in a stable sort."""

    def within(self, radius: Any, skip_self: bool) -> tuple[Any, Any, Any]:
        """The values, indices and row starts of the sorted radius graph, on the host."""
