"""The request behind the silhouette: each row's sum of distances to each cluster, and its score."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from skdist._core.problem import Problem
from skdist._core.requests import Reduction, Run, refuse_sparse_graph
from skdist._inputs.sparse import SparseOperand
from skdist._metrics import PRECOMPUTED
from skdist._utils.options import FLOAT64

if TYPE_CHECKING:
    from skdist._inputs.types import Array, SparseMatrix


def _zeros_are_duplicates(matrix: SparseMatrix) -> bool:
    """Whether the rows that are at 0 from any one row of a CSR matrix are at 0 from each other.

    That holds if the zeros of a distance matrix stand for equal rows. It fails at the first row of
    nearly any graph of neighbours, because some of that row's non-neighbours are neighbours.
    """
    n_rows = matrix.shape[0]
    n_stored = np.diff(matrix.indptr)
    # A row that lacks just one entry is taken to lack that of the diagonal.
    is_unchecked = n_stored < n_rows - 1
    for row in np.flatnonzero(is_unchecked):
        if not is_unchecked[row]:
            continue
        at_zero = np.flatnonzero(matrix[[row]].toarray() == 0)
        if matrix[at_zero][:, at_zero].count_nonzero():
            return False
        # Those that lack no further entry have the same zeros, and need no check of their own.
        is_unchecked[at_zero[n_stored[at_zero] >= n_rows - len(at_zero)]] = False
    return True


def check_not_a_graph(problem: Problem) -> None:
    """Raise TypeError for sparse precomputed distances whose absent entries cannot be true zeros.

    scikit-learn takes a whole distance matrix in a sparse format, so that stays allowed.
    """
    is_sparse_matrix = problem.spec is PRECOMPUTED and isinstance(problem.x, SparseOperand)
    if is_sparse_matrix and not _zeros_are_duplicates(problem.x.data):
        refuse_sparse_graph(problem)


def _number_clusters(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cluster of each row, counted from 0, and the size of each cluster."""
    try:
        _, clusters, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    except TypeError:
        kinds = ", ".join(sorted({type(label).__name__ for label in labels}))
        raise TypeError(f"labels must be all numbers or all strings, got {kinds}.") from None
    if not 1 < len(sizes) < len(labels):
        raise ValueError(
            f"Number of labels is {len(sizes)}. Valid values are 2 to n_samples - 1 (inclusive)."
        )
    return clusters, sizes


@dataclass(frozen=True, eq=False)
class Silhouette(Reduction):
    """The silhouette of each row under each labeling. The result has shape (rows, labelings).

    The clusters of all labelings are numbered in one sequence, so that one pass sums them all.

    Attributes
    ----------
    row_labels, column_labels : int64 ndarrays of shape (labelings, rows or columns)
        The cluster of each row and of each column. They differ only for a block on Dask.
    cluster_sizes : ndarray of shape (clusters,)
        The number of rows in each cluster.
    clusters_by_labeling : tuple of slice
        The clusters of each labeling.
    dtype : dtype
        The dtype of the scores.
    skip_self : bool
        Whether row i leaves out column i.
    is_partial : bool
        Whether the result is the float64 sums of distances, of shape (rows, clusters).
    """

    # A task on Dask sees too little of a sparse matrix to tell that it is no graph.
    refuses_sparse_graph: ClassVar[bool] = True

    row_labels: Array
    column_labels: Array
    cluster_sizes: Array
    clusters_by_labeling: tuple[slice, ...]
    dtype: np.dtype
    skip_self: bool = True
    is_partial: bool = False

    @classmethod
    def of(cls, labelings: np.ndarray, dtype: np.dtype) -> Silhouette:
        """Return the request for ``labelings`` of shape (labelings, rows), of any sortable type."""
        clusters = np.empty(labelings.shape, np.int64)
        clusters_by_labeling = []
        all_sizes = []
        n_clusters = 0
        for index, labels in enumerate(labelings):
            own_clusters, sizes = _number_clusters(labels)
            clusters[index] = own_clusters + n_clusters
            clusters_by_labeling.append(slice(n_clusters, n_clusters + len(sizes)))
            all_sizes.append(sizes)
            n_clusters += len(sizes)
        return cls(
            row_labels=clusters,
            column_labels=clusters,
            cluster_sizes=np.concatenate(all_sizes),
            clusters_by_labeling=tuple(clusters_by_labeling),
            dtype=dtype,
        )

    @property
    def n_clusters(self) -> int:
        """The number of clusters in all labelings together."""
        return len(self.cluster_sizes)

    @property
    def n_labelings(self) -> int:
        return len(self.clusters_by_labeling)

    def check(self, problem: Problem) -> None:
        """Accept any problem. ``check_not_a_graph`` must see the rows before they are sampled."""

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return problem.n_rows, self.n_clusters if self.is_partial else self.n_labelings

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return (FLOAT64 if self.is_partial else self.dtype,)

    def distances_in(self, result: Array) -> Array:
        return result

    def from_sums(self, sums: Array, rows: slice) -> Array:
        """Return the result for some rows, given their sums of shape (rows, clusters).

        The sums must be on the same device as the request's arrays.
        """
        if self.is_partial:
            return sums
        own_clusters = self.row_labels[:, rows].transpose()
        own_sizes = self.cluster_sizes[own_clusters]
        with np.errstate(all="ignore"):
            own_means = np.take_along_axis(sums, own_clusters, axis=1) / (own_sizes - 1)

            other_means = sums / self.cluster_sizes
            np.put_along_axis(other_means, own_clusters, np.inf, axis=1)
            nearest = [other_means[:, own].min(axis=1) for own in self.clusters_by_labeling]
            nearest_means = np.stack(nearest, axis=1)

            scores = (nearest_means - own_means) / np.maximum(own_means, nearest_means)
            # By convention a row that is alone in its cluster scores 0, and so does 0 / 0.
            scores_zero = (own_sizes == 1) | (own_means == nearest_means)
            return np.where(scores_zero, 0, scores).astype(self.dtype)

    def for_block(self, rows: slice, columns: slice) -> Silhouette:
        return replace(
            self, row_labels=self.row_labels[:, rows], column_labels=self.column_labels[:, columns]
        )

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> np.ndarray:
        return run(replace(self, skip_self=is_diagonal, is_partial=True))

    def merge(self, *parts: np.ndarray) -> np.ndarray:
        return np.sum(parts, axis=0)

    def finish(self, merged: np.ndarray) -> np.ndarray:
        return self.from_sums(merged, slice(None))
