"""The estimator of hierarchical clustering."""

from __future__ import annotations

import heapq
import inspect
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn import cluster
from sklearn.base import ClusterMixin
from sklearn.neighbors import BallTree
from sklearn.utils.validation import check_memory

from skdist._core.problem import Call
from skdist._estimators.base import DistanceEstimator
from skdist._inputs.convert import check_finite, check_not_empty
from skdist._inputs.mixed import indexable_data
from skdist._inputs.operand import Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.types import ArrayInput
from skdist._linkage.merges import HEIGHT_COLUMN
from skdist._linkage.methods import (
    LINKAGE,
    check_metric,
    link_matrix,
    link_rows,
    new_matrix_for,
    problem_to_link,
    refuse_work_on_distances,
)
from skdist._metrics import PRECOMPUTED, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import FLOAT64, check_choice, check_count, check_flag, check_number

if TYPE_CHECKING:
    from joblib import Memory
    from sklearn.utils import Tags

_LINKAGES = ("ward", "complete", "average", "single")
_SHARED_WITH_SKLEARN = (
    "n_clusters",
    "metric",
    "memory",
    "connectivity",
    "compute_full_tree",
    "linkage",
    "distance_threshold",
    "compute_distances",
)
_FITTED_BY_SKLEARN = (
    "n_clusters_",
    "labels_",
    "n_leaves_",
    "n_connected_components_",
    "children_",
    "distances_",
)


def _gives_whole_matrix(metric: MetricArgument) -> bool:
    """Say whether the metric is a function of all the rows, as scikit-learn's estimator takes."""
    if not find_spec(metric).takes_any_rows:
        return False
    try:
        inspect.signature(metric).bind("X")  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def _upper_triangle(matrix: Operand, method: str, dtype: np.dtype | None) -> np.ndarray:
    """Return a square matrix in condensed form. As in scikit-learn, an entry may be negative."""
    distances = new_matrix_for(method, matrix.n_rows, dtype or FLOAT64)
    numbers = np.arange(matrix.n_rows)
    n_filled = 0
    for items, rows in matrix.blocks():
        entries = matrix.read(items, rows)[0][numbers > numbers[rows, None]]
        with np.errstate(over="ignore", under="ignore"):
            distances[n_filled : n_filled + len(entries)] = entries
        n_filled += len(entries)
    return distances


def _check_matrix(matrix: Operand, n_rows: int, call: Call) -> None:
    """Check a matrix of distances, and that no argument asks for any to be computed."""
    if isinstance(matrix, SparseOperand):
        raise TypeError(
            f"{matrix.name} is a sparse matrix of distances, whose absent entries would all count "
            "as 0. Pass a dense matrix."
        )
    if matrix.shape != (n_rows, n_rows):
        raise ValueError(
            f"Distance matrix should be square, got matrix of shape {matrix.shape}. It needs a "
            f"row and a column for each of the {n_rows} samples."
        )
    check_finite(matrix, FLOAT64, allow_nan=False, n_jobs=call.options.n_jobs)
    refuse_work_on_distances(call)


def _build_tree(call: Call, operand: Operand, method: str) -> np.ndarray:
    """Return the linkage matrix, with the two clusters of a merge in scikit-learn's order."""
    if find_spec(call.metric) is PRECOMPUTED:
        distances = _upper_triangle(operand, method, call.options.dtype)
        Z = link_matrix(distances, method, call.options.n_jobs, call.options.progress)
    else:
        Z = link_rows(problem_to_link(call, operand), method)
    # scikit-learn has a single linkage of its own for these metrics, which does not sort the two.
    if not (method == "single" and call.metric in BallTree.valid_metrics):
        Z[:, :2].sort(axis=1)
    return Z


def _cut_tree(children: np.ndarray, n_clusters: int) -> np.ndarray:
    """Undo the last merges, and return the cluster of each row.

    The clusters are numbered by their places in a heap of those that may be split, because that is
    how scikit-learn numbers them.
    """
    n_rows = len(children) + 1
    root = 2 * n_rows - 2
    n_kept = n_rows - n_clusters
    heap = [-root]
    for first, second in children[n_kept:][::-1].tolist():
        heapq.heappush(heap, -first)
        heapq.heappushpop(heap, -second)

    tops = np.arange(root + 1)
    tops[children[:n_kept]] = np.arange(n_rows, n_rows + n_kept)[:, None]
    # Each pass doubles the steps that a node has gone up, and no node is n_rows steps deep.
    for _ in range(n_rows.bit_length()):
        tops = tops[tops]
    numbers = np.empty(root + 1, np.intp)
    numbers[np.negative(heap)] = np.arange(n_clusters)
    return numbers[tops[:n_rows]]


@with_shared_docs
class AgglomerativeClustering(ClusterMixin, DistanceEstimator):
    """Merge the nearest clusters in turn, in the place of scikit-learn's estimator.

    The tree is that of :func:`linkage`, which needs no matrix for Ward, for single linkage, and for
    average linkage under cosine, correlation and sqeuclidean.

    Parameters
    ----------
    n_clusters : int or None, default=2
        Number of clusters to find. It must be None if ``distance_threshold`` is given.
    metric : str, Metric or callable, default="euclidean"
        The metric, which must be euclidean under Ward. A Python function that can be called with
        one argument gets all the rows and returns their matrix, as in scikit-learn. Any other
        function gets two rows.
    memory : str or joblib.Memory, default=None
        A cache for the tree, or the path of its folder.
    connectivity : array-like, sparse matrix or callable, default=None
        The pairs of rows that may be merged. If it is given, scikit-learn's estimator does the
        work, so that only its metrics can be used, and none of the options below.
    compute_full_tree : "auto" or bool, default="auto"
        Whether to go on merging beyond ``n_clusters``, as is always done without ``connectivity``.
    linkage : {"ward", "complete", "average", "single"}, default="ward"
        The distance between two clusters.
    distance_threshold : float, default=None
        Clusters at this distance or more are not merged.
    compute_distances : bool, default=False
        Whether to keep ``distances_`` even without a ``distance_threshold``.
    {metric_params}
    dtype : {np.float32, np.float64}, default=None
        The dtype of the arithmetic, and of the matrix if there is one. None means float64.
    {resources}

    Attributes
    ----------
    n_clusters_ : int
        The number of clusters that were found.
    labels_ : ndarray of shape (n_samples,)
        The cluster of each row.
    n_leaves_ : int
        The number of rows.
    n_connected_components_ : int
        The number of components of ``connectivity``, or 1.
    children_ : ndarray of shape (n_samples - 1, 2)
        Row i has the two clusters that form cluster ``n_samples + i``. The lower ones are rows.
    distances_ : ndarray of shape (n_samples - 1,)
        The distance of each merge, with ``distance_threshold`` or ``compute_distances``.
    {features}

    Examples
    --------
    >>> from skdist import AgglomerativeClustering
    >>> AgglomerativeClustering(2).fit_predict([[0], [1], [2], [8], [9]])
    array([0, 0, 0, 1, 1])
    """

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        metric: MetricArgument = "euclidean",
        memory: str | Memory | None = None,
        connectivity: ArrayInput | None = None,
        compute_full_tree: bool | str = "auto",
        linkage: str = "ward",
        distance_threshold: float | None = None,
        compute_distances: bool = False,
        metric_params: Params | None = None,
        dtype: DTypeLike | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.memory = memory
        self.connectivity = connectivity
        self.compute_full_tree = compute_full_tree
        self.linkage = linkage
        self.distance_threshold = distance_threshold
        self.compute_distances = compute_distances
        self.metric_params = metric_params
        self.dtype = dtype
        self.device = device
        self.n_jobs = n_jobs
        self.working_memory = working_memory
        self.progress = progress

    @with_shared_docs
    def fit(self, X: ArrayInput, y: object = None) -> Self:
        """Find the clusters. If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        {clustered_rows}

        Returns
        -------
        AgglomerativeClustering
            This estimator.
        """
        return self._fit_atomically(AgglomerativeClustering._learn, X)

    def _check_settings(self) -> None:
        check_choice("linkage", self.linkage, _LINKAGES)
        check_flag("compute_distances", self.compute_distances)
        if not (isinstance(self.compute_full_tree, str) and self.compute_full_tree == "auto"):
            check_flag("compute_full_tree", self.compute_full_tree)
        if (self.n_clusters is None) == (self.distance_threshold is None):
            raise ValueError(
                "Exactly one of n_clusters and distance_threshold must be None, got "
                f"{self.n_clusters!r} and {self.distance_threshold!r}."
            )
        if self.distance_threshold is None:
            check_count("n_clusters", self.n_clusters)
            return
        check_number("distance_threshold", self.distance_threshold)
        if not self.compute_full_tree:
            raise ValueError("compute_full_tree must be True if there is a distance_threshold.")

    def _learn(self, X: ArrayInput) -> None:
        self._check_settings()
        memory = check_memory(self.memory)
        operand = self._as_operand(X, self.metric)
        check_not_empty(operand)
        self._check_features(X, operand, reset=True)
        params = self._given_params(operand)
        options = self._options(FLOAT64 if self.dtype is None else self.dtype)
        call = make_call(self.metric, params, options, LINKAGE._replace(names=("X",)))
        check_metric(self.linkage, self.metric, params)
        n_rows = operand.n_rows
        if n_rows < 2:
            raise ValueError("AgglomerativeClustering needs at least 2 rows, got n_samples=1.")
        if self.n_clusters is not None and self.n_clusters > n_rows:
            raise ValueError(
                f"Cannot extract more clusters than samples: n_clusters={self.n_clusters}, but X "
                f"has {n_rows} rows."
            )
        if self.connectivity is not None:
            self._learn_with_connectivity(X, call)
            return

        if _gives_whole_matrix(self.metric):
            matrix = self.metric(indexable_data(operand), **params)  # type: ignore[operator]
            operand = self._as_operand(matrix, "precomputed", "metric(X)")
            call = make_call("precomputed", {}, options)
        if find_spec(call.metric) is PRECOMPUTED:
            _check_matrix(operand, n_rows, call)
        self._keep_tree(memory.cache(_build_tree)(call, operand, self.linkage))

    def _keep_tree(self, Z: np.ndarray) -> None:
        """Set the fitted attributes from a linkage matrix."""
        heights = Z[:, HEIGHT_COLUMN]
        self.children_ = Z[:, :2].astype(np.intp)
        self.n_leaves_ = len(Z) + 1
        self.n_connected_components_ = 1
        if self.compute_distances or self.distance_threshold is not None:
            self.distances_ = heights.copy()
        if self.n_clusters is None:
            self.n_clusters_ = int(np.count_nonzero(heights >= self.distance_threshold)) + 1
        else:
            self.n_clusters_ = self.n_clusters
        self.labels_ = _cut_tree(self.children_, self.n_clusters_)

    def _learn_with_connectivity(self, X: ArrayInput, call: Call) -> None:
        """Leave the work to scikit-learn, which measures only the pairs that are connected."""
        options = call.options
        is_given = {
            "metric_params": bool(self.metric_params),
            "dtype": options.dtype != FLOAT64,
            "device": options.device not in ("auto", "cpu"),
            "progress": options.progress,
        }
        if refused := [name for name in is_given if is_given[name]]:
            raise ValueError(
                f"With a connectivity, scikit-learn's estimator does the work, and it has no "
                f"{refused[0]}. Leave one of the two out."
            )
        settings = {name: getattr(self, name) for name in _SHARED_WITH_SKLEARN}
        model = cluster.AgglomerativeClustering(**settings).fit(X)
        for name in _FITTED_BY_SKLEARN:
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.connectivity is None and not tags.input_tags.pairwise
        return tags


# Pickles name the class by this, so that it can move between private modules.
AgglomerativeClustering.__module__ = "skdist"
