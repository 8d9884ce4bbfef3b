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
from skdist._metrics import PRECOMPUTED
from skdist._metrics.spec import MetricSpec, Params
from skdist._utils.cache_keys import to_cache_key
from skdist._utils.memory import snapshot
from skdist._utils.options import Options
from skdist._utils.reporting import progress_bar
from skdist_kernels.lazy import cached_property


class Style(NamedTuple):
    """A function's names for its inputs, whether it follows scikit-learn, and if it has batches."""

    names: tuple[str, ...]
    sklearn: bool
    batched: bool


CDIST, PDIST = Style(("XA", "XB"), False, True), Style(("X",), False, True)
PAIRWISE, BATCHED_PAIRWISE = Style(("X", "Y"), True, False), Style(("X", "Y"), True, True)


@dataclass(frozen=True, eq=False)
class Call:
    """All the arguments of a call but its inputs, in a form that pickles.

    Attributes
    ----------
    metric, params : as the caller gave them.
    names, sklearn, batched : the function's ``Style``.
    """

    metric: Any
    params: Params
    options: Options
    names: tuple[str, ...]
    sklearn: bool
    batched: bool
    ensure_all_finite: Any

    def with_options(self, **changes: Any) -> Call:
        return replace(self, options=self.options._replace(**changes))

    def with_own_params(self) -> Call:
        """Copy the parameters, for use after the caller has had the chance to change them."""
        return replace(self, params={name: snapshot(each) for name, each in self.params.items()})


@dataclass(eq=False)
class Problem:
    """The distances from the rows of ``x`` to those of ``y``, which is ``x`` if there is one input.

    Attributes
    ----------
    fits_on : the operands that missing parameters are estimated from.
    may_hold_nan : whether NaN or infinity in the input was let through.
    references : all of Y, or a sample of it, where ``y`` is only a part. It sets a metric's centre.
    prepared : what a fitted estimator keeps of ``y`` between calls.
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

    def __post_init__(self) -> None:
        self.options, self.n_rows = self.call.options, self.x.n_rows
        self.n_columns = self.x.n_features if self.spec is PRECOMPUTED else self.y.n_rows
        self.is_dask = isinstance(self.x, DaskOperand) or isinstance(self.y, DaskOperand)

    @cached_property
    def fitted_params(self) -> Params:
        if self.spec.fitter is None or not self.fits_on:
            return self.call.params
        return self.spec.fitter(self.fits_on, self.call.params)

    @cached_property
    def binding(self) -> Binding:
        call, params, options = self.call, self.fitted_params, (self.dtype, *self.options[1:])
        given = call.metric, call.sklearn, self.x.dtype, self.y.dtype, self.x.n_features, options
        key = None if self.spec.is_function else to_cache_key(params)
        return Binding(*given, params) if key is None else cached_binding(*given, key)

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
        return self.y is self.x and self.call.sklearn and self.spec.zero_diagonal

    @property
    def fits_by_item(self) -> bool:
        """Whether each batch item has parameters of its own, and so must be solved alone."""
        return bool(self.batch and self.spec.fitter) and self.references is None

    def items(self) -> Iterator[tuple[tuple[int, ...], Problem]]:
        """Each batch item as a problem with no progress bar of its own."""
        quiet = replace(self, batch=(), call=self.call.with_options(progress=False))
        for index in np.ndindex(self.batch):
            x = self.x.item(index)
            y = x if self.y is self.x else self.y.item(index)
            fits_on = tuple(x if each is self.x else y for each in self.fits_on)
            yield index, replace(quiet, x=x, y=y, fits_on=fits_on)

    def by_item(self, solve: Callable[[tuple[int, ...], Problem], object]) -> None:
        """Call ``solve`` with each of the ``items``, under one progress bar."""
        with progress_bar(self.options.progress, math.prod(self.batch), "item") as report:
            for index, item in self.items():
                solve(index, item)
                report(1)
