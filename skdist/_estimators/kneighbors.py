"""The classifier and the regressor that predict from the k nearest fitted rows."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from skdist._core.searches import NeighborLists
from skdist._estimators.base import DistanceEstimator, check_tuning
from skdist._estimators.weights import Weighting, check_weighting, neighbor_weights
from skdist._fitted.rows import lists_as_graph
from skdist._inputs.devices import on_host
from skdist._inputs.types import Array, ArrayInput, SparseMatrix
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._nearest_neighbors import rows_of
from skdist._ops.pytorch.tensors import as_constant, call_on_array, on_arrays
from skdist._ops.search_options import GRAPH_MODES, nearest_request
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice, check_count

if TYPE_CHECKING:
    from sklearn.utils import Tags


class _Voters(NamedTuple):
    """The indices of each query's neighbours, and their weights unless those are all equal."""

    indices: np.ndarray
    weights: np.ndarray | None


class _KNeighbors(MultiOutputMixin, DistanceEstimator):
    """The parameters, the fit and the searches of both estimators."""

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weighting = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricArgument = "minkowski",
        metric_params: Params | None = None,
        n_jobs: int | None = None,
        dtype: DTypeLike | None = None,
        device: str = "auto",
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.dtype = dtype
        self.device = device
        self.working_memory = working_memory
        self.progress = progress

    def fit(self, X: ArrayInput, y: ArrayInput) -> Self:
        """Keep a copy of the rows and of their targets. Nothing is searched or indexed yet.

        If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The rows, or their square matrix under ``metric="precomputed"``.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.

        Returns
        -------
        object
            This estimator.
        """
        return self._fit_atomically(_KNeighbors._learn, rows_of(X), y)

    @with_shared_docs
    def kneighbors(
        self,
        X: ArrayInput | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> NeighborLists | Array:
        """Find the nearest fitted rows. A tie goes to the lower index.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            Number of neighbours to find for each query. None means the estimator's ``n_neighbors``.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : array of shape (n_queries, n_neighbors)
            The distances, in rising order along each row, if ``return_distance`` is true.
        indices : int64 array of shape (n_queries, n_neighbors)
            The indices of the neighbours among the fitted rows.
        """
        distances, indices = on_arrays(partial(self._nearest, n_neighbors=n_neighbors), X=X)
        return (distances, indices) if return_distance else indices

    @with_shared_docs
    def kneighbors_graph(
        self,
        X: ArrayInput | None = None,
        n_neighbors: int | None = None,
        mode: str = "connectivity",
    ) -> SparseMatrix:
        """Return the result of :meth:`kneighbors` as a graph.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            Number of neighbours to find for each query. None means the estimator's ``n_neighbors``.
        {graph_mode}

        Returns
        -------
        CSR matrix of shape (n_queries, ``n_samples_fit_``)
            The graph, with the nearest neighbour first in each row.
        """
        check_choice("mode", mode, GRAPH_MODES)
        distances, indices = self._nearest_on_host(X, n_neighbors)
        values = distances if mode == "distance" else np.ones(indices.shape)
        return lists_as_graph(values, indices, self.n_samples_fit_)

    def _keep_targets(self, y: np.ndarray) -> None:
        """Set the fitted attributes that come from the checked targets."""
        raise NotImplementedError

    def _learn(self, X: ArrayInput, y: ArrayInput) -> None:
        check_tuning(self.algorithm, self.leaf_size)
        check_weighting(self.weights)
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors)
        problem = self._problem_to_fit(X, self._options(self.dtype))
        if sparse.issparse(y):
            raise TypeError("y must be dense, got a sparse matrix. Pass y.toarray().")
        targets = validate_data(self, y=as_constant(y, "y"), multi_output=True)
        if len(targets) != problem.n_rows:
            raise ValueError(
                "X and y have inconsistent numbers of samples: X has "
                f"{problem.n_rows} rows, and y has {len(targets)}."
            )
        self._keep_targets(targets)
        self._params = self._keep_rows(X, problem)
        self._dtype = problem.dtype
        self._name_metric()

    def _nearest(self, X: ArrayInput | None, n_neighbors: int | None) -> NeighborLists:
        self._check_fitted()
        k = check_count("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        return self._nearest_stored(nearest_request(k, X is None), X)

    def _nearest_on_host(self, X: ArrayInput | None, n_neighbors: int | None) -> NeighborLists:
        def search(queries: ArrayInput | None) -> NeighborLists:
            distances, indices = self._nearest(queries, n_neighbors)
            return on_host(distances), on_host(indices)

        return call_on_array(search, X)

    def _voters(self, X: ArrayInput | None) -> _Voters:
        distances, indices = self._nearest_on_host(X, None)
        weights = neighbor_weights(self.weights, distances)
        if weights is None:
            return _Voters(indices, None)
        # The search has warned of NaN. Such neighbours have no say, unless a query has no others.
        is_unknown = np.isnan(distances)
        if is_unknown.any():
            weights = np.where(is_unknown, is_unknown.all(axis=1, keepdims=True), weights)
        is_silent = ~weights.any(axis=1)
        if is_silent.any():
            raise ValueError(
                f"All neighbours of query {is_silent.argmax()} get zero weights. Pass weights "
                "that leave each query a neighbour."
            )
        return _Voters(indices, weights)


def _vote_totals(voters: _Voters, codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the weight of each class among each query's neighbours."""
    n_queries = len(voters.indices)
    cells = codes[voters.indices]
    cells += np.arange(0, n_queries * n_classes, n_classes)[:, None]
    weights = None if voters.weights is None else voters.weights.ravel()
    totals = np.bincount(cells.ravel(), weights, minlength=n_queries * n_classes)
    return totals.reshape(n_queries, n_classes)


def _winners(voters: _Voters, codes: np.ndarray) -> np.ndarray:
    """Return the class with the most weight for each query. A tie goes to the lower class.

    A column for each class could outgrow the memory, so each query's votes are sorted into runs.
    """
    n_queries, k = voters.indices.shape
    votes = codes[voters.indices]
    list_starts = np.arange(0, n_queries * k, k)
    order = (votes.argsort(axis=1, kind="stable") + list_starts[:, None]).ravel()
    sorted_votes = votes.take(order)
    starts_run = np.empty(len(order), bool)
    starts_run[1:] = sorted_votes[1:] != sorted_votes[:-1]
    starts_run[::k] = True
    (run_starts,) = starts_run.nonzero()

    weights = np.ones(len(order)) if voters.weights is None else voters.weights.take(order)
    totals = np.full((n_queries, k), -np.inf)
    totals.put(run_starts, np.add.reduceat(weights, run_starts))
    return sorted_votes[list_starts + totals.argmax(axis=1)]


@with_shared_docs
class KNeighborsClassifier(ClassifierMixin, _KNeighbors):
    """Classify by the vote of the nearest fitted rows, in the place of scikit-learn's estimator.

    The search is exact. An index is built only once enough queries have come to pay for it, or for
    the first query after the estimator was loaded from a pickle.

    Parameters
    ----------
    {kneighbors_settings}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list of such arrays
        The sorted labels, of each output if there are several.
    outputs_2d_ : bool
        Whether ``y`` had several columns.
    {kneighbors_attributes}

    Examples
    --------
    >>> from skdist import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [8], [9]], list("aaabb"))
    >>> model.predict([[1.5], [7]]).tolist()
    ['a', 'b']
    """

    @with_shared_docs
    def predict(self, X: ArrayInput | None) -> np.ndarray:
        """Return the class with the most weight among the neighbours, or the lowest that ties.

        Parameters
        ----------
        {queries}

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The labels.
        """
        voters = self._voters(X)
        labels = [
            classes[_winners(voters, codes)] for classes, codes in zip(self._classes, self._codes)
        ]
        return np.stack(labels, axis=1) if self.outputs_2d_ else labels[0]

    @with_shared_docs
    def predict_proba(self, X: ArrayInput | None) -> np.ndarray | list[np.ndarray]:
        """Return each class's share of the weight among the neighbours.

        Parameters
        ----------
        {queries}

        Returns
        -------
        ndarray of shape (n_queries, n_classes), or a list with one for each output
            The shares, in the order of ``classes_``.
        """
        voters = self._voters(X)
        shares = []
        for classes, codes in zip(self._classes, self._codes):
            totals = _vote_totals(voters, codes, len(classes))
            shares.append(totals / totals.sum(axis=1, keepdims=True))
        return shares if self.outputs_2d_ else shares[0]

    @property
    def _classes(self) -> list[np.ndarray]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _keep_targets(self, y: np.ndarray) -> None:
        self.outputs_2d_ = y.ndim == 2 and y.shape[1] > 1
        if not self.outputs_2d_:
            y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        outputs = y.T if self.outputs_2d_ else [y]
        encodings = [np.unique(labels, return_inverse=True) for labels in outputs]
        classes = [classes for classes, _ in encodings]
        self.classes_ = classes if self.outputs_2d_ else classes[0]
        self._codes = [codes for _, codes in encodings]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@with_shared_docs
class KNeighborsRegressor(RegressorMixin, _KNeighbors):
    """Predict the mean target of the nearest fitted rows, in the place of scikit-learn's estimator.

    The search is exact. An index is built only once enough queries have come to pay for it, or for
    the first query after the estimator was loaded from a pickle.

    Parameters
    ----------
    {kneighbors_settings}

    Attributes
    ----------
    {kneighbors_attributes}

    Examples
    --------
    >>> from skdist import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [8]], [10, 20, 90]).predict([[0.4]])
    array([15.])
    """

    @with_shared_docs
    def predict(self, X: ArrayInput | None) -> np.ndarray:
        """Return the weighted mean of the neighbours' targets.

        Parameters
        ----------
        {queries}

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The means.
        """
        indices, weights = self._voters(X)
        targets = self._targets[indices]
        if weights is None:
            return targets.mean(axis=1)
        if targets.ndim == 3:
            weights = weights[:, :, None]
        return (targets * weights).sum(axis=1) / weights.sum(axis=1)

    def _keep_targets(self, y: np.ndarray) -> None:
        if y.dtype.kind in "biuf":
            self._targets = y.copy()
            return
        try:
            self._targets = y.astype(np.float64)
        except (TypeError, ValueError):
            raise ValueError(
                f"y must hold numbers, got dtype {y.dtype}. For labels, use KNeighborsClassifier."
            ) from None


# Pickles name the classes by this, so that they can move between private modules.
KNeighborsClassifier.__module__ = "skdist"
KNeighborsRegressor.__module__ = "skdist"
