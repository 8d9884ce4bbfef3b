"""The public functions that reduce the distance matrix without ever holding it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from skdist._core.histogram import check_edges
from skdist._core.problem import BATCHED_PAIRWISE, Style
from skdist._core.requests import Result
from skdist._inputs.types import ArrayInput
from skdist._metrics import MetricArgument
from skdist._ops import silhouette
from skdist._ops.entry import make_call
from skdist._ops.histogram import histogram, weights_by_name
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.tensors import as_constant, is_tensor, on_arrays
from skdist._ops.reduce import Reduce
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions, check_flag
from skdist_kernels.folds import FoldRule

_HISTOGRAM_STYLE = Style(names=("X", "Y"), sklearn=False, batched=True)


@with_shared_docs
def pairwise_reduce(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    reduce: str = "sum",
    *,
    metric: MetricArgument = "euclidean",
    transform: Callable[[Any], Any] | None = None,
    weights: ArrayInput | None = None,
    offsets: ArrayInput | None = None,
    exclude_self: bool = False,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Result:
    """Reduce each row of ``transform(pairwise_distances(X, Y))``, without holding that matrix.

    On tensors the result is differentiable with respect to ``X``, ``Y``, ``weights`` and
    ``offsets``. The gradient of a minimum or a maximum goes to the first column that attains it.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (..., n, n_features)
        The rows that get a result. Leading axes are a batch, and broadcast against those of ``Y``.
    Y : array-like, sparse matrix or DataFrame of shape (..., m, n_features), default=None
        The rows that are reduced over. None means ``X`` again.
    reduce : {"sum", "mean", "min", "max", "logsumexp"}, default="sum"
        How the values of a row are combined.
    {metric}
    transform : callable, default=None
        A function of one distance, made of arithmetic and NumPy's functions. It is called once,
        on a placeholder, as a :class:`Metric`'s are. A tensor with one value and no gradient counts
        as a number in it.
    weights : array-like of shape (m,), (m, c) or (..., m, c), default=None
        They make a sum the matrix product with them, and a mean its weighted form. Leading axes
        broadcast against the batch, and give each item its own. Two axes always mean (m, c).
    offsets : array-like of shape (m,) or (..., m), default=None
        Added to the transformed values under ``"min"``, ``"max"`` and ``"logsumexp"``. Leading
        axes broadcast against the batch.
    exclude_self : bool, default=False
        With ``Y=None``, whether each row leaves itself out.
    {options}
    {params}

    Returns
    -------
    array of shape (..., n), or (..., n, c) for weights with c columns
        The results, as the same kind of array as the input.

    Examples
    --------
    >>> import numpy as np
    >>> from skdist import pairwise_reduce
    >>> pairwise_reduce([[0], [1], [5]])
    array([6., 5., 9.])
    >>> pairwise_reduce([[0]], [[1], [2]], transform=lambda d: np.exp(-d), weights=[1, 10]).round(3)
    array([1.721])
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    if isinstance(Y, str):
        raise TypeError(f"Y must hold rows or be None, got {Y!r}. Pass reduce={Y!r}.")
    if check_flag("exclude_self", exclude_self) and Y is not None:
        raise ValueError(
            "exclude_self leaves out the diagonal of X with itself, so Y must be None."
        )
    call = make_call(metric, params, options, BATCHED_PAIRWISE)
    vector = offsets if weights is None else weights
    inputs = (X, None if Y is X else Y, vector)
    is_on_tensors = any(map(is_tensor, inputs))
    operation = untraced(Reduce.of, call, reduce, transform, bool(exclude_self), is_on_tensors)
    _check_vector_kind(operation.rule, weights, offsets)

    result: Result
    if is_on_tensors and operation.has_gradient:
        from skdist._ops.pytorch import autograd as torch_autograd

        result = untraced(torch_autograd.forward, operation, inputs)
        if operation.returns_columns:
            result, _columns = result
    else:
        result = on_arrays(operation.forward, **dict(zip(operation.input_names, inputs)))
    keeps_axis_of_outputs = np.ndim(weights) >= 2  # type: ignore[arg-type]
    return result if keeps_axis_of_outputs else result[..., 0]


def _check_vector_kind(
    rule: FoldRule, weights: ArrayInput | None, offsets: ArrayInput | None
) -> None:
    """Raise if a reduction is given weights or offsets that it does not take."""
    if weights is not None and not rule.takes_weights:
        advice = " It takes offsets, which are added." if rule.takes_offsets else ""
        raise ValueError(f"reduce={rule.name!r} takes no weights.{advice}")
    if offsets is not None and not rule.takes_offsets:
        advice = " It takes weights, which multiply." if rule.takes_weights else ""
        raise ValueError(f"reduce={rule.name!r} takes no offsets.{advice}")


@with_shared_docs
def pairwise_histogram(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    *,
    bins: ArrayInput,
    weights: ArrayInput | tuple[ArrayInput | None, ArrayInput | None] | None = None,
    metric: MetricArgument = "euclidean",
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Result:
    """Count the distances in each bin, without holding them.

    The result is exactly ``np.histogram(D, bins)[0]``, where ``D`` is :func:`cdist` with
    ``method="direct"``, or :func:`pdist` if ``Y`` is None. So NaN is in no bin, and all items of
    a batch are counted together.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (..., n, n_features)
        The first rows.
    Y : array-like, sparse matrix or DataFrame of shape (..., m, n_features), default=None
        The second rows. With None, each pair of different rows of ``X`` counts once.
    bins : array-like of shape (n_bins + 1,)
        Increasing edges. A bin holds its lower edge, and the last holds its upper edge too.
    weights : array-like of shape (..., n), or a pair of such arrays, default=None
        One finite number for each row. With ``Y`` it is a pair, for the rows of ``X`` and of ``Y``,
        in which None stands for ones. Two rows then count as the product of their numbers. Leading
        axes give each batch item its own.
    {metric}
    {options}
    {params}

    Returns
    -------
    array of shape (n_bins,)
        The counts, as the same kind of array as the input. They are int64, or with ``weights``
        float64.

    Examples
    --------
    >>> from skdist import pairwise_histogram
    >>> pairwise_histogram([[0], [1], [5]], bins=[0, 2, 5])
    array([1, 2])
    >>> pairwise_histogram([[0], [1], [5]], bins=[0, 2, 5], weights=[1, 2, 10])
    array([ 2., 30.])
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    # A guarded form could round a distance across the edge of a bin.
    call = make_call(metric, params, options, _HISTOGRAM_STYLE).with_options(method="direct")
    edges = check_edges(as_constant(bins, "bins"))
    operands = {"X": X} if Y is None else {"X": X, "Y": Y}
    named_weights = weights_by_name(weights, has_y=Y is not None)
    count = partial(histogram, call, edges, list(named_weights))
    return on_arrays(count, **operands, **named_weights)


@with_shared_docs
def silhouette_samples(
    X: ArrayInput,
    labels: ArrayInput,
    *,
    metric: MetricArgument = "euclidean",
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Result:
    """Compute the silhouette of each row, as scikit-learn's function does.

    It is (b − a) / max(a, b), where a is the row's mean distance to the rest of its cluster, and b
    that to the nearest other cluster. A row that is alone in its cluster gets 0.

    Parameters
    ----------
    {labelled}
    {metric}
    {options}
    {params}

    Returns
    -------
    array of shape (n,) or (n_labelings, n)
        The silhouettes, as the same kind of array as ``X``.

    Examples
    --------
    >>> from skdist import silhouette_samples
    >>> silhouette_samples([[0], [1], [4]], ["a", "a", "b"]).round(2)
    array([0.75, 0.67, 0.  ])
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    call = make_call(metric, params, options)
    return on_arrays(partial(silhouette.samples, call), X=X, labels=labels)


@with_shared_docs
def silhouette_score(
    X: ArrayInput,
    labels: ArrayInput,
    *,
    metric: MetricArgument = "euclidean",
    sample_size: int | None = None,
    random_state: int | np.random.RandomState | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Result:
    """Compute the mean of :func:`silhouette_samples`, as scikit-learn's function does.

    Parameters
    ----------
    {labelled}
    {metric}
    sample_size : int, default=None
        If given, only so many random rows are used. They are those that scikit-learn would pick.
    random_state : int or RandomState, default=None
        The seed for that choice.
    {options}
    {params}

    Returns
    -------
    float, or ndarray of shape (n_labelings,)
        The score. It is computed at once, also for a Dask array.

    Examples
    --------
    >>> from skdist import silhouette_score
    >>> silhouette_score([[0], [1], [4], [5]], [[0, 0, 1, 1], [0, 1, 0, 1]]).round(2)
    array([ 0.75, -0.38])
    """
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    call = make_call(metric, params, options)
    score = partial(silhouette.score, call, sample_size, random_state)
    return on_arrays(score, X=X, labels=labels)
