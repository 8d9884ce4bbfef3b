"""The public functions that return every distance which they compute."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.cpu import fast_path
from skdist._core.problem import BATCHED_PAIRWISE, CDIST, PAIRWISE, PDIST, Style
from skdist._core.requests import Condensed, Matrix, Paired, Request
from skdist._inputs.types import ArrayInput
from skdist._metrics import MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions

_PAIRED = Paired()


def _on_general_path(
    request: Request,
    inputs: tuple[ArrayInput, ...],
    metric: MetricArgument,
    params: Params,
    options: RawOptions,
    style: Style,
    out: ArrayInput | None = None,
    ensure_all_finite: bool | str = True,
) -> Any:
    """Validate a call and run it on an engine, which is imported only now that it is needed."""
    from skdist._ops.entry import compute, make_call

    call = make_call(metric, params, options, style, ensure_all_finite)
    return compute(call, request, *inputs, out=out)


@with_shared_docs
def cdist(
    XA: ArrayInput,
    XB: ArrayInput,
    metric: MetricArgument = "euclidean",
    *,
    out: ArrayInput | None = None,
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
    if result is not None:
        return result
    raw_options = RawOptions._make(options)
    return _on_general_path(Matrix(), (XA, XB), metric, params, raw_options, CDIST, out)


@with_shared_docs
def pdist(
    X: ArrayInput,
    metric: MetricArgument = "euclidean",
    *,
    out: ArrayInput | None = None,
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
    if result is not None:
        return result
    raw_options = RawOptions._make(options)
    return _on_general_path(Condensed(), (X,), metric, params, raw_options, PDIST, out)


@with_shared_docs
def pairwise_distances(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    metric: MetricArgument = "euclidean",
    *,
    ensure_all_finite: bool | str = True,
    out: ArrayInput | None = None,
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
    allows missing values. A result that holds NaN comes with a warning.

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
    if Y is None:
        Y = X
    if ensure_all_finite is True:
        result = fast_path.matrix(X, Y, metric, params, options, out, PAIRWISE)
        if result is not None:
            return result
    inputs = (X,) if Y is X else (X, Y)
    raw_options = RawOptions._make(options)
    return _on_general_path(
        Matrix(), inputs, metric, params, raw_options, PAIRWISE, out, ensure_all_finite
    )


@with_shared_docs
def paired_distances(
    X: ArrayInput,
    Y: ArrayInput,
    *,
    metric: MetricArgument = "euclidean",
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
        The second rows, one for each row of ``X``.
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
    result = fast_path.run(_PAIRED, (X, Y), metric, params, options, sklearn=True)
    if result is not None:
        return result
    from skdist._core.validation import refuse_precomputed

    refuse_precomputed(find_spec(metric))
    if Y is None:
        raise TypeError("Y must hold a partner for each row of X, got None.")
    raw_options = RawOptions._make(options)
    return _on_general_path(_PAIRED, (X, Y), metric, params, raw_options, BATCHED_PAIRWISE)
