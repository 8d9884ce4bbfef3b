"""The estimator of DBSCAN."""

from __future__ import annotations

import math
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn import cluster
from sklearn.base import ClusterMixin

from skdist._core.problem import Problem
from skdist._core.requests import is_sparse_graph
from skdist._estimators.base import DistanceEstimator, check_tuning
from skdist._estimators.density import Clustering, cluster_by_density
from skdist._estimators.picked_rows import rows_as_given
from skdist._inputs.arrays import as_array, as_real
from skdist._inputs.types import ArrayInput
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._ops.pytorch.tensors import as_constant
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_count, check_number, check_radius


def _check_eps(eps: float, is_signed: bool) -> None:
    """Raise unless ``eps`` is finite, and positive under a metric that is never negative."""
    if is_signed and isinstance(eps, int | float | np.number) and -math.inf < eps <= 0:
        return
    if check_number("eps", eps, positive=True) == math.inf:
        raise ValueError("eps must be finite, got inf.")


def _check_sample_weight(sample_weight: ArrayInput, n_rows: int) -> np.ndarray:
    name = "sample_weight"
    weights = as_real(as_array(as_constant(sample_weight, name), name), name).astype(np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(
            f"sample_weight must have one number for each of the {n_rows} rows, got shape "
            f"{weights.shape}."
        )
    if not np.isfinite(weights).all():
        raise ValueError("sample_weight must be finite, but it holds NaN or infinity.")
    if not weights.any():
        raise ValueError("sample_weight must have a weight that is not zero, but all are zero.")
    return np.broadcast_to(weights, n_rows)


@with_shared_docs
class DBSCAN(ClusterMixin, DistanceEstimator):
    """Cluster the rows that lie densely, in the place of scikit-learn's estimator.

    The labels are scikit-learn's, with the same numbers and the same border rows. The memory is
    proportional to the rows, however many pairs lie within ``eps``.

    Parameters
    ----------
    eps : float, default=0.5
        The largest distance at which two rows are neighbours.
    min_samples : int, default=5
        The number of neighbours, or their total weight, that makes a row a core row. A row is its
        own neighbour.
    {metric}
    {metric_params}
    {tuning}
    p : float, default=None
        The power for ``metric="minkowski"``. None means 2.
    {dtype}
    {resources}

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        The cluster of each row, or -1 for noise.
    core_sample_indices_ : ndarray of shape (n_core_samples,)
        The indices of the core rows.
    components_ : ndarray, sparse matrix or DataFrame of shape (n_core_samples, n_features)
        A copy of the core rows. It is a DataFrame only under gower.
    {features}

    Examples
    --------
    >>> from skdist import DBSCAN
    >>> DBSCAN(eps=1, min_samples=2).fit_predict([[0], [1], [5], [8], [9]])
    array([ 0,  0, -1,  1,  1])
    """

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: MetricArgument = "euclidean",
        metric_params: Params | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
        dtype: DTypeLike | None = None,
        device: str = "auto",
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.n_jobs = n_jobs
        self.dtype = dtype
        self.device = device
        self.working_memory = working_memory
        self.progress = progress

    @with_shared_docs
    def fit(self, X: ArrayInput, y: object = None, sample_weight: ArrayInput | None = None) -> Self:
        """Find the clusters. If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        {clustered_rows}
        {sample_weight}

        Returns
        -------
        DBSCAN
            This estimator.
        """
        return self._fit_atomically(DBSCAN._learn, X, sample_weight)

    @with_shared_docs
    def fit_predict(
        self, X: ArrayInput, y: object = None, sample_weight: ArrayInput | None = None
    ) -> np.ndarray:
        """Find the clusters, and return ``labels_``.

        Parameters
        ----------
        {clustered_rows}
        {sample_weight}

        Returns
        -------
        ndarray of shape (n_samples,)
            The cluster of each row, or -1 for noise.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def _learn(self, X: ArrayInput, sample_weight: ArrayInput | None) -> None:
        check_tuning(self.algorithm, self.leaf_size)
        min_samples = check_count("min_samples", self.min_samples)
        problem = self._problem_to_fit(X, self._options(self.dtype))
        _check_eps(self.eps, problem.spec.signed)
        eps = check_radius(self.eps, problem.spec.signed)
        weights = None
        if sample_weight is not None:
            weights = _check_sample_weight(sample_weight, problem.n_rows)
        self._check_features(X, problem.x, reset=True)

        if is_sparse_graph(problem):
            clustering = self._cluster_graph(problem, weights)
        else:
            clustering = cluster_by_density(problem, eps, min_samples, weights)
        self.labels_ = clustering.labels
        self.core_sample_indices_ = np.flatnonzero(clustering.is_core)
        self.components_ = rows_as_given(X, problem.x, self.core_sample_indices_)

    def _cluster_graph(self, problem: Problem, weights: np.ndarray | None) -> Clustering:
        """Leave a sparse graph to scikit-learn, since it holds the pairs already."""
        model = cluster.DBSCAN(self.eps, min_samples=self.min_samples, metric="precomputed")
        model.fit(problem.x.data, sample_weight=weights)
        is_core = np.zeros(problem.n_rows, bool)
        is_core[model.core_sample_indices_] = True
        return Clustering(model.labels_, is_core)


# Pickles name the class by this, so that it can move between private modules.
DBSCAN.__module__ = "skdist"
