"""The graphs of a set of rows, as scikit-learn's two functions give them."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._metrics.spec import Params
from skdist._nearest_neighbors import GRAPH_MODES, NearestNeighbors, rows_of
from skdist._neighbors import check_radii
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice, check_count


def _model_and_queries(X: Any, mode: str, include_self: Any, settings: Params) -> tuple[Any, Any]:
    check_choice("mode", mode, GRAPH_MODES)
    if not isinstance(include_self, bool | np.bool_):
        check_choice("include_self, unless it is a bool,", include_self, ("auto",))
        include_self = mode == "connectivity"
    if not hasattr(X, "kneighbors"):
        return NearestNeighbors(**settings).fit(X), X if include_self else None
    for name in ("metric", "p", "metric_params"):
        if settings[name] != getattr(X, name):
            raise ValueError(
                f"{name}={settings[name]!r} was given, but the estimator has {getattr(X, name)!r}."
            )
    return X, rows_of(X) if include_self else None


@with_shared_docs
def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Params | None = None,
    include_self: bool | str = False,
    **options: Any,
) -> Any:
    """Give the graph that joins each row to its nearest, in the place of scikit-learn's function.

    Parameters
    ----------
    {graph_rows}
    n_neighbors : int
        How many each row gets.
    {graph_mode}
    {graph_settings}

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        Each row has its nearest first.

    Examples
    --------
    >>> from skdist import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [1]], 1).indices.tolist()
    [2, 2, 0]
    """
    settings = {"metric": metric, "p": p, "metric_params": metric_params, **options}
    model, queries = _model_and_queries(X, mode, include_self, settings)
    return model.kneighbors_graph(queries, check_count("n_neighbors", n_neighbors), mode)


@with_shared_docs
def radius_neighbors_graph(
    X: Any,
    radius: Any,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Params | None = None,
    include_self: bool | str = False,
    **options: Any,
) -> Any:
    """Give the graph of the rows within a radius, in the place of scikit-learn's function.

    Parameters
    ----------
    {graph_rows}
    radius : float or array-like of shape (n_samples,)
        The largest distance to keep, for all rows or for each.
    {graph_mode}
    {graph_settings}

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        Each row has its edges in the order of their indices.

    Examples
    --------
    >>> from skdist import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [3], [1]], 1.5).toarray().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """
    settings = {"metric": metric, "p": p, "metric_params": metric_params, **options}
    model, queries = _model_and_queries(X, mode, include_self, settings)
    return model.radius_neighbors_graph(queries, check_radii(radius, signed=True), mode)
