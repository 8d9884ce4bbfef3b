"""What the estimators share that take the usual options, and search their fitted rows."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike
from sklearn import neighbors
from sklearn.utils.validation import check_is_fitted

from skdist._core.problem import Problem
from skdist._core.requests import is_sparse_graph
from skdist._core.searches import InRadius, KNearest, NeighborLists
from skdist._fitted.rows import FittedRows
from skdist._inputs.types import ArrayInput
from skdist._metrics.spec import Params
from skdist._ops.operation import solve
from skdist._utils.options import OptionValues, RawOptions

_NAMED_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
"""The names that scikit-learn's ``effective_metric_`` has for Minkowski metrics, by their power."""


def _named_minkowski(params: Params) -> str | None:
    """Return the metric that equals minkowski with these parameters and takes none, if one does."""
    if params.keys() - {"p", "w"} or params.get("w") is not None:
        return None
    return _NAMED_POWERS.get(params["p"])


class SearchedRows(FittedRows):
    """Fitted rows with the options of a search, and the search for their nearest.

    Attributes
    ----------
    device, n_jobs, working_memory, progress
        Parameters that every subclass has.
    _params, _dtype
        The metric's parameters and the dtype of the arithmetic, as the first fit set them.
    """

    device: str
    n_jobs: int | None
    working_memory: float | None
    progress: bool

    _params: Params
    _dtype: np.dtype

    def _option_values(self, dtype: DTypeLike | None) -> OptionValues:
        """Return the options as a plain tuple, which is all that the fast path has time for."""
        return dtype, "auto", self.device, self.n_jobs, self.working_memory, self.progress

    def _options(self, dtype: DTypeLike | None) -> RawOptions:
        return RawOptions._make(self._option_values(dtype))

    def _name_metric(self) -> None:
        """Set the attributes that describe the metric, with scikit-learn's names for minkowski."""
        self.effective_metric_params_ = dict(self._params)
        if isinstance(self.metric, str) and self.metric == "minkowski":
            name = _named_minkowski(self._params)
            if name is None:
                self.effective_metric_params_.setdefault("w", None)  # scikit-learn lists it too.
            else:
                self._metric = name
                self._params = {}
                self.effective_metric_params_ = {}
        self.effective_metric_ = self._metric

    def _check_fitted(self) -> None:
        # The test for the attribute is far quicker than scikit-learn's.
        if "_prepared" not in self.__dict__:
            check_is_fitted(self)

    def _search_problem(self, X: ArrayInput | None) -> Problem:
        queries = self._prepared.operand if X is None else self._queries(X)
        return self._problem(queries, self._params, self._options(self._dtype))

    def _graph_reader(self, request: KNearest | InRadius) -> neighbors.NearestNeighbors:
        """Return scikit-learn's estimator, to search a sparse graph of precomputed distances.

        Such a search computes no distance, so there is nothing to gain on it.
        """
        has_limit = isinstance(request, KNearest) and request.max_distance is not None
        if has_limit or request.filter.excludes_any:
            raise ValueError(
                "A mask, groups, removed rows and max_distance do not work on a sparse precomputed "
                "graph. Delete the unwanted entries from the graph itself."
            )
        return neighbors.NearestNeighbors(metric="precomputed").fit(self._references)

    def _nearest_stored(self, request: KNearest, X: ArrayInput | None) -> NeighborLists:
        """Search the stored rows, for the queries ``X`` or else for those rows themselves."""
        found = self._on_fast_path(request, X, self._params, self._option_values(self._dtype))
        if found is not None:
            return found
        problem = self._search_problem(X)
        if is_sparse_graph(problem):
            return self._graph_reader(request).kneighbors(X, request.k)
        return solve(problem, request)
