"""The functions of ``sklearn.metrics.pairwise``, with its signatures, on skdist's engine.

They take every kind of input that :func:`skdist.pairwise_distances` takes, and give the same kind.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from skdist._chunked import pairwise_distances_chunked
from skdist._core.validation import make_problem
from skdist._inputs.types import ArrayInput
from skdist._matrices import paired_distances, pairwise_distances
from skdist._metrics import MetricArgument
from skdist._metrics.similarities import SIMILARITIES, Similarity
from skdist._neighbors import pairwise_distances_argmin, pairwise_distances_argmin_min
from skdist._ops.entry import make_call
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions, check_flag, is_instance

__all__ = [
    "additive_chi2_kernel",
    "chi2_kernel",
    "cosine_distances",
    "cosine_similarity",
    "euclidean_distances",
    "haversine_distances",
    "laplacian_kernel",
    "linear_kernel",
    "manhattan_distances",
    "nan_euclidean_distances",
    "paired_cosine_distances",
    "paired_distances",
    "paired_euclidean_distances",
    "paired_manhattan_distances",
    "pairwise_distances",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "pairwise_distances_chunked",
    "pairwise_kernels",
    "polynomial_kernel",
    "rbf_kernel",
    "sigmoid_kernel",
]

_DEFAULT_OPTIONS = RawOptions(
    dtype=None, method="auto", device="auto", n_jobs=None, working_memory=None, progress=False
)


@with_shared_docs
def euclidean_distances(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    *,
    Y_norm_squared: ArrayInput | None = None,
    squared: bool = False,
    X_norm_squared: ArrayInput | None = None,
) -> Any:
    """Compute ‖x − y‖ for each pair of rows.

    Parameters
    ----------
    {X and Y}
    Y_norm_squared : array-like of m numbers, default=None
        Accepted for compatibility with scikit-learn. Only its shape is checked.
    squared : bool, default=False
        Whether to leave out the square root.
    X_norm_squared : array-like of n numbers, default=None
        Accepted for compatibility with scikit-learn. Only its shape is checked.

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import euclidean_distances
    >>> euclidean_distances([[1.7e9, 0]], [[1.7e9 + 3, 4]])
    array([[5.]])
    """
    norms = {"X_norm_squared": X_norm_squared, "Y_norm_squared": Y_norm_squared}
    given: dict[str, Any] = {name: value for name, value in norms.items() if value is not None}
    metric = "sqeuclidean" if check_flag("squared", squared) else "euclidean"
    return pairwise_distances(X, Y, metric, **given)


@with_shared_docs
def manhattan_distances(X: ArrayInput, Y: ArrayInput | None = None) -> Any:
    """Compute Σ abs(x − y) for each pair of rows.

    Parameters
    ----------
    {X and Y}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import manhattan_distances
    >>> manhattan_distances([[0, 0]], [[3, 4]])
    array([[7.]])
    """
    return pairwise_distances(X, Y, "cityblock")


@with_shared_docs
def cosine_distances(X: ArrayInput, Y: ArrayInput | None = None) -> Any:
    """Compute 1 − x·y / (‖x‖ ‖y‖) for each pair of rows, accurately even at small angles.

    Parameters
    ----------
    {X and Y}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import cosine_distances
    >>> cosine_distances([[1, 0]], [[2, 0], [0, 3]])
    array([[0., 1.]])
    """
    return pairwise_distances(X, Y, "cosine")


@with_shared_docs
def haversine_distances(X: ArrayInput, Y: ArrayInput | None = None) -> Any:
    """Compute the great-circle angle for each pair of (latitude, longitude) rows, in radians.

    Parameters
    ----------
    {X and Y}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import haversine_distances
    >>> haversine_distances([[0, 0]], [[0, 1]]).round(9)
    array([[1.]])
    """
    return pairwise_distances(X, Y, "haversine")


@with_shared_docs
def nan_euclidean_distances(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    *,
    squared: bool = False,
    missing_values: float = math.nan,
    copy: bool = True,
) -> Any:
    """Compute the euclidean distance over the features that both rows have, scaled up to all.

    Parameters
    ----------
    {X and Y}
    squared : bool, default=False
        Whether to leave out the square root.
    missing_values : float, default=np.nan
        The value that marks a missing one.
    copy : bool, default=True
        Accepted for compatibility with scikit-learn. The input is never changed.

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import nan_euclidean_distances
    >>> nan_euclidean_distances([[0, float("nan")]], [[3, 4]], squared=True)
    array([[18.]])
    """
    check_flag("copy", copy)
    return pairwise_distances(X, Y, "nan_euclidean", squared=squared, missing_values=missing_values)


@with_shared_docs
def paired_euclidean_distances(X: ArrayInput, Y: ArrayInput) -> Any:
    """Compute ‖x − y‖ for each row of ``X`` and the same row of ``Y``.

    Parameters
    ----------
    {paired rows}

    {paired values}

    Examples
    --------
    >>> from skdist.pairwise import paired_euclidean_distances
    >>> paired_euclidean_distances([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([5., 1.])
    """
    return paired_distances(X, Y, metric="euclidean")


@with_shared_docs
def paired_manhattan_distances(X: ArrayInput, Y: ArrayInput) -> Any:
    """Compute Σ abs(x − y) for each row of ``X`` and the same row of ``Y``.

    Parameters
    ----------
    {paired rows}

    {paired values}

    Examples
    --------
    >>> from skdist.pairwise import paired_manhattan_distances
    >>> paired_manhattan_distances([[0, 0], [1, 1]], [[3, 4], [1, 2]])
    array([7., 1.])
    """
    return paired_distances(X, Y, metric="cityblock")


@with_shared_docs
def paired_cosine_distances(X: ArrayInput, Y: ArrayInput) -> Any:
    """Compute 1 − x·y / (‖x‖ ‖y‖) for each row of ``X`` and the same row of ``Y``.

    A zero row is at 1 from any non-zero row, where scikit-learn gives 0.5.

    Parameters
    ----------
    {paired rows}

    {paired values}

    Examples
    --------
    >>> from skdist.pairwise import paired_cosine_distances
    >>> paired_cosine_distances([[1, 0], [1, 0]], [[2, 0], [0, 3]])
    array([0., 1.])
    """
    return paired_distances(X, Y, metric="cosine")


def _is_sparse(value: object) -> bool:
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def _inner_products(name: str, X: ArrayInput, Y: ArrayInput | None, dense_output: bool) -> Any:
    """Return the "linear" or the "cosine" kernel, whose result can be sparse if its inputs are."""
    dense_output = check_flag("dense_output", dense_output)
    if not dense_output and _is_sparse(X) and (Y is None or _is_sparse(Y)):
        from skdist._ops.sparse_products import sparse_products  # It imports SciPy.

        call = make_call(Similarity(name), {}, _DEFAULT_OPTIONS)
        return sparse_products(make_problem(call, X, Y), normalizes=name == "cosine")
    return pairwise_distances(X, Y, Similarity(name))


@with_shared_docs
def linear_kernel(X: ArrayInput, Y: ArrayInput | None = None, dense_output: bool = True) -> Any:
    """Compute x·y for each pair of rows.

    Parameters
    ----------
    {X and Y}
    {dense_output}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import linear_kernel
    >>> linear_kernel([[1, 2]], [[3, 4]])
    array([[11.]])
    """
    return _inner_products("linear", X, Y, dense_output)


@with_shared_docs
def cosine_similarity(X: ArrayInput, Y: ArrayInput | None = None, dense_output: bool = True) -> Any:
    """Compute x·y / (‖x‖ ‖y‖) for each pair of rows. It lies in [−1, 1], and is 0 for a zero row.

    Parameters
    ----------
    {X and Y}
    {dense_output}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import cosine_similarity
    >>> cosine_similarity([[1, 0]], [[2, 0], [0, 3]])
    array([[1., 0.]])
    """
    return _inner_products("cosine", X, Y, dense_output)


@with_shared_docs
def polynomial_kernel(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    degree: float = 3,
    gamma: float | None = None,
    coef0: float = 1,
) -> Any:
    """Compute (gamma·x·y + coef0) to the power of ``degree``, for each pair of rows.

    Parameters
    ----------
    {X and Y}
    degree : float, default=3
        The power, which is at least 1.
    {gamma}
    coef0 : float, default=1
        The constant that is added to gamma·x·y.

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import polynomial_kernel
    >>> polynomial_kernel([[1, 2]], [[3, 4]], degree=2, gamma=1)
    array([[144.]])
    """
    return pairwise_kernels(X, Y, "polynomial", degree=degree, gamma=gamma, coef0=coef0)


@with_shared_docs
def sigmoid_kernel(
    X: ArrayInput, Y: ArrayInput | None = None, gamma: float | None = None, coef0: float = 1
) -> Any:
    """Compute tanh(gamma·x·y + coef0) for each pair of rows.

    Parameters
    ----------
    {X and Y}
    {gamma}
    coef0 : float, default=1
        The constant that is added to gamma·x·y.

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import sigmoid_kernel
    >>> sigmoid_kernel([[1, 0]], [[0, 1]]).round(3)
    array([[0.762]])
    """
    return pairwise_kernels(X, Y, "sigmoid", gamma=gamma, coef0=coef0)


@with_shared_docs
def rbf_kernel(X: ArrayInput, Y: ArrayInput | None = None, gamma: float | None = None) -> Any:
    """Compute exp(−gamma·‖x − y‖²) for each pair of rows, accurately at any offset.

    Parameters
    ----------
    {X and Y}
    {gamma}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import rbf_kernel
    >>> rbf_kernel([[1.7e9]], [[1.7e9], [1.7e9 + 1]]).round(3)
    array([[1.   , 0.368]])
    """
    return pairwise_kernels(X, Y, "rbf", gamma=gamma)


@with_shared_docs
def laplacian_kernel(X: ArrayInput, Y: ArrayInput | None = None, gamma: float | None = None) -> Any:
    """Compute exp(−gamma·Σ abs(x − y)) for each pair of rows.

    Parameters
    ----------
    {X and Y}
    {gamma}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import laplacian_kernel
    >>> laplacian_kernel([[0, 0]], [[1, 1]]).round(3)
    array([[0.368]])
    """
    return pairwise_kernels(X, Y, "laplacian", gamma=gamma)


@with_shared_docs
def additive_chi2_kernel(X: ArrayInput, Y: ArrayInput | None = None) -> Any:
    """Compute −Σ (x − y)² / (x + y) for each pair of non-negative rows.

    Parameters
    ----------
    {X and Y}

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import additive_chi2_kernel
    >>> additive_chi2_kernel([[1, 0, 0]], [[3, 2, 0]])
    array([[-3.]])
    """
    return pairwise_kernels(X, Y, "additive_chi2")


@with_shared_docs
def chi2_kernel(X: ArrayInput, Y: ArrayInput | None = None, gamma: float = 1.0) -> Any:
    """Compute exp(−gamma·Σ (x − y)² / (x + y)) for each pair of non-negative rows.

    Parameters
    ----------
    {X and Y}
    gamma : float, default=1.0
        The factor in the kernel's formula.

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import chi2_kernel
    >>> chi2_kernel([[1, 0]], [[3, 0]]).round(3)
    array([[0.368]])
    """
    return pairwise_kernels(X, Y, "chi2", gamma=gamma)


@with_shared_docs
def pairwise_kernels(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    metric: MetricArgument = "linear",
    *,
    filter_params: bool = False,
    n_jobs: int | None = None,
    **kwds: Any,
) -> Any:
    """Compute a kernel, given by its name, for each pair of rows.

    Parameters
    ----------
    {X and Y}
    metric : str, Metric or callable, default="linear"
        One of ``"additive_chi2"``, ``"chi2"``, ``"cosine"``, ``"laplacian"``, ``"linear"``,
        ``"poly"``, ``"polynomial"``, ``"rbf"``, ``"sigmoid"`` and ``"precomputed"``; a function of
        two rows; or a kernel of ``sklearn.gaussian_process``.
    filter_params : bool, default=False
        Whether to drop the keywords that a named kernel does not take.
    n_jobs : int, default=None
        Number of CPU threads, as in :func:`skdist.pairwise_distances`.
    **kwds
        The kernel's parameters, and the options of :func:`skdist.pairwise_distances`.

    {matrix}

    Examples
    --------
    >>> from skdist.pairwise import pairwise_kernels
    >>> pairwise_kernels([[1, 2]], [[3, 4]], "poly", degree=2, gamma=1, dtype="float32")
    array([[144.]], dtype=float32)
    """
    check_flag("filter_params", filter_params)
    if callable(metric) and is_instance(metric, "sklearn.gaussian_process.kernels", "Kernel"):
        kernel: Callable[..., Any] = metric
        return kernel(X, Y, **kwds)
    if not isinstance(metric, str):
        return pairwise_distances(X, Y, metric, n_jobs=n_jobs, **kwds)
    if metric == "precomputed":
        from sklearn.metrics.pairwise import check_pairwise_arrays

        # Unlike distances, the values of a kernel may be negative.
        matrix, _ = check_pairwise_arrays(X, Y, precomputed=True, copy=True)
        return matrix
    if metric not in SIMILARITIES:
        raise ValueError(
            f"Unknown kernel {metric!r}. metric must be a function, 'precomputed' or one of "
            f"{', '.join(sorted(SIMILARITIES))}."
        )
    if filter_params:
        kwds = {name: kwds[name] for name in SIMILARITIES[metric].parameters if name in kwds}
    if metric in ("linear", "cosine") and "dense_output" in kwds:
        return _inner_products(metric, X, Y, **kwds)
    return pairwise_distances(X, Y, Similarity(metric), n_jobs=n_jobs, **kwds)
