"""The fast path for a few queries, among a few references or in an estimator's index."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from skdist._backends.cpu.fast_path.shortcut import Shortcut, array_if_short_list, find_shortcut
from skdist._backends.cpu.search.few_queries import (
    nearest_in_index,
    nearest_of_all_pairs,
    ready_index,
    within_in_index,
)
from skdist._backends.cpu.search.index import Index
from skdist._core.binding import result_dtype
from skdist._core.filters import Filter
from skdist._core.problem import PAIRWISE
from skdist._core.references import PreparedReferences
from skdist._core.results import warn_of_nan
from skdist._core.searches import NO_INDEX, InRadius, KNearest
from skdist._inputs.operand import DenseOperand, as_contiguous
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._utils.options import FLOAT32, FLOAT64, OptionValues, RawOptions

_Neighbors = tuple[ndarray, ndarray]
"""The distances and the indices of each query's nearest references."""


def _is_plain_matrix(X: object) -> bool:
    return type(X) is ndarray and X.ndim == 2 and X.size > 0


def _queries_for_index(
    X: Any,
    references: PreparedReferences,
    pair_filter: Filter,
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
) -> tuple[Shortcut, Index, ndarray] | None:
    """Return the shortcut, the index and the prepared queries of a brief search, or else None."""
    X = array_if_short_list(X)
    fitted = references.operand
    if not _is_plain_matrix(X) or not isinstance(fitted, DenseOperand):
        return None
    n_queries, n_features = X.shape
    if n_features != fitted.n_features or pair_filter.skip_self:
        return None
    if pair_filter.query_groups is not None and pair_filter.query_groups.shape != (n_queries,):
        return None

    # The fitted rows are not checked or converted again, so the shortcut is that for the queries
    # against themselves. It must then have the dtype and the metric that both inputs would give.
    if (X.dtype.kind == "b") != (fitted.dtype.kind == "b"):
        return None
    dtype = options[0]
    if dtype is None:
        dtype = result_dtype(None, X.dtype, fitted.dtype)
        options = RawOptions._make(options)._replace(dtype=dtype)
    if X.dtype != dtype and X.dtype.kind == "f" and dtype in (FLOAT32, FLOAT64):
        X = as_contiguous(X, np.dtype(dtype))
    path = find_shortcut(X, X, n_features, metric, PAIRWISE.sklearn, params, options)
    if path is None or path.spec.encode or path.spec.samples_references:
        return None  # These metrics prepare a query with regard to the references.

    index = ready_index(path.binding, references, n_queries, path.min_threaded_ns)
    if index is None:
        return None
    rows = path.prepared(X, X, PAIRWISE.names)
    if rows is None:
        return None
    return path, index, rows[0]


def _nearest_fitted(
    request: KNearest,
    X: Any,
    references: PreparedReferences,
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
) -> _Neighbors | None:
    """Search an estimator's index."""
    if not 0 < request.k <= references.operand.n_rows:
        return None
    search = _queries_for_index(X, references, request.filter, metric, params, options)
    if search is None:
        return None
    path, index, x = search
    distances, indices = nearest_in_index(index, x, request)
    if request.filter.excludes_any and indices[:, -1].max() == NO_INDEX:
        return None  # The general path says how many rows the filter allows.
    if path.spec.nan_cause:
        warn_of_nan(path.spec, may_hold_nan=False, distances=distances)
    return distances, indices


def _nearest_of_arrays(
    request: KNearest, X: Any, Y: Any, metric: MetricArgument, params: Params, options: OptionValues
) -> _Neighbors | None:
    """Search by computing every pair."""
    if not _is_plain_matrix(X) or type(Y) is not ndarray or X.shape[1:] != Y.shape[1:]:
        return None
    n, m = len(X), len(Y)
    n_findable = m - 1 if request.filter.skip_self else m
    if not 0 < request.k <= n_findable or request.may_be_short:
        return None
    path = find_shortcut(X, Y, X.shape[1], metric, PAIRWISE.sklearn, params, options)
    if path is None or path.duration(n, m, n * m) > path.min_threaded_ns:
        return None
    if n * request.k > path.limits.max_listed_neighbors:
        return None
    rows = path.prepared(X, Y, PAIRWISE.names)
    if rows is None:
        return None
    x, y = rows
    distances, indices = nearest_of_all_pairs(path.route, x, y, request)
    if path.spec.nan_cause:
        warn_of_nan(path.spec, may_hold_nan=False, distances=distances)
    return distances, indices


def nearest(
    request: KNearest,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> _Neighbors | None:
    """Return the distances and the indices of each query's nearest references, or else None."""
    if not sklearn:
        return None
    X, Y = inputs[0], inputs[-1]
    if type(Y) is not PreparedReferences:
        return _nearest_of_arrays(request, X, Y, metric, params, options)
    found = _nearest_fitted(request, X, Y, metric, params, options)
    # After an append, a metric's centre comes from the first rows, which a plain array cannot say.
    if found is None and Y.first is Y.operand:
        return _nearest_of_arrays(request, X, Y.operand.data, metric, params, options)
    return found


def within_radius(
    request: InRadius,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> tuple[ndarray, ndarray, ndarray] | None:
    """Return the values, indices and row starts of an estimator's radius graph, or else None."""
    X, references = inputs[0], inputs[-1]
    if not sklearn or type(references) is not PreparedReferences:
        return None
    search = _queries_for_index(X, references, request.filter, metric, params, options)
    if search is None:
        return None
    path, index, x = search
    radii = request.bound(path.dtype)
    if radii.shape not in ((), (len(x),)):
        return None
    return within_in_index(index, x, np.ascontiguousarray(radii), request.filter)
