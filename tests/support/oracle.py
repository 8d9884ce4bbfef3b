"""Judge every kind of result by the contract, for the cross test and for the soak.

An oracle knows the distances twice. The longdouble reference is independent of the library, but
slow, so on large input it covers a few rows. The library's direct matrix covers many more. It is
first held to the reference, and the contract then defines the searches by its bits.
"""

from dataclasses import dataclass

import numpy as np

import reference
from helpers import assert_same_bits
from spanning import assert_tree, kruskal

_MAX_CHECKED_PAIRS = 2**19
_MIN_ROWS = 2
_EXACT_INTEGERS = {np.dtype(np.float32): 2**22, np.dtype(np.float64): 2**51}


def _spread(count, most):
    """Return at most ``most`` evenly spaced indices below ``count``, the last one included."""
    return np.unique(np.linspace(0, count - 1, min(count, max(most, _MIN_ROWS))).astype(int))


def _assert_all(is_good, what, **shown):
    """Fail with the count of bad entries, and with the ``shown`` arrays at the first of them."""
    if is_good.all():
        return
    first = tuple(np.argwhere(~is_good)[0].tolist())
    details = [f"{name} {np.broadcast_to(a, is_good.shape)[first]!s}" for name, a in shown.items()]
    count = f"{np.count_nonzero(~is_good)} of {is_good.size}"
    raise AssertionError(f"{what}: {count}, first at {first}: {', '.join(details)}")


def _is_within(found, expected, bounds):
    with np.errstate(invalid="ignore"):
        is_close = abs(found - expected) <= bounds
    return is_close | (found == expected) | (np.isnan(found) & np.isnan(expected))


@dataclass(frozen=True)
class Clipped:
    """A transform for ``pairwise_reduce``, under which no few distances outweigh all others."""

    cap: float
    sign: float

    def __call__(self, distances):
        return np.minimum(np.maximum(distances, -self.cap), self.cap) / (self.sign * self.cap)


def _weighted_sum(terms, is_kept, weights):
    return np.where(is_kept, terms, 0) @ weights


def _weighted_mean(terms, is_kept, weights):
    return _weighted_sum(terms, is_kept, weights) / (is_kept @ weights)


def _minimum(terms, is_kept, weights):
    return np.where(is_kept, terms, np.inf).min(axis=1)


def _maximum(terms, is_kept, weights):
    return np.where(is_kept, terms, -np.inf).max(axis=1)


def _logsumexp(terms, is_kept, weights):
    return np.log(np.where(is_kept, np.exp(terms), 0).sum(axis=1))


# With positive weights each grows with every term, so bounds on the terms bound its result.
REDUCTIONS = {
    "sum": _weighted_sum,
    "mean": _weighted_mean,
    "min": _minimum,
    "max": _maximum,
    "logsumexp": _logsumexp,
}


class Oracle:
    """What the contract promises for the distances from the rows of X to those of Y.

    Parameters
    ----------
    X, Y : ndarray
        The values as they are stored. Y is None for the distances among the rows of X.
    metric, params
        The name of a definition in ``reference``, and its parameters.
    dtype : dtype
        That of the arithmetic.
    direct : callable
        It maps an array of row indices to those rows of the library's direct matrix.
    max_terms : int
        About how many terms the reference may compute.
    has_zero_diagonal : bool
        Whether the metric is one whose self-distances are set to 0.

    Attributes
    ----------
    rows : the rows of a result that are checked.
    direct : those rows of the direct matrix.
    values, bounds : the best known distances in those rows, and the error allowed beside them.
    """

    def __init__(self, X, Y, metric, params, dtype, direct, max_terms, has_zero_diagonal=True):
        self.metric, self.params, self.dtype = metric, params, np.dtype(dtype)
        self.is_self = Y is None
        self.x = self._as_converted(X)
        self.y = self.x if Y is None else self._as_converted(Y)
        self.shape = len(self.x), len(self.y)
        self.tolerance = reference.TOLERANCE[self.dtype]
        self.rows = _spread(len(self.x), _MAX_CHECKED_PAIRS // len(self.y))
        self._direct_rows = direct
        self._zeroes_diagonal = self.is_self and has_zero_diagonal
        self.direct = self._direct(self.rows)

        # A value and its direct twin may each use up the bound, on opposite sides.
        self.values = self.direct.astype(np.longdouble)
        self.bounds = 2 * self._bounds(self.values, self.x[self.rows], self.y)
        self._take_in_reference(_spread(len(self.rows), max_terms // self.y.size))
        self._assert_accurate(self.direct, "The direct matrix is inaccurate")

    def _as_converted(self, rows):
        """Return the input as converted to the result's dtype, of which the promises speak."""
        compares_stored_values = self.metric == "hamming" or "n_bits" in self.params
        if compares_stored_values and rows.dtype.kind in "iuf":
            return rows
        return rows.astype(np.float64 if compares_stored_values else self.dtype)

    def _direct(self, rows):
        matrix = np.array(self._direct_rows(rows))
        assert (matrix.shape, matrix.dtype) == ((len(rows), len(self.y)), self.dtype)
        self._zero_the_diagonal(matrix, rows)
        return matrix

    def _zero_the_diagonal(self, matrix, rows):
        if self._zeroes_diagonal:
            matrix[np.arange(len(rows)), rows] = 0

    def _exact(self, x, y):
        if self.metric == "precomputed":
            return x.astype(np.longdouble)
        return reference.distances(x, y, self.metric, **self.params)

    def _bounds(self, exact, x, y):
        if self.metric == "precomputed":
            return np.zeros_like(exact)
        tiny = np.finfo(self.dtype).tiny
        with np.errstate(all="ignore"):
            bounds = reference.error_bound(exact, x, y, self.metric, self.dtype, **self.params)
        # No digit of a subnormal distance is promised, but it must stay that small.
        bounds = np.where((exact != 0) & (abs(exact) < tiny) & np.isinf(bounds), tiny, bounds)
        if self.metric == "neg_inner_product":
            bounds = np.maximum(bounds, tiny)
        if self.metric == "mahalanobis":
            bounds = bounds + self._whitening_errors(x, y)
        if self.metric in ("sqeuclidean", "cityblock") and not self.params:
            is_whole = (x == np.rint(x)).all() and (y == np.rint(y)).all()
            bounds[is_whole & (exact < _EXACT_INTEGERS[self.dtype])] = 0
        return bounds

    def _whitening_errors(self, x, y):
        """Return the error that the manual's page on accuracy admits for mahalanobis.

        Rows are whitened about a median of the references, and then rounded. So a pair errs by a
        few eps times the distances of its rows from that centre.
        """
        median = np.sort(y, axis=0)[[len(y) // 2]]
        of_x, of_y = (self._exact(median, rows)[0] for rows in (x, y))
        # The library's median is that of a sample, which may lie as far off as a typical row.
        return 4 * np.finfo(self.dtype).eps * (of_x[:, None] + of_y + 2 * np.median(of_y))

    def _take_in_reference(self, places):
        """Replace some rows of ``values`` and ``bounds`` by what the reference gives."""
        x = self.x[self.rows[places]]
        exact = self._exact(x, self.y)
        self._zero_the_diagonal(exact, self.rows[places])
        # Where the definition gives NaN, as for a zero row under cosine, conventions decide.
        is_defined = ~np.isnan(exact)
        self.values[places] = np.where(is_defined, exact, self.values[places])
        self.bounds[places] = self._bounds(self.values[places], x, self.y)

    def _assert_accurate(self, found, what, where=True):
        is_good = _is_within(found, self.values, self.bounds) | ~np.asarray(where)
        shown = {"row": self.rows[:, None], "got": found, "expected": self.values}
        _assert_all(is_good, what, **shown, allowed_error=self.bounds)

    def _assert_form(self, result, shape):
        assert (result.shape, result.dtype) == (shape, self.dtype), (result.shape, result.dtype)

    def _findable(self, skip_self, mask=None):
        """Return whether each checked row may find each column, under a mask that broadcasts."""
        is_findable = np.ones(self.values.shape, bool)
        if mask is not None:
            is_findable &= np.broadcast_to(mask, self.shape)[self.rows]
        if skip_self:
            is_findable[np.arange(len(self.rows)), self.rows] = False
        return is_findable

    def raise_to(self, floors):
        """Let each pair count with the larger of its distance and its entry of ``floors``."""
        self.direct = np.maximum(self.direct, floors[self.rows])
        self.values = np.maximum(self.values, floors[self.rows])

    def whole_direct_matrix(self):
        """Return all rows of the direct matrix."""
        is_whole = len(self.rows) == len(self.x)
        return self.direct if is_whole else self._direct(np.arange(len(self.x)))

    def typical_distances(self, share):
        """Return for each checked row the finite distance that this share of the row is within."""
        ordered = np.sort(np.where(np.isfinite(self.direct), self.direct, 0), axis=1)
        return ordered[:, int(share * (len(self.y) - 1))]

    def check_matrix(self, matrix, nan_at_edge_cases=False):
        """Check a matrix. SciPy's conventions give NaN in edge cases where others give a number."""
        self._assert_form(matrix, self.shape)
        found = matrix[self.rows]
        is_checked = ~self._undefined(np.isnan(found)) if nan_at_edge_cases else True
        self._assert_accurate(found, "The matrix is inaccurate", is_checked)
        if self.is_self and self.metric != "kl_divergence":
            assert_same_bits(found, matrix[:, self.rows].T)

    def _undefined(self, is_asked):
        """Return which of the pairs that are asked about have NaN by the metric's definition."""
        is_undefined = np.zeros(is_asked.shape, bool)
        for place in np.flatnonzero(is_asked.any(axis=1)):
            x, y = self.x[self.rows[[place]]], self.y[is_asked[place]]
            is_undefined[place, is_asked[place]] = np.isnan(self._exact(x, y)[0])
        return is_undefined

    def check_condensed(self, condensed):
        """Check the result of ``pdist``."""
        n = len(self.x)
        self._assert_form(condensed, (n * (n - 1) // 2,))
        i, j = self.rows[:, None], np.arange(n)
        is_upper = i < j
        found = condensed[np.where(is_upper, i * n - i * (i + 1) // 2 + j - i - 1, 0)]
        is_checked = is_upper & ~self._undefined(is_upper & np.isnan(found))
        self._assert_accurate(found, "The condensed matrix is inaccurate", is_checked)

    def check_kernel(self, kernel, gamma):
        """Check the matrix of ``exp(-gamma * distance)``."""
        self._assert_form(kernel, self.shape)
        found, limits = kernel[self.rows], np.finfo(self.dtype)
        with np.errstate(all="ignore"):
            low, high = (gamma * end for end in self._intervals())
            least = np.exp(-high - self.tolerance * (1 + abs(high))) - limits.tiny
            most = np.exp(-low + self.tolerance * (1 + abs(low))) + limits.tiny
        is_bad = (found < least) | (found > most) | (np.isnan(found) != np.isnan(self.values))
        is_bad &= ~(most > limits.max)
        _assert_all(~is_bad, "The kernel is inaccurate", got=found, least=least, most=most)

    def check_paired(self, distances):
        """Check the distances from row i of X to row i of Y."""
        self._assert_form(distances, (len(self.x),))
        is_partner = self.rows[:, None] == np.arange(len(self.y))
        self._assert_accurate(distances[self.rows, None], "A pair is inaccurate", is_partner)

    def _check_found(self, place, distances, indices, is_findable, limit):
        """Check one row's neighbours by the bounds. All that lie below ``limit`` must be there."""
        row, values, bounds = self.rows[place], self.values[place], self.bounds[place]
        assert len(set(indices.tolist())) == len(indices), f"Row {row} has a neighbour twice"
        _assert_all(is_findable[indices], f"Row {row} found what it may not", index=indices)
        _assert_all(
            _is_within(distances, values[indices], bounds[indices]),
            f"Row {row} has inaccurate neighbours",
            index=indices,
            got=distances,
            expected=values[indices],
        )
        np.testing.assert_array_equal(distances, np.sort(distances), f"Row {row} is not sorted")
        with np.errstate(invalid="ignore"):
            is_missed = is_findable & (values + bounds < limit)
        is_missed[indices] = False
        _assert_all(~is_missed, f"Row {row} missed neighbours", distance=values, limit=limit)

    def _sorted_columns(self, place, is_findable):
        order = np.argsort(self.direct[place], kind="stable")
        return order[is_findable[order]]

    def check_nearest(
        self, distances, indices, k, skip_self, mask=None, to_the_bit=True, max_distance=None
    ):
        """Check the k nearest of each row. Under a ``max_distance`` short lists must be padded."""
        self._assert_form(distances, (len(self.x), k))
        assert (indices.shape, indices.dtype) == (distances.shape, np.int64)
        is_findable = self._findable(skip_self, mask)
        for place, row in enumerate(self.rows):
            n_found = k if max_distance is None else np.count_nonzero(indices[row] != len(self.y))
            assert (distances[row, n_found:] == np.inf).all()
            assert (indices[row, n_found:] == len(self.y)).all()
            own_distances, own_indices = distances[row, :n_found], indices[row, :n_found]
            limit = own_distances[-1] if n_found == k else max_distance
            self._check_found(place, own_distances, own_indices, is_findable[place], limit)
            if max_distance is not None:
                assert (own_distances <= np.float64(max_distance)).all()
                is_findable[place] &= self.direct[place] <= np.float64(max_distance)
            if to_the_bit:
                columns = self._sorted_columns(place, is_findable[place])[:k]
                np.testing.assert_array_equal(own_indices, columns, f"In row {row}")
                assert_same_bits(own_distances, self.direct[place, columns])

    def check_counts(self, counts, radius, skip_self, mask=None):
        """Check the number of neighbours within a radius, which is a number or one for each row."""
        assert (counts.shape, counts.dtype) == ((len(self.x),), np.int64)
        radii = np.broadcast_to(radius, len(self.x))[self.rows, None]
        is_inside = self._findable(skip_self, mask) & (self.direct <= radii)
        np.testing.assert_array_equal(counts[self.rows], is_inside.sum(axis=1))

    def check_in_radius(self, graph, radius, skip_self, mask=None, to_the_bit=True):
        """Check a sorted radius graph. ``radius`` is a number, or has one for each query."""
        assert graph.format == "csr"
        self._assert_form(graph, self.shape)
        radii = np.broadcast_to(radius, len(self.x))
        is_findable = self._findable(skip_self, mask)
        for place, row in enumerate(self.rows):
            entries = slice(graph.indptr[row], graph.indptr[row + 1])
            distances, indices = graph.data[entries], graph.indices[entries]
            self._check_found(place, distances, indices, is_findable[place], radii[row])
            _assert_all(distances <= radii[row], f"Row {row} looked too far", got=distances)
            if to_the_bit:
                is_inside = is_findable[place] & (self.direct[place] <= radii[row])
                columns = self._sorted_columns(place, is_inside)
                # The order within a tie is not promised.
                ordered = indices[np.lexsort((indices, distances))]
                np.testing.assert_array_equal(ordered, columns, f"In row {row}")
                assert_same_bits(distances, self.direct[place, columns])

    def _intervals(self):
        """Return the least and the most that each distance may be."""
        is_finite = np.isfinite(self.values)
        bounds = np.where(is_finite, self.bounds, 0)
        return self.values - bounds, self.values + bounds

    def reduction_arguments(self, reduce, rng):
        """Return a transform, and weights or offsets, under which many pairs bear on the result."""
        median = np.sort(abs(self.typical_distances(0.5)))[len(self.rows) // 2]
        cap = float(median) if median > np.finfo(self.dtype).tiny else 1.0
        # The sign makes the near pairs decide, since the far ones are all clipped to one value.
        transform = Clipped(cap, sign=-1.0 if reduce in ("max", "logsumexp") else 1.0)
        if reduce in ("sum", "mean"):
            return {"transform": transform, "weights": rng.integers(1, 9, (len(self.y), 2)) / 4}
        return {"transform": transform, "offsets": rng.integers(-8, 9, len(self.y)) / 64}

    def check_reduction(self, found, reduce, skip_self, transform, weights=None, offsets=None):
        """Check a result of ``pairwise_reduce`` with the ``reduction_arguments``."""
        self._assert_form(found, (len(self.x), *np.shape(weights)[1:]))
        ends = [transform(end) for end in self._intervals()]
        low, high = np.minimum(*ends), np.maximum(*ends)
        rounding = self.tolerance * np.maximum(abs(low), abs(high)) + np.finfo(self.dtype).tiny
        if offsets is not None:
            low, high, rounding = low + offsets, high + offsets, self.tolerance
        is_kept = self._findable(skip_self)
        least = REDUCTIONS[reduce](low - rounding, is_kept, weights)
        most = REDUCTIONS[reduce](high + rounding, is_kept, weights)
        found = found[self.rows]
        is_good = ((least <= found) & (found <= most)) | (np.isnan(found) & np.isnan(least))
        _assert_all(is_good, f"The {reduce} is wrong", got=found, least=least, most=most)

    def histogram_edges(self):
        """Return increasing edges, of which all but the first are distances that occur."""
        ordered = np.unique(self.direct[np.isfinite(self.direct)]).astype(np.float64)
        edges = ordered[(np.array([0, 0.01, 0.05, 0.1, 0.3]) * len(ordered)).astype(int)]
        return np.unique([np.nextafter(edges[0], -np.inf), *edges])

    def expected_histogram(self, edges):
        """Return the counts of all pairs, or with one input of those above the diagonal."""
        matrix = self.whole_direct_matrix()
        if self.is_self:
            matrix = matrix[np.triu(np.ones(matrix.shape, bool), 1)]
        return np.histogram(matrix[np.isfinite(matrix)], edges)[0]

    def check_silhouettes(self, found, labels):
        """Check the silhouette of each row whose distances have a finite sum."""
        self._assert_form(found, (len(self.x),))
        is_member = labels[:, None] == np.unique(labels)
        is_own = is_member[self.rows]
        counts = is_member.sum(axis=0) - is_own
        is_other_row = self._findable(skip_self=True)

        inner, outer = [], []
        with np.errstate(all="ignore"):
            for end in self._intervals():
                terms = np.where(is_other_row, end, 0)
                sums = np.stack([terms[:, each].sum(axis=1) for each in is_member.T], axis=1)
                inner.append((sums / counts)[is_own])
                outer.append(np.where(is_own, np.inf, sums / counts).min(axis=1))
            corners = np.array([(b - a) / np.maximum(a, b) for a in inner for b in outer])
        corners[:, counts[is_own] == 0] = 0
        is_promised = np.isfinite(corners).all(axis=0)
        is_promised &= abs(self.values).sum(axis=1) <= np.finfo(self.dtype).max
        slack = 4 * self.tolerance * np.maximum(1, abs(corners).max(axis=0))
        least, most = corners.min(axis=0) - slack, corners.max(axis=0) + slack
        found = found[self.rows]
        is_good = ((least <= found) & (found <= most)) | ~is_promised
        _assert_all(is_good, "A silhouette is wrong", got=found, least=least, most=most)
        return np.count_nonzero(is_promised)

    def check_spanning_tree(self, tree, min_samples):
        """Check a tree against Kruskal's algorithm on the direct matrix."""
        assert_tree(tree, kruskal(self.whole_direct_matrix(), min_samples))
