"""The minimum spanning tree, which never holds the matrix."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from skdist._core.problem import Call
from skdist._core.results import as_graph
from skdist._core.validation import make_problem
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.types import ArrayInput, SparseMatrix
from skdist._metrics import MetricArgument
from skdist._ops.entry import make_call
from skdist._ops.pytorch.tensors import on_arrays
from skdist._ops.spanning import refuse_condensed, spanning_tree
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions, check_count


def _tree_as_graph(call: Call, min_samples: int, X: ArrayInput) -> SparseMatrix:
    """Check the rows, and return the edges of their tree as a CSR matrix."""
    refuse_condensed(X, call.metric)
    problem = make_problem(call, X)
    n_rows = problem.n_rows
    if min_samples > n_rows:
        raise ValueError(f"min_samples={min_samples} is too large: X has only {n_rows} rows.")
    tree, _ = spanning_tree(problem, min_samples, min_samples)

    # The edges come in the order of their pairs of indices, which is the order of CSR.
    rows, columns = tree.ends
    edges_per_row = np.bincount(rows, minlength=n_rows)
    starts = np.concatenate([[0], edges_per_row.cumsum()])
    return as_graph(tree.weights, columns, starts, n_rows)


@with_shared_docs
def minimum_spanning_tree(
    X: ArrayInput,
    *,
    metric: MetricArgument = "euclidean",
    min_samples: int = 1,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> SparseMatrix:
    """Join all rows by the edges of the lowest total distance, in memory proportional to the rows.

    The tree is that of the ``method="direct"`` matrix, with a tie going to the lower pair of
    indices. The metric must be symmetric. A pair whose distance is NaN is no edge, and ValueError
    is raised if the tree cannot do without such pairs.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The rows.
    {metric}
    min_samples : int, default=1
        Above 1, an edge weighs HDBSCAN's mutual reachability distance: the largest of its length
        and the core distances of its ends. A row's core distance is that to its
        ``min_samples``-th nearest row, where the row itself counts, as in scikit-learn.
    {options}
    {params}

    Returns
    -------
    CSR matrix of shape (n, n)
        The n - 1 edges, each above the diagonal. A weight of 0 is stored explicitly.

    Examples
    --------
    >>> from skdist import minimum_spanning_tree
    >>> minimum_spanning_tree([[0], [7], [1], [3]]).toarray()
    array([[0., 0., 1., 0.],
           [0., 0., 0., 4.],
           [0., 0., 0., 2.],
           [0., 0., 0., 0.]])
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
    min_samples = check_count("min_samples", min_samples)
    refuse_dask("minimum_spanning_tree", "", X=X)
    return on_arrays(partial(_tree_as_graph, call, min_samples), X=X)
