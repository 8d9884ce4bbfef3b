"""The fast path for a few queries, among a few references or in an estimator's index."""

from __future__ import annotations

from dataclasses import dataclass
from operator import is_
from typing import Any

import numpy as np
from numpy import ndarray

from skdist._backends.cpu.fast_path.shortcut import Shortcut, array_if_short_list, find_shortcut
from skdist._backends.cpu.search.few_queries import (
    NearestInIndex,
    is_brief,
    nearest_of_all_pairs,
    within_in_index,
)
from skdist._backends.cpu.search.index import Index
from skdist._backends.cpu.search.plan import index_of
from skdist._core.binding import result_dtype
from skdist._core.filters import ALL_PAIRS, Filter
from skdist._core.problem import PAIRWISE
from skdist._core.references import PreparedReferences
from skdist._core.results import warn_of_nan
from skdist._core.searches import NO_INDEX, InRadius, KNearest
from skdist._costs import costs
from skdist._inputs.operand import DenseOperand, as_contiguous
from skdist._metrics import MetricArgument
from skdist._metrics.exact_values import is_exact_in
from skdist._metrics.spec import Params
from skdist._utils.options import FLOAT32, FLOAT64, OptionValues, RawOptions
from skdist_kernels.cpu.sinks.selections import Nearest

_Neighbors = tuple[ndarray, ndarray]
"""The distances and the indices of each query's nearest references."""


def _is_plain_matrix(X: object) -> bool:
    return type(X) is ndarray and X.ndim == 2 and X.size > 0


@dataclass(slots=True)
class _IndexShortcut:
    """What the fast path has found out about queries of one dtype, among fitted references.

    Attributes
    ----------
    settings : tuple
        The objects on which the other fields depend. A later call that has the very same objects
        takes this record as it is.
    path : Shortcut
        The shortcut for the queries against themselves, which checks and prepares them.
    index : Index
        The index of the references, which may not be built yet.
    rounded_to : dtype or None
        The dtype to which the queries are converted before they are checked, if they need that.
    lone_search : NearestInIndex or None
        The last search of one query that had no filter and a short list. Such a search holds no
        array of the caller's, and takes little memory.
    """

    settings: tuple[object, ...]
    path: Shortcut
    index: Index
    rounded_to: np.dtype | None
    lone_search: NearestInIndex | None = None


def _find_index_shortcut(
    settings: tuple[object, ...],
    X: ndarray,
    references: PreparedReferences,
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
) -> _IndexShortcut | None:
    """Return the shortcut for queries of the dtype of ``X``, or None if they can have none."""
    fitted = references.operand
    if not isinstance(fitted, DenseOperand):
        return None
    # The fitted rows are not checked or converted again, so the shortcut is that for the queries
    # against themselves. It must then have the dtype and the metric that both inputs would give.
    if (X.dtype.kind == "b") != (fitted.dtype.kind == "b"):
        return None
    dtype = options[0]
    if dtype is None:
        dtype = result_dtype(None, X.dtype, fitted.dtype)
        options = RawOptions._make(options)._replace(dtype=dtype)
    given_dtype = X.dtype
    rounded_to = None
    if X.dtype != dtype and X.dtype.kind == "f" and dtype in (FLOAT32, FLOAT64):
        rounded_to = np.dtype(dtype)
        X = np.empty(0, rounded_to)  # Only its dtype counts from here on.
    path = find_shortcut(X, X, fitted.n_features, metric, PAIRWISE.sklearn, params, options)
    if path is None:
        return None
    is_exact = is_exact_in(path.dtype, given_dtype) and is_exact_in(path.dtype, fitted.dtype)
    if path.spec.samples_references or (path.spec.encode and not is_exact):
        return None  # The metric prepares a query with regard to the references.
    return _IndexShortcut(settings, path, index_of(path.binding, references), rounded_to)


def _queries_for_index(
    X: Any,
    references: PreparedReferences,
    pair_filter: Filter,
    splits_index: bool,
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
) -> tuple[_IndexShortcut, ndarray] | None:
    """Return the shortcut and the prepared queries of a brief search, or else None.

    ``splits_index`` is as for ``is_brief``.
    """
    if type(X) is not ndarray:
        X = array_if_short_list(X)
    if not _is_plain_matrix(X) or pair_filter.skip_self:
        return None
    n_queries, n_features = X.shape
    if pair_filter.query_groups is not None and pair_filter.query_groups.shape != (n_queries,):
        return None

    # Objects are compared by identity, under which ``n_jobs=True`` is not taken for ``n_jobs=1``.
    settings = (X.dtype, metric, params, costs()) + options
    known = references.fast_path
    if known is None or not all(map(is_, settings, known.settings)):
        known = _find_index_shortcut(settings, X, references, metric, params, options)
        if known is None:
            return None
        references.fast_path = known

    path = known.path
    if n_features != path.binding.n_features:
        return None
    if not is_brief(known.index, n_queries, path.min_threaded_ns, splits_index):
        return None
    if known.rounded_to is not None:
        X = as_contiguous(X, known.rounded_to)
    rows = path.prepared(X, X, PAIRWISE.names)
    if rows is None:
        return None
    return known, rows[0]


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
    pair_filter = request.filter
    # Only short lists are kept in order, as the threads that split an index need them.
    is_short = request.k <= Nearest.MAX_SORTED
    ready = _queries_for_index(X, references, pair_filter, is_short, metric, params, options)
    if ready is None:
        return None
    known, x = ready
    is_lone = len(x) == 1
    search = known.lone_search
    if not is_lone or search is None or search.request is not request:
        search = NearestInIndex(known.index, request, len(x))
        if is_lone and pair_filter is ALL_PAIRS and is_short:
            known.lone_search = search

    distances, indices = search.run(x, options)
    if pair_filter.excludes_any and indices[:, -1].max() == NO_INDEX:
        return None  # The general path says how many rows the filter allows.
    spec = known.path.spec
    if spec.nan_cause:
        warn_of_nan(spec, may_hold_nan=False, distances=distances)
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
    splits_index = False  # A brief radius search runs on the calling thread alone.
    ready = _queries_for_index(X, references, request.filter, splits_index, metric, params, options)
    if ready is None:
        return None
    known, x = ready
    radii = request.bound(known.path.dtype)
    if radii.shape not in ((), (len(x),)):
        return None
    return within_in_index(known.index, x, np.ascontiguousarray(radii), request.filter)
