"""The public function of hierarchical clustering."""

from __future__ import annotations

import numbers
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.cluster import hierarchy

from skdist._core.problem import Call
from skdist._inputs.arrays import as_array, as_real
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import gpu_index, on_host
from skdist._inputs.operand import Operand
from skdist._inputs.types import ArrayInput
from skdist._linkage.matrix import count_entries, count_rows
from skdist._linkage.methods import (
    LINKAGE,
    METHODS,
    check_metric,
    condensed_distances,
    link_matrix,
    link_rows,
    new_matrix_for,
    problem_to_link,
    refuse_work_on_distances,
)
from skdist._metrics import PRECOMPUTED, MetricArgument, find_spec
from skdist._ops.entry import make_call
from skdist._ops.pytorch.tensors import call_on_array
from skdist._utils.chunking import UNBATCHED
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import FLOAT64, RawOptions, check_choice, check_flag
from skdist._utils.reporting import warn

_SQUARE_SAMPLE_ROWS = 100
"""So many rows and columns of a square input show whether it is a matrix of distances."""


def _is_condensed(y: ArrayInput) -> bool:
    """Say whether the input is one row of numbers. Rows that are strings or arrays are not."""
    if isinstance(y, list | tuple):
        return not y or isinstance(y[0], numbers.Real)
    if len(getattr(y, "shape", ())) != 1 or sparse.issparse(y):
        return False
    if gpu_index(y) is not None:
        return True
    values = np.asarray(y)
    return values.dtype.kind in "biufc" or _is_condensed(values[:1].tolist())


def _warn_of_square_matrix(rows: Operand) -> None:
    """Warn if the rows are most likely a matrix of distances that was not condensed."""
    if rows.n_rows != rows.n_features or rows.dtype.kind not in "iuf":
        return
    corner = slice(0, min(rows.n_rows, _SQUARE_SAMPLE_ROWS))
    block = rows.read(UNBATCHED, corner)[0][:, corner]
    if (block >= 0).all() and np.allclose(block.diagonal(), 0) and np.allclose(block, block.T):
        warn(
            "y looks like an uncondensed distance matrix, but is taken as rows of features. To "
            "cluster by its entries, pass scipy.spatial.distance.squareform(y).",
            hierarchy.ClusterWarning,
        )


def _link_condensed(call: Call, method: str, optimal_ordering: bool, y: ArrayInput) -> np.ndarray:
    given = as_real(as_array(y if gpu_index(y) is None else on_host(y), "y"), "y")
    n_rows = count_rows(len(given))
    if n_rows < 2 or count_entries(n_rows) != len(given):
        raise ValueError(
            f"y has {len(given)} values, but a condensed matrix has n * (n - 1) / 2 for n >= 2 "
            "rows. If y is one feature, pass np.reshape(y, (-1, 1))."
        )
    refuse_work_on_distances(call)
    options = call.options
    distances = new_matrix_for(method, n_rows, options.dtype or FLOAT64)
    with np.errstate(over="ignore", under="ignore"):
        distances[:] = given
    if np.ma.is_masked(given):
        distances[np.ma.getmaskarray(given)] = np.nan
    Z = link_matrix(distances, method, options.n_jobs, options.progress)
    del distances
    Z[:, :2].sort(axis=1)
    return hierarchy.optimal_leaf_ordering(Z, given) if optimal_ordering else Z


def _link(call: Call, method: str, optimal_ordering: bool, y: ArrayInput) -> np.ndarray:
    if _is_condensed(y):
        return _link_condensed(call, method, optimal_ordering, y)
    if find_spec(call.metric) is PRECOMPUTED:
        raise ValueError(
            "linkage takes precomputed distances as a condensed matrix. Pass "
            "scipy.spatial.distance.squareform(y)."
        )
    check_metric(method, call.metric, call.params)
    problem = problem_to_link(call, y)
    _warn_of_square_matrix(problem.x)
    if optimal_ordering:
        distances = condensed_distances(problem, method)
        matrix_call = replace(call, params={}).with_options(device="cpu")
        return _link_condensed(matrix_call, method, optimal_ordering, distances)
    Z = link_rows(problem, method)
    Z[:, :2].sort(axis=1)
    return Z


@with_shared_docs
def linkage(
    y: ArrayInput,
    method: str = "single",
    metric: MetricArgument = "euclidean",
    optimal_ordering: bool = False,
    *,
    dtype: DTypeLike | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: object,
) -> np.ndarray:
    """Cluster rows hierarchically, in the place of ``scipy.cluster.hierarchy.linkage``.

    Single linkage, Ward, and average linkage under cosine, correlation and sqeuclidean take memory
    proportional to the rows. The other methods hold the condensed matrix.

    Parameters
    ----------
    y : array-like, sparse matrix or DataFrame of shape (n, n_features), or (n * (n - 1) // 2,)
        The rows, or the condensed matrix of their distances.
    method : str, default="single"
        The distance between two clusters, as SciPy defines it: "single", "complete", "average",
        "weighted", "ward", "centroid" or "median". The last three need the euclidean metric.
    {metric}
        As in SciPy, it plays no part if ``y`` is a condensed matrix.
    optimal_ordering : bool, default=False
        Whether SciPy is to flip the branches so that neighbouring leaves are as near as can be.
        That is slow, and needs the matrix under every method.
    dtype : {np.float32, np.float64}, default=None
        The dtype of the arithmetic, and of the matrix if there is one. None means float64.
    {resources}
    {params}

    Returns
    -------
    float64 ndarray of shape (n - 1, 4)
        SciPy's linkage matrix, on the host. Row i has the two clusters that form cluster n + i,
        their distance, and the number of rows in both. The clusters below n are the rows of ``y``.

    Examples
    --------
    >>> from skdist import linkage
    >>> linkage([[0], [7], [1]], "complete")
    array([[0., 2., 1., 2.],
           [1., 3., 7., 3.]])
    """
    check_choice("method", method, METHODS)
    is_ordered = check_flag("optimal_ordering", optimal_ordering)
    options = RawOptions(
        dtype=FLOAT64 if dtype is None else dtype,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    call = make_call(metric, params, options, LINKAGE)
    refuse_dask("linkage", "", y=y)
    return call_on_array(partial(_link, call, method, is_ordered), y)
