"""A call, and the problem that it becomes once its inputs are validated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from skdist._core.binding import Binding, cached_binding
from skdist._core.references import PreparedReferences
from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED, MetricArgument
from skdist._metrics.spec import MetricSpec, Params
from skdist._utils.cache_keys import to_cache_key
from skdist._utils.chunking import Items
from skdist._utils.memory import snapshot
from skdist._utils.options import Options
from skdist._utils.reporting import progress_bar
from skdist_kernels.lazy import cached_property


class Style(NamedTuple):
    """The conventions of a public function.

    Attributes
    ----------
    names : tuple of str
        The names of its inputs, for messages.
    sklearn : bool
        Whether it follows scikit-learn in the edge cases, and not SciPy.
    batched : bool
        Whether its inputs may have leading batch axes.
    """

    names: tuple[str, ...]
    sklearn: bool
    batched: bool


CDIST = Style(names=("XA", "XB"), sklearn=False, batched=True)
PDIST = Style(names=("X",), sklearn=False, batched=True)
PAIRWISE = Style(names=("X", "Y"), sklearn=True, batched=False)
BATCHED_PAIRWISE = Style(names=("X", "Y"), sklearn=True, batched=True)


@dataclass(frozen=True, eq=False)
class Call:
    """All the arguments of a call but its inputs, in a form that pickles.

    Attributes
    ----------
    metric, params
        The metric and its parameters, as the caller gave them.
    options : Options
        The checked options.
    names, sklearn, batched
        The fields of the function's ``Style``.
    ensure_all_finite : bool or "allow-nan"
        Whether NaN and infinity in the input are errors. It is False under SciPy's conventions.
    """

    metric: MetricArgument
    params: Params
    options: Options
    names: tuple[str, ...]
    sklearn: bool
    batched: bool
    ensure_all_finite: bool | str

    def with_options(self, **changes: Any) -> Call:
        """Return the same call with some options changed. The new values are not checked."""
        return replace(self, options=self.options._replace(**changes))

    def with_own_params(self) -> Call:
        """Copy the parameters, for use after the caller has had the chance to change them."""
        copies = {name: snapshot(value) for name, value in self.params.items()}
        return replace(self, params=copies)


@dataclass(eq=False)
class Problem:
    """The distances from the rows of one validated operand to those of another.

    Attributes
    ----------
    call : Call
        The other arguments of the call.
    spec : MetricSpec
        The record of its metric.
    x, y : Operand
        The rows and the columns of the matrix. ``y`` is ``x`` if the call has one input.
    batch : tuple of int
        The batch axes of the two operands and of a fold's vector, broadcast against each other.
    dtype : dtype
        The dtype of the arithmetic and of the result.
    fits_on : tuple of Operand
        The operands from which missing parameters are estimated.
    may_hold_nan : bool
        Whether NaN or infinity in the input was let through.
    references : Operand or None
        All of Y, or a sample of it, where ``y`` is only a part. It sets a metric's centre.
    prepared : PreparedReferences or None
        What a fitted estimator keeps of ``y`` between calls.
    shared_structures : dict or None
        Where the searches of one call keep what they build of ``y``, by its type, if they are many.
    n_rows, n_columns : int
        The shape of the matrix of one batch item.
    is_dask : bool
        Whether an operand is a Dask array.
    """

    call: Call
    spec: MetricSpec
    x: Operand
    y: Operand
    batch: tuple[int, ...]
    dtype: np.dtype
    fits_on: tuple[Operand, ...]
    may_hold_nan: bool
    references: Operand | None = None
    prepared: PreparedReferences | None = None
    shared_structures: dict[type, Any] | None = None

    def __post_init__(self) -> None:
        self.options = self.call.options
        self.n_rows = self.x.n_rows
        self.n_columns = self.x.n_features if self.spec is PRECOMPUTED else self.y.n_rows
        self.is_dask = isinstance(self.x, DaskOperand) or isinstance(self.y, DaskOperand)

    @cached_property
    def fitted_params(self) -> Params:
        """The metric's parameters, with the missing ones estimated from ``fits_on``."""
        if self.spec.fitter is None or not self.fits_on:
            return self.call.params
        return self.spec.fitter(self.fits_on, self.call.params)

    @cached_property
    def binding(self) -> Binding:
        """The binding, which comes from the cache if the metric and parameters can be its key."""
        key = None if self.spec.is_function else to_cache_key(self.fitted_params)
        make_binding = Binding if key is None else cached_binding
        return make_binding(
            self.call.metric,
            self.call.sklearn,
            self.x.dtype,
            self.y.dtype,
            self.x.n_features,
            self.options._replace(dtype=self.dtype),
            self.fitted_params if key is None else key,
        )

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
    def has_zero_diagonal(self) -> bool:
        """Whether the diagonal is set to 0, as scikit-learn sets it when there is one input."""
        return self.y is self.x and self.call.sklearn and self.spec.zero_diagonal

    @property
    def fits_by_item(self) -> bool:
        """Whether each batch item has parameters of its own, and so must be solved alone."""
        is_batch = len(self.batch) > 0
        return is_batch and self.spec.fitter is not None and self.references is None

    def varies_along(self, items: Items) -> bool:
        """Whether an operand has rows of its own for each item of a group."""
        own_indices = (*self.x.own_index(items), *self.y.own_index(items))
        return any(isinstance(index, slice) and index.stop is not None for index in own_indices)

    def items(self) -> Iterator[tuple[tuple[int, ...], Problem]]:
        """Yield the index of each batch item, and its problem, which shows no progress bar."""
        quiet = replace(self, batch=(), call=self.call.with_options(progress=False))
        for index in np.ndindex(self.batch):
            x = self.x.item(index)
            y = x if self.y is self.x else self.y.item(index)
            fits_on = tuple(x if operand is self.x else y for operand in self.fits_on)
            yield index, replace(quiet, x=x, y=y, fits_on=fits_on)

    def by_item(self, solve: Callable[[tuple[int, ...], Problem], object]) -> None:
        """Call ``solve`` with each of the ``items``, under one progress bar."""
        with progress_bar(self.options.progress, math.prod(self.batch), "item") as report:
            for index, item in self.items():
                solve(index, item)
                report(1)
