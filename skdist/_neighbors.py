"""The public functions of exact neighbour search, none of which holds the matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.cpu import fast_path
from skdist._core.filters import Filter
from skdist._core.problem import BATCHED_PAIRWISE, Call, Problem
from skdist._core.results import as_graph
from skdist._core.searches import CountInRadius, InRadius, KNearest
from skdist._core.validation import make_problem
from skdist._inputs.mixed import indexable_data
from skdist._inputs.types import Array, ArrayInput, SparseMatrix
from skdist._metrics import PRECOMPUTED, Exchanged, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation, solve
from skdist._ops.pytorch.tensors import on_arrays
from skdist._ops.search_options import (
    Among,
    check_max_distance,
    check_radii,
    filter_of_call,
    nearest_request,
)
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions, check_count, is_integer


def radius_graph(problem: Problem, radius: ArrayInput, pair_filter: Filter) -> SparseMatrix:
    """Return the CSR graph of the distances within ``radius``, with each row in rising order."""
    radius = check_radii(radius, problem.spec.signed)
    values, indices, starts = solve(problem, InRadius(radius, pair_filter))
    return as_graph(values, indices, starts, problem.n_columns)


def _hint_at_n_neighbors(Y: object, metric: MetricArgument, params: Params) -> None:
    """Raise for the two ways in which other libraries take the number of neighbours."""
    if is_integer(Y):
        raise TypeError(f"Y must hold the references or be None, got {Y}. Pass n_neighbors={Y}.")
    if "k" in params and isinstance(metric, str):
        raise TypeError(f"kneighbors has no argument 'k'. Pass n_neighbors={params['k']!r}.")


@with_shared_docs
def kneighbors(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    n_neighbors: int = 5,
    *,
    metric: MetricArgument = "euclidean",
    among: Among | None = None,
    groups: ArrayInput | None = None,
    query_groups: ArrayInput | None = None,
    max_distance: float | None = None,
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
        Number of neighbours to find for each query.
    {metric}
    {groups}
    {max_distance}
    {options}
    {params}

    Returns
    -------
    distances : array of shape (..., n, n_neighbors)
        The distances to the neighbours, in rising order along each row.
    indices : int64 array of shape (..., n, n_neighbors)
        The indices of the neighbours among the rows of ``Y``.

    Examples
    --------
    >>> from skdist import kneighbors
    >>> kneighbors([[0]], [[3], [-1], [1]], n_neighbors=2)
    (array([[1., 1.]]), array([[1, 2]]))
    """
    options = dtype, method, device, n_jobs, working_memory, progress
    skip_self = Y is None
    is_plain = among is None and groups is None and query_groups is None and max_distance is None
    if is_plain and type(n_neighbors) is int:
        request = nearest_request(n_neighbors, skip_self)
        inputs = (X,) if skip_self else (X, Y)
        found = fast_path.run(request, inputs, metric, params, options, sklearn=True)
        if found is not None:
            return found
    _hint_at_n_neighbors(Y, metric, params)
    call = make_call(metric, params, RawOptions._make(options), BATCHED_PAIRWISE)
    request = KNearest(
        k=check_count("n_neighbors", n_neighbors),
        filter=filter_of_call(X, Y, among, groups, query_groups),
        max_distance=check_max_distance(max_distance, find_spec(metric).signed),
    )
    return on_arrays(Operation(call, request).forward, X=X, Y=Y)


@with_shared_docs
def radius_neighbors(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    radius: ArrayInput = 1.0,
    *,
    metric: MetricArgument = "euclidean",
    among: Among | None = None,
    groups: ArrayInput | None = None,
    query_groups: ArrayInput | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> SparseMatrix:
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
    {groups}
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
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    _refuse_max_distance(metric, params)
    call = make_call(metric, params, options)
    pair_filter = filter_of_call(X, Y, among, groups, query_groups)

    def search(X: ArrayInput, Y: ArrayInput | None) -> SparseMatrix:
        return radius_graph(make_problem(call, X, Y), radius, pair_filter)

    return on_arrays(search, X=X, Y=Y)


def _refuse_max_distance(metric: MetricArgument, params: Params) -> None:
    if "max_distance" in params and isinstance(metric, str):
        raise TypeError("A radius search takes no max_distance, as its radius is that limit.")


@with_shared_docs
def count_neighbors(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    radius: ArrayInput = 1.0,
    *,
    metric: MetricArgument = "euclidean",
    among: Among | None = None,
    groups: ArrayInput | None = None,
    query_groups: ArrayInput | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Count the rows of ``Y`` within ``radius`` of each row of ``X``, without listing them.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The queries.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features), default=None
        The references. With None they are the rows of ``X``, and each leaves itself out.
    radius : float or array-like of shape (n,), default=1.0
        The largest distance that counts, for all queries or for each.
    {metric}
    {groups}
    {options}
    {params}

    Returns
    -------
    int64 array of shape (n,)
        The length of each row of the graph that :func:`radius_neighbors` would give.

    Examples
    --------
    >>> from skdist import count_neighbors
    >>> count_neighbors([[0], [1], [2], [9]], radius=1)
    array([1, 2, 1, 0])
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    _refuse_max_distance(metric, params)
    call = make_call(metric, params, options)
    radii = check_radii(radius, find_spec(metric).signed)
    request = CountInRadius(radii, filter_of_call(X, Y, among, groups, query_groups))
    return on_arrays(Operation(call, request).forward, X=X, Y=Y)


def _merged_params(metric_kwargs: Params | None, params: Params) -> Params:
    """Return the metric's parameters, which may come as a dict, as keywords, or as both."""
    if metric_kwargs is None:
        return params
    if not isinstance(metric_kwargs, Mapping):
        raise TypeError(f"metric_kwargs must be a dict or None, got {metric_kwargs!r}.")
    for name in params:
        if name in metric_kwargs:
            raise TypeError(f"The parameter {name!r} was given twice, once in metric_kwargs.")
    return {**metric_kwargs, **params}


def _transposed_problem(call: Call, X: ArrayInput, Y: ArrayInput) -> Problem:
    """Return the problem whose matrix is the transpose of that of ``X`` and ``Y``."""
    if find_spec(call.metric) is PRECOMPUTED:
        matrix = indexable_data(make_problem(call, X, Y).x)
        return make_problem(call, matrix.T, matrix)
    # The metric may be asymmetric, so its two arguments change places too.
    exchanged = replace(call, metric=Exchanged(call.metric), names=("Y", "X"))
    return make_problem(exchanged, Y, X)


def _nearest_along_axis(call: Call, axis: int, X: ArrayInput, Y: ArrayInput) -> tuple[Array, Array]:
    """Return the index and the value of the minimum along one axis of the matrix."""
    problem = make_problem(call, X, Y) if axis == 1 else _transposed_problem(call, X, Y)
    distances, indices = solve(problem, KNearest(1))
    return indices[:, 0], distances[:, 0]


def _argmin_min(
    X: ArrayInput,
    Y: ArrayInput,
    axis: int,
    metric: MetricArgument,
    params: Params,
    options: RawOptions,
) -> tuple[Any, Any]:
    """Check the arguments of the two argmin functions, and return the indices and distances."""
    if not is_integer(axis) or axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1, got {axis!r}.")
    if Y is None:
        raise TypeError("Y must hold the references, got None. For X alone, use kneighbors.")
    call = make_call(metric, params, options)
    return on_arrays(partial(_nearest_along_axis, call, axis), X=X, Y=Y)


@with_shared_docs
def pairwise_distances_argmin_min(
    X: ArrayInput,
    Y: ArrayInput,
    *,
    axis: int = 1,
    metric: MetricArgument = "euclidean",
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
        The index of the nearest reference, which is the lowest one if several tie.
    distances : array of shape (n,)
        The distance to that reference.

    Examples
    --------
    >>> from skdist import pairwise_distances_argmin_min
    >>> pairwise_distances_argmin_min([[0], [9]], [[7], [1]])
    (array([1, 0]), array([1., 2.]))
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    return _argmin_min(X, Y, axis, metric, _merged_params(metric_kwargs, params), options)


@with_shared_docs
def pairwise_distances_argmin(
    X: ArrayInput,
    Y: ArrayInput,
    *,
    axis: int = 1,
    metric: MetricArgument = "euclidean",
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
        The index of the nearest reference, which is the lowest one if several tie.

    Examples
    --------
    >>> from skdist import pairwise_distances_argmin
    >>> pairwise_distances_argmin([[0], [9]], [[7], [1]])
    array([1, 0])
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    indices, _ = _argmin_min(X, Y, axis, metric, _merged_params(metric_kwargs, params), options)
    return indices
