"""The imputer that fills a missing value in from the nearest rows that have it."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils.validation import FLOAT_DTYPES, check_is_fitted, validate_data

from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.validation import make_problem
from skdist._estimators.base import DistanceEstimator
from skdist._estimators.donors import Imputation
from skdist._estimators.weights import Weighting, check_weighting
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import gpu_index, on_host
from skdist._inputs.labels import in_column_order
from skdist._inputs.operand import DenseOperand, filled_with_nan
from skdist._inputs.tables import is_missing
from skdist._inputs.types import ArrayInput
from skdist._metrics import METRICS, PRECOMPUTED, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._ops.pytorch.tensors import call_on_array
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.memory import snapshot
from skdist._utils.options import check_count, check_flag

if TYPE_CHECKING:
    from sklearn.utils import Tags


def _as_marker(missing_values: object) -> float:
    """Return the number that marks a missing value, once the input has been converted to floats."""
    if isinstance(missing_values, numbers.Real):
        return float(missing_values)
    if not isinstance(missing_values, str) and is_missing(missing_values):
        return math.nan
    raise TypeError(f"missing_values must be a number, NaN, None or pd.NA, got {missing_values!r}.")


def _check_metric(metric: MetricArgument, params: Params) -> None:
    """Raise ValueError for a metric that cannot measure rows with missing values."""
    spec = find_spec(metric)
    is_built_in = spec is PRECOMPUTED or METRICS.get(spec.name) is spec
    if is_built_in and not spec.allows_nan:
        raise ValueError(
            f"metric={spec.name!r} cannot skip missing values. Use 'nan_euclidean', 'gower', or a "
            "Metric or a function that skips NaN."
        )
    if "missing_values" in params:
        raise ValueError("Pass missing_values to the imputer itself, and not in metric_params.")
    if spec.takes_tables and params.get("categorical") is not None:
        raise ValueError(
            "KNNImputer fills in means, which categories do not have, so metric_params cannot "
            "name categorical columns."
        )


@with_shared_docs
class KNNImputer(OneToOneFeatureMixin, TransformerMixin, DistanceEstimator):
    """Fill in missing values from the nearest rows, in the place of scikit-learn's imputer.

    A cell gets the mean of its column over the ``n_neighbors`` nearest fitted rows that have that
    column, with a tie going to the lower index. No matrix of distances is held.

    Parameters
    ----------
    missing_values : float, None or pd.NA, default=np.nan
        The value that marks a missing cell.
    n_neighbors : int, default=5
        Number of rows whose values are averaged.
    {weights}
    metric : {"nan_euclidean", "gower"}, Metric or callable, default="nan_euclidean"
        A metric that skips missing values, which it sees as NaN. A Python function instead gets two
        rows as they are, and the keyword ``missing_values``.
    copy : bool, default=True
        With False, ``transform`` fills a writable array of floats in place.
    add_indicator : bool, default=False
        Whether to append a column of 0 and 1 for each feature that had missing values in ``fit``.
    keep_empty_features : bool, default=False
        Whether a feature that had no value in ``fit`` is filled with 0, and not dropped.
    metric_params : dict, default=None
        The metric's parameters. gower's ranges are learned if not given.
    {dtype}
    {resources}

    Attributes
    ----------
    indicator_ : MissingIndicator or None
        The transformer that gives the columns of ``add_indicator``.
    {features}

    Examples
    --------
    >>> import numpy as np
    >>> from skdist import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[0, 10], [1, 20], [9, 70], [0.5, np.nan]])[-1]
    array([ 0.5, 15. ])
    """

    def __init__(
        self,
        *,
        missing_values: float | None = np.nan,
        n_neighbors: int = 5,
        weights: Weighting = "uniform",
        metric: MetricArgument = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        metric_params: Params | None = None,
        dtype: DTypeLike | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.missing_values = missing_values
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.copy = copy
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.metric_params = metric_params
        self.dtype = dtype
        self.device = device
        self.n_jobs = n_jobs
        self.working_memory = working_memory
        self.progress = progress

    def fit(self, X: ArrayInput, y: object = None) -> Self:
        """Keep a copy of the rows. If this fails or is interrupted, the imputer stays as it was.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows from which values are taken.
        y : None
            Ignored.

        Returns
        -------
        KNNImputer
            This imputer.
        """
        return self._fit_atomically(KNNImputer._learn, X)

    def fit_transform(self, X: ArrayInput, y: object = None) -> np.ndarray:
        """Fit, and fill in the same rows. If either step fails, the imputer stays as it was.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            The rows, with no missing value.
        """
        draft = self._draft().fit(X)
        filled = call_on_array(draft._transform, X)
        self._commit(draft)
        return filled

    def transform(self, X: ArrayInput) -> np.ndarray:
        """Fill in the missing values.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_queries, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_queries, n_features_out)
            The rows, with no missing value.
        """
        check_is_fitted(self)
        return call_on_array(self._transform, X)

    def get_feature_names_out(self, input_features: ArrayInput | None = None) -> np.ndarray:
        """Return the names of the columns that ``transform`` gives.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the input's columns. None means those seen in ``fit``, or "x0", "x1", ...

        Returns
        -------
        object ndarray of shape (n_features_out,)
            The names.
        """
        given = super().get_feature_names_out(input_features)
        names = given if self.keep_empty_features else given[self._has_values]
        if self.indicator_ is None:
            return names
        return np.concatenate([names, self.indicator_.get_feature_names_out(given)])

    def _check_settings(self) -> None:
        check_count("n_neighbors", self.n_neighbors)
        check_weighting(self.weights)
        for name in ("copy", "add_indicator", "keep_empty_features"):
            check_flag(name, getattr(self, name))

    def _as_floats(self, X: ArrayInput, reset: bool, copy: bool) -> np.ndarray:
        """Check the input, and return it as a writable host array."""
        refuse_dask("KNNImputer", "", X=X)
        if gpu_index(X) is not None:
            X = on_host(X)
        if np.ma.isMaskedArray(X):
            X = filled_with_nan(X, DenseOperand(X, "X").dtype)
        return validate_data(
            self,
            X,
            reset=reset,
            dtype=FLOAT_DTYPES,
            copy=copy,
            force_writeable=True,
            ensure_all_finite="allow-nan" if math.isnan(self._marker) else True,
        )

    def _find_missing(self, rows: np.ndarray) -> np.ndarray:
        return np.isnan(rows) if math.isnan(self._marker) else rows == self._marker

    def _for_metric(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with their missing values marked as the metric expects."""
        if math.isnan(self._marker) or find_spec(self._metric).takes_any_rows:
            return rows
        return np.where(self._find_missing(rows), np.nan, rows)

    def _problem_for(self, params: Params, *inputs: np.ndarray) -> Problem:
        options = self._options(self.dtype)
        return make_problem(
            make_call(self._metric, params, options, ensure_all_finite="allow-nan"), *inputs
        )

    def _learn(self, X: ArrayInput) -> None:
        self._check_settings()
        self._marker = _as_marker(self.missing_values)
        self._metric = self.metric
        rows = self._as_floats(X, reset=True, copy=True)
        params = dict(self._given_params(DenseOperand(rows, "X")))
        _check_metric(self.metric, params)
        spec = find_spec(self.metric)
        if spec.takes_any_rows:
            params["missing_values"] = self.missing_values
        elif hasattr(self, "feature_names_in_"):
            columns = self.feature_names_in_.tolist()
            for name, value in params.items():
                params[name] = in_column_order(name, value, columns, may_lack=spec.takes_tables)

        is_absent = self._find_missing(rows)
        self._rows = np.ascontiguousarray(self._for_metric(rows))
        self._is_present = ~is_absent
        self._has_values = self._is_present.any(axis=0)
        problem = self._problem_for(params, self._rows)
        # An unusable device and bad parameters are errors of the fit, not of the first transform.
        select_engine(problem)
        _ = problem.binding.metric
        self._params = {name: snapshot(value) for name, value in problem.fitted_params.items()}
        self.indicator_ = None
        if self.add_indicator:
            indicator = MissingIndicator(missing_values=self._marker, error_on_new=False)
            self.indicator_ = indicator.set_output(transform="default").fit(rows)

    def _transform(self, X: ArrayInput) -> np.ndarray:
        self._check_settings()
        rows = self._as_floats(X, reset=False, copy=False)
        is_absent = self._find_missing(rows)
        problem = self._problem_for(self._params, self._for_metric(rows), self._rows)
        imputation = Imputation(
            problem, self._rows, self._is_present, self.n_neighbors, self.weights
        )
        filled = rows.copy(order="K")
        imputation.fill(filled, is_absent)
        flags = None if self.indicator_ is None else self.indicator_.transform(rows)

        if self.keep_empty_features:
            filled[:, ~self._has_values] = 0
        if not self.copy:
            # The input changes only now, so that a failure leaves it as it was.
            rows[:] = filled
            filled = rows
        if not (self.keep_empty_features or self._has_values.all()):
            filled = filled[:, self._has_values]
        return filled if flags is None else np.hstack([filled, flags])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.allow_nan = is_missing(self.missing_values)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


# Pickles name the class by this, so that it can move between private modules.
KNNImputer.__module__ = "skdist"
