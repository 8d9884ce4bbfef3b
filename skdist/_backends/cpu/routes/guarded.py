"""The choice among the guarded forms, which the fast path and the general path share.

If a preparation has a ``deferred`` step, these routes and their samples take rows that are only
loaded. A prepared copy of wide rows would cost more in memory traffic than in arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from skdist._backends.common.expanded import guard_values
from skdist._backends.cpu.preparation import CpuPreparation
from skdist._backends.cpu.routes.direct import GuardedRoute
from skdist._backends.cpu.routes.lattice import lattice_route
from skdist._backends.cpu.routes.rescaled import rescaled_route
from skdist._metrics.spec import Params
from skdist._metrics.steps import RowMap
from skdist_kernels.expression import X, Y, substitute
from skdist_kernels.formula import Formula

Reader = Callable[[], np.ndarray]


@lru_cache(maxsize=32)
def _after(step: RowMap | None, formula: Formula) -> Formula:
    """The formula for rows that have yet to go through ``step``."""
    if step is None:
        return formula
    return formula.substituted({X: step.expression, Y: substitute(step.expression, {X: Y})})


def _candidates(
    prepare: CpuPreparation, method: str, n_pairs: int, formula: Formula | None, read_y: Reader
) -> Iterator[GuardedRoute]:
    metric, step = prepare.metric, prepare.deferred

    def values(sample: np.ndarray) -> Params:
        return guard_values(metric, prepare.stages(sample)[-1] if step else sample)

    if rescaled := rescaled_route(metric, method, n_pairs, read_y):
        yield rescaled
    elif formula:
        sample = read_y()
        if lattice := lattice_route(metric, _after(step, metric.formula), sample):
            yield lattice
        yield GuardedRoute(_after(step, formula), values, sample)


def fastest_guarded(
    prepare: CpuPreparation,
    method: str,
    n_pairs: int,
    formula: Formula | None,
    read_x: Reader,
    read_y: Reader,
) -> GuardedRoute | None:
    """The first route to pass a trial on samples of the rows.

    ``formula`` is the metric's usual guarded form, or None if the call is too small for one.
    """
    routes = _candidates(prepare, method, n_pairs, formula, read_y)
    return next((route for route in routes if route.is_faster_for(read_x())), None)
