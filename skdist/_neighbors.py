"""Exact neighbour search, which never holds the matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from skdist._backends.cpu import fast_path
from skdist._core.filters import Filter
from skdist._core.problem import BATCHED_PAIRWISE, Problem
from skdist._core.results import as_graph
from skdist._core.searches import InRadius, KNearest
from skdist._core.validation import make_problem
from skdist._inputs.arrays import as_array, as_real
from skdist._inputs.mixed import indexable_data
from skdist._metrics import PRECOMPUTED, Exchanged, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation, solve
from skdist._ops.pytorch.tensors import as_constant, on_arrays
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_count, check_radius, is_integer


def check_radii(radius: Any, signed: bool) -> Any:
    """Check one radius, or an array of them."""
    if not (isinstance(radius, list | tuple) or getattr(radius, "ndim", 0) > 0):
        return check_radius(radius, signed)
    radii = np.array(as_real(as_array(as_constant(radius, "radius"), "radius"), "radius"))
    check_radius(radii.min(initial=0), signed)
    return radii


def radius_graph(problem: Problem, radius: Any, skip_self: bool) -> Any:
    request = InRadius(check_radii(radius, problem.spec.signed), Filter(skip_self))
    values, indices, starts = solve(problem, request)
    return as_graph(values, indices, starts, problem.n_columns)


def _hint_at_n_neighbors(Y: Any, metric: Any, params: Params) -> None:
    if is_integer(Y):
        raise TypeError(f"Y must hold the references or be None, got {Y}. Pass n_neighbors={Y}.")
    if "k" in params and isinstance(metric, str):
        raise TypeError(f"kneighbors has no argument 'k'. Pass n_neighbors={params['k']!r}.")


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
    X : array-like, sparse matrix or DataFrame of shape (..., n, n_features)
        The queries. Leading axes are a batch, and broadcast against those of ``Y``.
    Y : array-like, sparse matrix or DataFrame of shape (..., m, n_features), default=None
        The references. With None they are the rows of ``X``, and each leaves itself out.
    n_neighbors : int, default=5
        How many to find for each query.
    {metric}
    {options}
    {params}

    Returns
    -------
    distances : array of shape (..., n, n_neighbors)
        In rising order along each row.
    indices : int64 array of shape (..., n, n_neighbors)
        The rows of ``Y`` that they lead to.

    Examples
    --------
    >>> from skdist import kneighbors
    >>> kneighbors([[0]], [[3], [-1], [1]], n_neighbors=2)
    (array([[1., 1.]]), array([[1, 2]]))
    """
    options = dtype, method, device, n_jobs, working_memory, progress
    references, skip_self = (X, True) if Y is None else (Y, False)
    found = fast_path.nearest(X, references, n_neighbors, skip_self, metric, params, options)
    if found is not None:
        return found
    _hint_at_n_neighbors(Y, metric, params)
    call = make_call(metric, params, options, BATCHED_PAIRWISE)
    request = KNearest(check_count("n_neighbors", n_neighbors), Filter(skip_self))
    return on_arrays(Operation(call, request).forward, X=X, Y=Y)


@with_shared_docs
def radius_neighbors(
    X: Any,
    Y: Any = None,
    radius: Any = 1.0,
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
    radius : float or array-like of shape (n,), default=1.0
        The largest distance to keep, for all queries or for each.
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
    call = make_call(metric, params, (dtype, method, device, n_jobs, working_memory, progress))
    return on_arrays(
        lambda X, Y: radius_graph(make_problem(call, X, Y), radius, Y is None), X=X, Y=Y
    )


def _argmin(
    X: Any, Y: Any, axis: Any, metric: Any, metric_kwargs: Any, params: Params, options: Any
) -> tuple[Any, Any]:
    if not is_integer(axis) or axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1, got {axis!r}.")
    if Y is None:
        raise TypeError("Y must hold the references, got None. For X alone, use kneighbors.")
    if metric_kwargs is not None and not isinstance(metric_kwargs, Mapping):
        raise TypeError(f"metric_kwargs must be a dict or None, got {metric_kwargs!r}.")
    for name in params.keys() & (metric_kwargs or {}).keys():
        raise TypeError(f"The parameter {name!r} was given twice, once in metric_kwargs.")
    call = make_call(metric, {**(metric_kwargs or {}), **params}, options)

    def search(X: Any, Y: Any) -> tuple[Any, Any]:
        if axis == 1:
            problem = make_problem(call, X, Y)
        elif find_spec(metric) is PRECOMPUTED:
            matrix = indexable_data(make_problem(call, X, Y).x)
            problem = make_problem(call, matrix.T, matrix)
        else:
            problem = make_problem(replace(call, metric=Exchanged(metric), names=("Y", "X")), Y, X)
        distances, indices = solve(problem, KNearest(1))
        return indices[:, 0], distances[:, 0]

    return on_arrays(search, X=X, Y=Y)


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
    {argmin}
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
    options = dtype, method, device, n_jobs, working_memory, progress
    return _argmin(X, Y, axis, metric, metric_kwargs, params, options)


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
    {argmin}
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
    options = dtype, method, device, n_jobs, working_memory, progress
    return _argmin(X, Y, axis, metric, metric_kwargs, params, options)[0]
