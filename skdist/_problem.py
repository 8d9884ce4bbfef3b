"""A call, checked once and bound into one object for a back end to solve."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from skdist import _gate
from skdist._lazy import LazyOperand, refuse_lazy
from skdist._metrics import PRECOMPUTED, find_record
from skdist._metrics.record import AnyRecipe, Context, MetricRecord, Params
from skdist._operands import Operand, spans
from skdist._options import MIB, Options
from skdist._progress import progress_bar
from skdist._results import beside, dtype_of_out, on_host
from skdist._tensors import as_constant, check_partners
from skdist._warnings import warn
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
        references = (self.references or self.y) if self.record.learn else None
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


def _pose(
    metric: Any,
    record: MetricRecord,
    params: Params,
    x: Operand,
    y: Operand,
    options: Options,
    out: Any,
    sklearn: bool,
) -> Problem:
    record.check_names(params)
    if params:
        refuse_lazy(f"The metric {record.name!r}", "", **params)
    if params and not record.takes_any_rows:
        params = {name: as_constant(value, name) for name, value in params.items()}
    dtype = dtype_of_out(out, options.dtype)
    if dtype is None:
        dtype = _gate.default_dtype(x, x if record is PRECOMPUTED else y)
    if y is x or not record.learns_from_both:
        learns_from: tuple[Operand, ...] = (y,)
    else:
        learns_from = () if sklearn else (x, y)
    batch = _gate.broadcast_batch(x, y)
    return Problem(record, params, x, y, batch, dtype, options, sklearn, learns_from, metric=metric)


def _admit(problem: Problem, operands: list[Operand]) -> None:
    """Make every error surface before any work, the cheap ones first."""
    if problem.record.learn is None:
        _ = problem.recipe
    for operand in operands:
        problem.record.check_values(operand, problem.params)


def refuse_precomputed(record: MetricRecord) -> None:
    if record is PRECOMPUTED:
        raise ValueError(
            "metric='precomputed' has no meaning here. It works in pairwise_distances, its "
            "chunked and argmin forms, kneighbors and radius_neighbors."
        )


def pose_scipy(
    inputs: dict[str, Any], metric: Any, params: Params, options: Options, out: Any = None
) -> Problem:
    """Bind one or two named inputs under SciPy's conventions."""
    record = find_record(metric)
    refuse_precomputed(record)
    check_partners(*inputs.values())
    operands = [
        _gate.as_operand(
            value, name, batched=True, any_rows=record.takes_any_rows, tables=record.takes_tables
        )
        for name, value in inputs.items()
    ]
    operands = _gate.as_alike(operands)
    _gate.check_compatible(operands[0], operands[-1])
    problem = _pose(metric, record, params, operands[0], operands[-1], options, out, sklearn=False)
    _admit(problem, operands)
    return problem


def pose_sklearn(
    X: Any,
    Y: Any,
    metric: Any,
    params: Params,
    options: Options,
    out: Any = None,
    ensure_all_finite: Any = True,
    names: tuple[str, str] = ("X", "Y"),
) -> Problem:
    """Bind ``X`` and perhaps ``Y`` under scikit-learn's conventions."""
    if not isinstance(ensure_all_finite, (bool, np.bool_)) and ensure_all_finite != "allow-nan":
        raise ValueError(
            f"ensure_all_finite must be True, False or 'allow-nan', got {ensure_all_finite!r}."
        )
    record = find_record(metric)
    check_partners(X, Y)
    inputs = list(zip(names, [X] if Y is None or Y is X else [X, Y]))
    operands = [
        _gate.as_operand(
            value, name, batched=False, any_rows=record.takes_any_rows, tables=record.takes_tables
        )
        for name, value in inputs
    ]
    operands = _gate.as_alike(operands)
    x, y = operands[0], operands[-1]
    for operand in operands:
        _gate.check_not_empty(operand)
    if record is not PRECOMPUTED:
        _gate.check_compatible(x, y)
    elif x.n_features == y.n_rows:
        operands = [x]
    else:
        raise ValueError(
            "Precomputed metric requires shape (n_queries, n_indexed), square if there is no Y. "
            f"Got {x.shape} for {y.n_rows} indexed."
        )
    problem = _pose(metric, record, params, x, y, options, out, sklearn=True)
    allow_nan = record.allows_nan or ensure_all_finite == "allow-nan"
    for operand in operands if ensure_all_finite else ():
        if not operand.is_surely_finite(problem.dtype, options.n_jobs):
            _gate.check_finite(operand, problem.dtype, allow_nan, options.n_jobs)
    problem.may_hold_nan = not ensure_all_finite or allow_nan
    problem.ensure_all_finite = ensure_all_finite
    _admit(problem, operands)
    return problem


def nan_warning(
    record: MetricRecord, may_hold_nan: bool, distances: Any, first_row: int
) -> str | None:
    """What to say if a result with one row for each query holds NaN. It is read only if it can."""
    if not (may_hold_nan or record.nan_cause):
        return None
    distances = distances.reshape(len(distances), -1)
    rows: list[int] = []
    for span in spans(0, len(distances), max(MIB // distances.shape[1], 1)):
        with beside(distances):
            lowest = on_host(distances[span].min(axis=1))
        rows += ((lowest != lowest).nonzero()[0][:5] + (first_row + span.start)).tolist()
        if len(rows) >= 5:
            break
    if not rows:
        return None
    causes = [record.nan_cause]
    if may_hold_nan and not record.allows_nan:
        causes.append("the input holds NaN or infinity")
    return (
        f"The {record.name} distances hold NaN, because {' or '.join(filter(None, causes))}. "
        f"The first rows with NaN are {rows[:5]}."
    )


def warn_of_nan(problem: Problem, distances: Any, first_row: int = 0) -> None:
    """A lazy result is left to its tasks."""
    if problem.is_lazy:
        return
    message = nan_warning(problem.record, problem.may_hold_nan, distances, first_row)
    if message is not None:
        warn(message, RuntimeWarning)
