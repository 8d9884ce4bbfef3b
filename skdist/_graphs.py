"""The graphs of a set of rows, as scikit-learn's two functions give them."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._inputs.types import ArrayInput, SparseMatrix
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._nearest_neighbors import NearestNeighbors, fitted_for_one_search, rows_of
from skdist._ops.search_options import GRAPH_MODES, check_radii
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice, check_count


def _includes_self(include_self: bool | str, mode: str) -> bool:
    """Return whether a row can find itself, after a check of both arguments."""
    check_choice("mode", mode, GRAPH_MODES)
    if isinstance(include_self, bool | np.bool_):
        return bool(include_self)
    check_choice("include_self, unless it is a bool,", include_self, ("auto",))
    return mode == "connectivity"


def _model_and_rows(X: Any, settings: Params) -> tuple[NearestNeighbors, ArrayInput]:
    """Return a fitted estimator and its rows, from an ``X`` that is either of the two."""
    if not hasattr(X, "kneighbors"):
        return fitted_for_one_search(X, settings), X
    for name in ("metric", "p", "metric_params"):
        if settings[name] != getattr(X, name):
            raise ValueError(
                f"{name}={settings[name]!r} was given, but the estimator has {getattr(X, name)!r}."
            )
    return X, rows_of(X)


@with_shared_docs
def kneighbors_graph(
    X: ArrayInput | NearestNeighbors,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: MetricArgument = "minkowski",
    p: float = 2,
    metric_params: Params | None = None,
    include_self: bool | str = False,
    **options: Any,
) -> SparseMatrix:
    """Compute the graph of each row's nearest neighbours, as scikit-learn's function does.

    Parameters
    ----------
    {graph_rows}
    n_neighbors : int
        Number of neighbours of each row.
    {graph_mode}
    {graph_settings}

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        The graph, with the nearest neighbour first in each row.

    Examples
    --------
    >>> from skdist import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [1]], 1).indices.tolist()
    [2, 2, 0]
    """
    settings = {"metric": metric, "p": p, "metric_params": metric_params, **options}
    include_self = _includes_self(include_self, mode)
    model, rows = _model_and_rows(X, settings)
    queries = rows if include_self else None
    return model.kneighbors_graph(queries, check_count("n_neighbors", n_neighbors), mode)


@with_shared_docs
def radius_neighbors_graph(
    X: ArrayInput | NearestNeighbors,
    radius: ArrayInput,
    *,
    mode: str = "connectivity",
    metric: MetricArgument = "minkowski",
    p: float = 2,
    metric_params: Params | None = None,
    include_self: bool | str = False,
    **options: Any,
) -> SparseMatrix:
    """Compute the graph of the rows within a radius of each other, as scikit-learn's does.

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
        The graph, with the edges of each row in the order of their indices.

    Examples
    --------
    >>> from skdist import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [3], [1]], 1.5).toarray().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """
    settings = {"metric": metric, "p": p, "metric_params": metric_params, **options}
    include_self = _includes_self(include_self, mode)
    model, rows = _model_and_rows(X, settings)
    queries = rows if include_self else None
    return model.radius_neighbors_graph(queries, check_radii(radius, signed=True), mode)
