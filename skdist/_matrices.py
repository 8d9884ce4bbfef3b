"""The functions that return distances in full."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from skdist._backends.cpu.fast_path import short_call, short_call_into
from skdist._backends.dispatch import select_engine
from skdist._core.nan_warnings import warn_of_nan
from skdist._core.problem import Engine, Problem
from skdist._core.validation import pose_sklearn, refuse_precomputed
from skdist._inputs.devices import device_context
from skdist._metrics import find_spec
from skdist._metrics.parameters import own_copy
from skdist._ops.operation import (
    Operation,
    cdist_call,
    matrix_gradients,
    paired_gradients,
    pdist_call,
    self_gradients,
)
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_options


@with_shared_docs
def cdist(
    XA: Any,
    XB: Any,
    metric: Any = "euclidean",
    *,
    out: Any = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Compute the distance from each row of ``XA`` to each row of ``XB``.

    As in SciPy, NaN and infinity propagate, and empty input gives an empty result.

    Parameters
    ----------
    XA : array-like of shape (..., n, n_features)
        The first rows. Leading axes are a batch, and broadcast against those of ``XB``.
    XB : array-like of shape (..., m, n_features)
        The second rows.
    {metric}
    {out}
    {options}
    {params}

    Returns
    -------
    array of shape (..., n, m)
        The distances, as the same kind of array as the input.

    Examples
    --------
    >>> from skdist import cdist
    >>> cdist([[0, 0], [1.7e9, 0]], [[3, 4], [1.7e9 + 3, 0]]).diagonal()
    array([5., 3.])
    """
    is_plain = dtype is n_jobs is working_memory is None and progress is False
    if is_plain and method == device == "auto" and XB is not None:
        if out is None:
            result = short_call(XA, XB, metric, params)
        else:
            result = short_call_into(out, XA, XB, metric, params)
        if result is not None:
            return result
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    return cdist_call(metric, params, options)(XA, XB, out=out)


@with_shared_docs
def pdist(
    X: Any,
    metric: Any = "euclidean",
    *,
    out: Any = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Compute the distance between each two rows of ``X``, in SciPy's condensed form.

    Parameters
    ----------
    X : array-like of shape (..., n, n_features)
        The rows. Leading axes are a batch.
    {metric}
    {out}
    {options}
    {params}

    Returns
    -------
    array of shape (..., n * (n - 1) // 2)
        The distances from row i to row j for i < j, in the order (0, 1), (0, 2), ..., (1, 2), ...

    Examples
    --------
    >>> from skdist import pdist
    >>> pdist([[0, 0], [3, 4], [3, 0]], "cityblock")
    array([7., 3., 4.])
    """
    is_plain = dtype is n_jobs is working_memory is None and progress is False
    if is_plain and method == device == "auto":
        if out is None:
            result = short_call(X, None, metric, params)
        else:
            result = short_call_into(out, X, None, metric, params)
        if result is not None:
            return result
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    return pdist_call(metric, params, options)(X, out=out)


def sklearn_matrix(problem: Problem, engine: Engine, out: Any, rows: slice) -> Any:
    """Some rows of the matrix, with scikit-learn's zero diagonal; Dask's tasks set their own."""
    result = engine.matrix(out, rows)
    if problem.y is problem.x and problem.spec.zero_diagonal and not problem.is_dask:
        # An np.matrix, given as ``out``, would stay 2D.
        plain = np.asarray(result) if isinstance(result, np.ndarray) else result
        with device_context(result):
            plain.reshape(-1)[rows.start :: problem.n_columns + 1] = 0
    return result


@with_shared_docs
def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: Any = "euclidean",
    *,
    ensure_all_finite: bool | str = True,
    out: Any = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Compute the distance from each row of ``X`` to each row of ``Y``.

    As in scikit-learn, empty input and infinity are errors, and so is NaN unless the metric
    knows of missing values. A result that holds NaN comes with a warning.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The first rows, or the distances themselves if ``metric`` is ``"precomputed"``.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features), default=None
        The second rows. None means ``X`` again.
    {metric}
    ensure_all_finite : bool or "allow-nan", default=True
        Whether NaN and infinity in the input are errors; ``"allow-nan"`` admits NaN alone.
    {out}
    {options}
    {params}

    Returns
    -------
    array of shape (n, m)
        The distances, as the same kind of array as the input.

    Examples
    --------
    >>> from skdist import pairwise_distances
    >>> pairwise_distances([[1, 0], [0, 2]], metric="cosine")
    array([[0., 1.],
           [1., 0.]])
    """
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)

    params = own_copy(params)

    def pose(X: Any, Y: Any = None, *, out: Any) -> Problem:
        return pose_sklearn(X, Y, metric, params, options, out, ensure_all_finite)

    def solve(problem: Problem, out: Any) -> Any:
        result = sklearn_matrix(problem, select_engine(problem), out, slice(0, problem.n_rows))
        warn_of_nan(problem, result)
        return result

    if Y is None or Y is X:
        return Operation(pose, self_gradients, solve)(X, out=out)
    return Operation(pose, matrix_gradients, solve)(X, Y, out=out)


@with_shared_docs
def paired_distances(
    X: Any,
    Y: Any,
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
    """Compute the distance from each row of ``X`` to the same row of ``Y``.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The first rows.
    Y : array-like, sparse matrix or DataFrame of shape (n, n_features)
        Their partners.
    {metric}
    {options}
    {params}

    Returns
    -------
    array of shape (n,)
        The distances.

    Examples
    --------
    >>> from skdist import paired_distances
    >>> paired_distances([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([5., 1.])
    """
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    refuse_precomputed(find_spec(metric))
    if Y is None:
        raise TypeError("Y must hold a partner for each row of X, got None.")

    params = own_copy(params)

    def pose(X: Any, Y: Any, out: None) -> Problem:
        problem = pose_sklearn(X, Y, metric, params, options)
        if problem.n_rows != problem.n_columns:
            raise ValueError(
                f"X and Y must have the same shape, got {problem.x.shape} and {problem.y.shape}."
            )
        return problem

    def solve(problem: Problem, out: None) -> Any:
        result = select_engine(problem).paired()
        warn_of_nan(problem, result)
        return result

    return Operation(pose, paired_gradients, solve)(X, Y)
