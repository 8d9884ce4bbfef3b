"""The fast path, for small calls on plain arrays, where validation would take most of the time.

It only skips work. The binding, the routes, the choice of a guarded form, the blocks and the search
are those of the general path, so a result has the same bits on both. For whatever is unusual, large
or wrong it returns None, and the general path then computes the result or raises the error.

``run`` is the door for every request. Only ``cdist``, ``pdist`` and ``pairwise_distances`` call
``matrix`` directly, because their smallest calls take about a microsecond.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from skdist._backends.cpu.fast_path.matrices import matrix
from skdist._backends.cpu.fast_path.shortcut import Vjp
from skdist._core.requests import Condensed, Matrix, Paired, Request
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._utils.options import OptionValues
from skdist._utils.routes import RouteName, note_route, open_records

__all__ = ["Vjp", "matrix", "run"]

_drivers: dict[type, Callable[..., Any]] = {}
"""The result of ``_load_drivers``. ``torch.compile`` would warn of a ``functools.cache``."""


def _load_drivers() -> dict[type, Callable[..., Any]]:
    """Return the function for each kind of request. Each takes the arguments of ``run``."""
    # These are imported late, so that a program which only calls cdist never loads them.
    from skdist._backends.cpu.fast_path import gradients, matrices, searches
    from skdist._core.searches import InRadius, KNearest

    return {
        Matrix: matrices.whole_matrix,
        Condensed: matrices.condensed,
        Paired: matrices.paired,
        KNearest: searches.nearest,
        InRadius: searches.within_radius,
        Vjp: gradients.vjp,
    }


def run(
    request: Request | Vjp,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> Any:
    """Return the result of a request, or None if the general path must compute it.

    Parameters
    ----------
    request : Request or Vjp
        Any request. The result is None for a kind that has no driver here.
    inputs : tuple
        The one or two inputs, unchecked. For a search, the second may be the
        ``PreparedReferences`` of an estimator.
    metric, params, options
        The other arguments of the call, checked or not.
    sklearn : bool
        Whether scikit-learn's conventions hold, and not SciPy's.
    """
    if not _drivers:
        _drivers.update(_load_drivers())
    driver = _drivers.get(type(request))
    if driver is None:
        return None
    result = driver(request, inputs, metric, params, options, sklearn)
    if open_records and result is not None:
        note_route(RouteName.FAST_PATH)
    return result
