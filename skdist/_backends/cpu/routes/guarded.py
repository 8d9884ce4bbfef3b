"""The choice among the guarded forms, which the fast path and the general path share.

If a preparation has a ``deferred`` step, these routes and their samples take rows that are only
loaded. A prepared copy of wide rows would cost more in memory traffic than in arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from skdist._backends.common.expanded import guard_values, guarded_formula, trial_rows
from skdist._backends.cpu.preparation import CpuPreparation
from skdist._backends.cpu.routes.direct import GuardedRoute
from skdist._backends.cpu.routes.lattice import lattice_route
from skdist._backends.cpu.routes.rescaled import rescaled_route
from skdist._costs import costs
from skdist._metrics.spec import Params
from skdist._metrics.steps import RowMap
from skdist_kernels.expression import X, Y, substitute
from skdist_kernels.formula import Formula

RowReader = Callable[[slice], np.ndarray]
"""Reads some rows of one side, in the form that a guarded route takes."""


@lru_cache(maxsize=32)
def _with_step(formula: Formula, step: RowMap | None) -> Formula:
    """Return the formula for rows that have yet to go through ``step``."""
    if step is None:
        return formula
    prepared_x = step.expression
    prepared_y = substitute(step.expression, {X: Y})
    return formula.substituted({X: prepared_x, Y: prepared_y})


def _candidates(
    prepare: CpuPreparation,
    method: str,
    n_pairs: int,
    formula: Formula | None,
    read_sample: Callable[[], np.ndarray],
) -> Iterator[GuardedRoute]:
    """Yield the routes that are worth a trial, the fastest first.

    ``formula`` is the metric's usual guarded form, or None if the call is too small for one.
    """
    metric = prepare.metric
    rescaled = rescaled_route(metric, method, n_pairs, read_sample)
    if rescaled is not None:
        # The squares of such rows would fail the guards of the other forms.
        yield rescaled
        return
    if formula is None:
        return

    step = prepare.deferred
    sample = read_sample()
    lattice = lattice_route(metric, _with_step(metric.formula, step), sample)
    if lattice is not None:
        yield lattice

    def values_for(sample: np.ndarray) -> Params:
        prepared = sample if step is None else prepare.stages(sample)[-1]
        return guard_values(metric, prepared)

    yield GuardedRoute(_with_step(formula, step), values_for, sample)


def may_guard(prepare: CpuPreparation, method: str, n_items: int, n: int, m: int) -> bool:
    """Say whether a call of this size tries the metric's usual guarded form, or the lattice."""
    return guarded_formula(prepare.metric, method, n_items, n, m, prepare.width) is not None


def choose_guarded(
    prepare: CpuPreparation,
    method: str,
    n: int,
    m: int,
    read_x: RowReader,
    read_y: RowReader,
    batch_size: int | None = None,
) -> GuardedRoute | None:
    """Return the first guarded route to pass a trial on samples, or None for the direct form.

    The matrix has the shape (n, m). For a batch of ``batch_size`` such matrices, the readers give
    rows of the first item, and the caller centres the route anew on the references of each item.
    """
    n_items = 1 if batch_size is None else batch_size
    formula = guarded_formula(prepare.metric, method, n_items, n, m, prepare.width)
    # The items of a batch would each need a scale of their own, so none of their pairs count.
    n_rescalable = n * m if batch_size is None else 0
    if formula is None and n_rescalable < costs().forms.min_rescaled_pairs:
        return None

    x_rows, y_rows = trial_rows(n, m, prepare.n_features)
    for route in _candidates(prepare, method, n_rescalable, formula, lambda: read_y(y_rows)):
        if route.is_faster_for(read_x(x_rows)):
            return route
    return None
