"""Exact neighbour search, which never holds the matrix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from skdist._backends.cpu.fast_path import short_search
from skdist._backends.dispatch import select_engine
from skdist._core.nan_warnings import warn_of_nan
from skdist._core.problem import Problem
from skdist._core.results import as_graph
from skdist._core.validation import pose_sklearn
from skdist._inputs.mixed import indexable_data
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tensors import as_kind_of
from skdist._metrics import PRECOMPUTED, Exchanged, find_spec
from skdist._metrics.spec import Params
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import Options, check_count, check_options, check_radius, is_integer


def _refuse_graph(problem: Problem) -> None:
    if problem.spec is PRECOMPUTED and isinstance(problem.x, SparseOperand):
        raise TypeError(
            f"{problem.x.name} is a sparse matrix of precomputed distances, whose absent entries "
            "would all count as neighbours at distance 0. Pass a dense matrix."
        )


def find_nearest(problem: Problem, k: int, skip_self: bool) -> tuple[Any, Any]:
    _refuse_graph(problem)
    available = problem.n_columns - skip_self
    if k > available:
        others = " other than itself" if skip_self else ""
        raise ValueError(
            f"n_neighbors={k} is too large: each query has only {available} references{others}."
        )
    return select_engine(problem).nearest(k, skip_self)


def find_within(problem: Problem, radius: Any, skip_self: bool) -> Any:
    _refuse_graph(problem)
    # The largest number of the result's dtype that NumPy would call <= radius.
    with np.errstate(over="ignore"):
        bound = problem.dtype.type(radius)
        if bound > radius:
            bound = np.nextafter(bound, problem.dtype.type(-np.inf))
    return as_graph(*select_engine(problem).within(bound, skip_self), problem.n_columns)


@with_shared_docs
def kneighbors(
    X: Any,
    Y: Any = None,
    n_neighbors: int = 5,
    *,
    metric: Any = "euclidean",
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> tuple[Any, Any]:
    """Find the nearest rows of ``Y`` to each row of ``X``, exactly.

    The result is the first columns of a stable sort of the ``method="direct"`` matrix: a tie
    goes to the lower index, and NaN comes last.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The queries.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features), default=None
        The references. With None they are the rows of ``X``, and each leaves itself out.
    n_neighbors : int, default=5
        How many to find for each query.
    {metric}
    {options}
    {params}

    Returns
    -------
    distances : array of shape (n, n_neighbors)
        In rising order along each row.
    indices : int64 array of shape (n, n_neighbors)
        The rows of ``Y`` that they lead to.

    Examples
    --------
    >>> from skdist import kneighbors
    >>> kneighbors([[0]], [[3], [-1], [1]], n_neighbors=2)
    (array([[1., 1.]]), array([[1, 2]]))
    """
    is_plain = dtype is n_jobs is working_memory is None and progress is False
    if is_plain and method == device == "auto":
        found = short_search(X, Y, n_neighbors, metric, params)
        if found is not None:
            return found
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    k = check_count("n_neighbors", n_neighbors)
    problem = pose_sklearn(X, Y, metric, params, options)
    distances, indices = find_nearest(problem, k, skip_self=Y is None)
    warn_of_nan(problem, distances)
    return as_kind_of(distances, X, Y), as_kind_of(indices, X, Y)


@with_shared_docs
def radius_neighbors(
    X: Any,
    Y: Any = None,
    radius: float = 1.0,
    *,
    metric: Any = "euclidean",
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Find the rows of ``Y`` within ``radius`` of each row of ``X``, exactly.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The queries.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features), default=None
        The references. With None they are the rows of ``X``, and each leaves itself out.
    radius : float, default=1.0
        The largest distance to keep.
    {metric}
    {options}
    {params}

    Returns
    -------
    CSR matrix of shape (n, m)
        The distances, each row in rising order. A distance of 0 is stored explicitly.

    Examples
    --------
    >>> from skdist import radius_neighbors
    >>> graph = radius_neighbors([[0]], [[3], [1], [0]], radius=1)
    >>> graph.indices.tolist(), graph.data.tolist()
    ([2, 1], [0.0, 1.0])
    """
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    problem = pose_sklearn(X, Y, metric, params, options)
    return find_within(problem, check_radius(radius, problem.spec.signed), skip_self=Y is None)


def _argmin(
    X: Any, Y: Any, axis: Any, metric: Any, metric_kwargs: Any, params: Params, options: Options
) -> tuple[Problem, Any, Any]:
    if not is_integer(axis) or axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1, got {axis!r}.")
    if Y is None:
        raise TypeError("Y must hold the references, got None. For X alone, use kneighbors.")
    if metric_kwargs is not None and not isinstance(metric_kwargs, Mapping):
        raise TypeError(f"metric_kwargs must be a dict or None, got {metric_kwargs!r}.")
    for name in params.keys() & (metric_kwargs or {}).keys():
        raise TypeError(f"The parameter {name!r} was given twice, once in metric_kwargs.")
    params = {**(metric_kwargs or {}), **params}
    if axis == 1:
        problem = pose_sklearn(X, Y, metric, params, options)
    elif find_spec(metric) is PRECOMPUTED:
        matrix = indexable_data(pose_sklearn(X, Y, metric, params, options).x)
        problem = pose_sklearn(matrix.T, matrix, metric, params, options)
    else:
        problem = pose_sklearn(Y, X, Exchanged(metric), params, options, names=("Y", "X"))
    distances, indices = find_nearest(problem, 1, skip_self=False)
    return problem, indices[:, 0], distances[:, 0]


@with_shared_docs
def pairwise_distances_argmin_min(
    X: Any,
    Y: Any,
    *,
    axis: int = 1,
    metric: Any = "euclidean",
    metric_kwargs: Params | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> tuple[Any, Any]:
    """Find the nearest row of ``Y`` to each row of ``X``, and its distance.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The queries.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features)
        The references.
    axis : {0, 1}, default=1
        The axis of the matrix to search along: 0 finds a row of ``X`` for each row of ``Y``.
    {metric}
    metric_kwargs : dict, default=None
        The metric's parameters, in the form that scikit-learn takes them.
    {options}
    {params}

    Returns
    -------
    indices : int64 array of shape (n,)
        The nearest reference; the first of them if several tie.
    distances : array of shape (n,)
        Its distance.

    Examples
    --------
    >>> from skdist import pairwise_distances_argmin_min
    >>> pairwise_distances_argmin_min([[0], [9]], [[7], [1]])
    (array([1, 0]), array([1., 2.]))
    """
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    problem, indices, distances = _argmin(X, Y, axis, metric, metric_kwargs, params, options)
    warn_of_nan(problem, distances)
    return as_kind_of(indices, X, Y), as_kind_of(distances, X, Y)


@with_shared_docs
def pairwise_distances_argmin(
    X: Any,
    Y: Any,
    *,
    axis: int = 1,
    metric: Any = "euclidean",
    metric_kwargs: Params | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Find the nearest row of ``Y`` to each row of ``X``.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The queries.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features)
        The references.
    axis : {0, 1}, default=1
        The axis of the matrix to search along: 0 finds a row of ``X`` for each row of ``Y``.
    {metric}
    metric_kwargs : dict, default=None
        The metric's parameters, in the form that scikit-learn takes them.
    {options}
    {params}

    Returns
    -------
    int64 array of shape (n,)
        The nearest reference; the first of them if several tie.

    Examples
    --------
    >>> from skdist import pairwise_distances_argmin
    >>> pairwise_distances_argmin([[0], [9]], [[7], [1]])
    array([1, 0])
    """
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    problem, indices, distances = _argmin(X, Y, axis, metric, metric_kwargs, params, options)
    warn_of_nan(problem, distances)
    return as_kind_of(indices, X, Y)
