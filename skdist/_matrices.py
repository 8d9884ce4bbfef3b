"""The functions that return distances in full."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.cpu import fast_path
from skdist._core.problem import BATCHED_PAIRWISE, CDIST, PAIRWISE, PDIST
from skdist._core.requests import Condensed, Matrix, Paired
from skdist._core.validation import refuse_precomputed
from skdist._metrics import find_spec
from skdist._ops.entry import compute, make_call
from skdist._utils.docstrings import with_shared_docs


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
    options = dtype, method, device, n_jobs, working_memory, progress
    result = fast_path.matrix(XA, XB, metric, params, options, out, CDIST)
    if result is None:
        return compute(make_call(metric, params, options, CDIST), Matrix(), XA, XB, out=out)
    return result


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
    options = dtype, method, device, n_jobs, working_memory, progress
    result = fast_path.matrix(X, X, metric, params, options, out, PDIST)
    if result is None:
        return compute(make_call(metric, params, options, PDIST), Condensed(), X, out=out)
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
    options = dtype, method, device, n_jobs, working_memory, progress
    Y = X if Y is None else Y
    if ensure_all_finite is True:
        result = fast_path.matrix(X, Y, metric, params, options, out, PAIRWISE)
        if result is not None:
            return result
    call = make_call(metric, params, options, PAIRWISE, ensure_all_finite)
    return compute(call, Matrix(), *((X,) if Y is X else (X, Y)), out=out)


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
    X : array-like, sparse matrix or DataFrame of shape (..., n, n_features)
        The first rows. Leading axes are a batch, and broadcast against those of ``Y``.
    Y : array-like, sparse matrix or DataFrame of shape (..., n, n_features)
        Their partners.
    {metric}
    {options}
    {params}

    Returns
    -------
    array of shape (..., n)
        The distances.

    Examples
    --------
    >>> from skdist import paired_distances
    >>> paired_distances([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([5., 1.])
    """
    options = dtype, method, device, n_jobs, working_memory, progress
    result = fast_path.paired(X, Y, metric, params, options)
    if result is not None:
        return result
    call = make_call(metric, params, options, BATCHED_PAIRWISE)
    refuse_precomputed(find_spec(metric))
    if Y is None:
        raise TypeError("Y must hold a partner for each row of X, got None.")
    return compute(call, Paired(), X, Y)
