"""The estimator of HDBSCAN. skdist finds the spanning tree, and scikit-learn the clusters in it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from sklearn import cluster
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from skdist._core.problem import Problem
from skdist._core.validation import make_problem
from skdist._estimators.base import DistanceEstimator, check_tuning
from skdist._estimators.centers import weighted_centroids, weighted_medoids
from skdist._estimators.picked_rows import rows_as_given
from skdist._inputs.operand import ObjectOperand, Operand
from skdist._inputs.picking import picked, read_at
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tables import NUMBER, TableOperand
from skdist._inputs.types import ArrayInput, SparseMatrix
from skdist._linkage.merges import Merges
from skdist._linkage.single import merge_along_tree
from skdist._metrics import PRECOMPUTED, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice, check_count, check_flag, check_number
from skdist._utils.reporting import warn

if TYPE_CHECKING:
    from sklearn.utils import Tags

_INFINITE_LABEL = -2
_MISSING_LABEL = -3

_STORED_ZERO = float(np.finfo(np.float64).smallest_subnormal)
"""Stands for 0 in a graph, from which scikit-learn would drop a zero. Both have the density inf."""
_STORED_INFINITY = float(np.finfo(np.float64).max) / 2
"""Stands for infinity, which scikit-learn refuses in a graph."""


def _outlier_labels(operand: Operand) -> np.ndarray:
    """Return the label of each row that holds NaN or infinity, and 0 for the other rows."""
    labels = np.zeros(operand.n_rows, np.intp)
    if operand.dtype.kind in "biuO" or np.isfinite(operand.min_max()).all():
        return labels
    for items, rows in operand.blocks():
        block = operand.read(items, rows)[0]
        labels[rows][np.isinf(block).any(axis=1)] = _INFINITE_LABEL
        labels[rows][np.isnan(block).any(axis=1)] = _MISSING_LABEL
    return labels


def _tree_as_graph(edges: Merges, alpha: float) -> SparseMatrix:
    """Return a graph of which scikit-learn's HDBSCAN, with ``min_samples=1``, finds this tree.

    The diagonal gives every row a core distance of 0. Each edge is one step heavier in its reverse
    direction, so that the direction which numbers the clusters as on the rows is the one taken.
    """
    if np.isinf(edges.heights).any():
        warn("Some rows are joined only by infinite distances.")
    if edges.heights.min() < 0:
        raise ValueError(
            "HDBSCAN takes 1 over a distance as a density, so it needs distances that are not "
            f"negative, but the metric gave {edges.heights.min()}."
        )
    n_rows = len(edges.heights) + 1
    with np.errstate(over="ignore", under="ignore"):
        weights = np.clip(edges.heights / alpha, _STORED_ZERO, _STORED_INFINITY)
        reverse_weights = np.nextafter(weights, np.inf)
    first, second = edges.pairs.T
    diagonal = np.arange(n_rows)
    values = np.concatenate([weights, reverse_weights, np.full(n_rows, _STORED_ZERO)])
    rows = np.concatenate([first, second, diagonal])
    columns = np.concatenate([second, first, diagonal])
    return sparse.csr_matrix((values, (rows, columns)), shape=(n_rows, n_rows))


@with_shared_docs
class HDBSCAN(ClusterMixin, DistanceEstimator):
    """Cluster rows of varying density, in the place of scikit-learn's estimator.

    The merge heights are those of the dense matrix, and the memory is proportional to the rows.
    Where merges tie, a row between two clusters may get another label than in scikit-learn.

    Parameters
    ----------
    min_cluster_size : int, default=5
        The fewest rows of a cluster.
    min_samples : int, default=None
        A row's core distance is that to its ``min_samples``-th nearest row, where the row itself
        counts. None means ``min_cluster_size``.
    cluster_selection_epsilon : float, default=0.0
        Clusters that split at a lower distance are kept whole.
    max_cluster_size : int, default=None
        The most rows of a cluster that ``cluster_selection_method="eom"`` selects.
    {metric}
        It must be symmetric.
    {metric_params}
    alpha : float, default=1.0
        All distances are divided by it, as under scikit-learn's ``algorithm="brute"``.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Accepted for compatibility with scikit-learn. It is checked, and has no effect.
    leaf_size : int, default=40
        Accepted for compatibility with scikit-learn. It is checked, and has no effect.
    cluster_selection_method : {"eom", "leaf"}, default="eom"
        Whether to select the most stable clusters of the tree, or its leaves.
    allow_single_cluster : bool, default=False
        Whether the root of the tree may be selected.
    store_centers : {None, "centroid", "medoid", "both"}, default=None
        Which centres of the clusters to compute. Rows count with their ``probabilities_``.
    copy : bool, default="warn"
        Accepted for compatibility with scikit-learn. The input is never changed.
    {dtype}
    {resources}

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        The cluster of each row, or -1 for noise. Except under gower, a row that holds NaN gets -3,
        and one that holds infinity gets -2.
    probabilities_ : ndarray of shape (n_samples,)
        How firmly each row belongs to its cluster, from 0 to 1. It is NaN where the label is -3.
    centroids_ : ndarray of shape (n_clusters, n_features)
        The mean of each cluster, if ``store_centers`` asks for it.
    medoids_ : ndarray or DataFrame of shape (n_clusters, n_features)
        The row of each cluster with the lowest total distance to the others, if ``store_centers``
        asks for it. It is a DataFrame only under gower.
    {features}

    Examples
    --------
    >>> from skdist import HDBSCAN
    >>> HDBSCAN(min_cluster_size=3).fit_predict([[0], [1], [2], [20], [21], [22], [90]])
    array([ 0,  0,  0,  1,  1,  1, -1])
    """

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: MetricArgument = "euclidean",
        metric_params: Params | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool | str = "warn",
        *,
        dtype: DTypeLike | None = None,
        device: str = "auto",
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.min_cluster_size = min_cluster_size
        self.min_samples = min_samples
        self.cluster_selection_epsilon = cluster_selection_epsilon
        self.max_cluster_size = max_cluster_size
        self.metric = metric
        self.metric_params = metric_params
        self.alpha = alpha
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.cluster_selection_method = cluster_selection_method
        self.allow_single_cluster = allow_single_cluster
        self.store_centers = store_centers
        self.copy = copy
        self.dtype = dtype
        self.device = device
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
        HDBSCAN
            This estimator.
        """
        return self._fit_atomically(HDBSCAN._learn, X)

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> np.ndarray:
        """Cut the fitted tree at one height, which gives DBSCAN's clusters without border rows.

        Parameters
        ----------
        cut_distance : float
            Rows are joined where their mutual reachability distance is below it.
        min_cluster_size : int, default=5
            The rows of smaller clusters become noise.

        Returns
        -------
        ndarray of shape (n_samples,)
            The label of each row, as in ``labels_``.
        """
        check_is_fitted(self)
        cut = check_number("cut_distance", cut_distance)
        size = check_count("min_cluster_size", min_cluster_size, lowest=0)
        labels = self.labels_.copy()
        labels[labels > _INFINITE_LABEL] = self._hierarchy.dbscan_clustering(cut, size)
        return labels

    def _check_settings(self) -> int:
        """Check the settings before any search, and return ``min_samples``."""
        check_tuning(self.algorithm, self.leaf_size)
        min_samples = check_count("min_cluster_size", self.min_cluster_size, lowest=2)
        if self.min_samples is not None:
            min_samples = check_count("min_samples", self.min_samples)
        if self.max_cluster_size is not None:
            check_count("max_cluster_size", self.max_cluster_size)
        epsilon = check_number("cluster_selection_epsilon", self.cluster_selection_epsilon)
        if np.inf in (epsilon, check_number("alpha", self.alpha, positive=True)):
            raise ValueError("alpha and cluster_selection_epsilon must be finite, got inf.")
        check_choice("cluster_selection_method", self.cluster_selection_method, ("eom", "leaf"))
        check_flag("allow_single_cluster", self.allow_single_cluster)
        if not (isinstance(self.copy, str) and self.copy == "warn"):
            check_flag("copy", self.copy)
        if self.store_centers is not None:
            check_choice("store_centers", self.store_centers, ("centroid", "medoid", "both"))
            if find_spec(self.metric) is PRECOMPUTED:
                raise ValueError(
                    "Cannot store centers when using a precomputed distance matrix. Leave "
                    "store_centers out."
                )
        return min_samples

    def _new_hierarchy(self, **settings: object) -> cluster.HDBSCAN:
        """Return scikit-learn's estimator, to select the clusters from a graph."""
        return cluster.HDBSCAN(
            min_cluster_size=self.min_cluster_size,
            cluster_selection_epsilon=self.cluster_selection_epsilon,
            max_cluster_size=self.max_cluster_size,
            metric="precomputed",
            cluster_selection_method=self.cluster_selection_method,
            allow_single_cluster=self.allow_single_cluster,
            copy=True,
            **settings,
        )

    def _learn(self, X: ArrayInput) -> None:
        min_samples = self._check_settings()
        spec = find_spec(self.metric)
        operand = self._as_operand(X, self.metric)
        self._check_features(X, operand, reset=True)
        if spec is PRECOMPUTED and isinstance(operand, SparseOperand):
            self._learn_graph(operand, min_samples)
            return

        has_outliers = spec is not PRECOMPUTED and not spec.takes_tables
        labels = _outlier_labels(operand) if has_outliers else np.zeros(operand.n_rows, np.intp)
        kept = np.flatnonzero(labels == 0)
        problem = self._problem_among(operand, kept, min_samples)
        graph = _tree_as_graph(merge_along_tree(problem, min_samples), self.alpha)
        with np.errstate(under="ignore"):
            self._hierarchy = self._new_hierarchy(min_samples=1).fit(graph)

        self.probabilities_ = np.where(labels == _MISSING_LABEL, np.nan, 0)
        self.probabilities_[kept] = self._hierarchy.probabilities_
        labels[kept] = self._hierarchy.labels_
        self.labels_ = labels
        if self.store_centers in ("centroid", "both"):
            self.centroids_ = weighted_centroids(operand, labels, self.probabilities_)
        if self.store_centers in ("medoid", "both"):
            medoids = weighted_medoids(problem, labels[kept], self.probabilities_[kept])
            self.medoids_ = self._medoid_rows(X, operand, kept[medoids])

    def _learn_graph(self, graph: Operand, min_samples: int) -> None:
        """Leave a sparse graph to scikit-learn, since it holds all the distances that count."""
        # Nothing is computed from the problem, but making it checks the graph and the options.
        make_problem(make_call(self.metric, {}, self._options(self.dtype)), graph)
        self._hierarchy = self._new_hierarchy(
            min_samples=min_samples, alpha=self.alpha, metric_params=self.metric_params
        )
        self._hierarchy.fit(graph.data)
        self.labels_ = self._hierarchy.labels_
        self.probabilities_ = self._hierarchy.probabilities_

    def _problem_among(self, operand: Operand, rows: np.ndarray, min_samples: int) -> Problem:
        """Check the rows that can be clustered, and return the problem of their distances."""
        is_averaged = self.store_centers in ("centroid", "both")
        if is_averaged and not _has_only_numbers(operand):
            raise ValueError(
                "X has columns that are not numbers, so its clusters have no centroids. Pass "
                "store_centers='medoid'."
            )
        call = make_call(self.metric, self._given_params(operand), self._options(self.dtype))
        if find_spec(self.metric) is PRECOMPUTED:
            # An infinite distance is allowed, and means that two rows are not neighbours.
            call = replace(call, ensure_all_finite=False)
            if np.isnan(operand.min_max()).any():
                raise ValueError("X holds NaN. For an unknown precomputed distance, pass np.inf.")
        if 0 < len(rows) < operand.n_rows:
            columns = operand.columns
            operand = picked(operand, rows)
            operand.columns = columns
        problem = make_problem(call, operand)
        if problem.n_rows == 1:
            raise ValueError("HDBSCAN needs at least 2 finite rows, got n_samples=1.")
        if min_samples > problem.n_rows:
            raise ValueError(
                f"min_samples ({min_samples}) must be at most the number of finite rows in X, "
                f"which is {problem.n_rows}. Unless it is given, it is min_cluster_size."
            )
        return problem

    def _medoid_rows(self, X: ArrayInput, operand: Operand, rows: np.ndarray) -> ArrayInput:
        if isinstance(operand, TableOperand | ObjectOperand):
            return rows_as_given(X, operand, rows)
        return read_at(operand, rows).astype(np.float64)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = not tags.input_tags.pairwise
        return tags


def _has_only_numbers(operand: Operand) -> bool:
    if isinstance(operand, TableOperand):
        return all(column["kind"] == NUMBER for column in operand.table)
    return not isinstance(operand, ObjectOperand)


# Pickles name the class by this, so that it can move between private modules.
HDBSCAN.__module__ = "skdist"
