"""The kinds of case. Each draws its input, calls public functions, and checks what they give.

To add a kind, write a function of a ``Case`` and mark it with ``@job``.
"""

import pickle

import numpy as np
import scipy.sparse
from scipy.spatial.distance import squareform

import reference
import skdist
from gradient_cases import NO_GRADIENT
from helpers import assert_same_bits
from oracle import REDUCTIONS
from reduced import assert_weighted_histogram
from service import Service
from soak.data import pick

JOBS = {}

# Each entry has a range for the number of queries, and one for the number of references.
_SMALL = (1, 40), (3, 60)
_SQUARE = (300, 2500), (400, 2500)
_LARGE_SQUARE = (2100, 3000), (2100, 3000)
_FEW_QUERIES = (1, 12), (1000, 40_000)
_MANY_QUERIES = (100, 1200), (2000, 30_000)
_TALL = (600, 20_000), (3, 20)
_MATRIX_SIZES = [_SMALL, _SQUARE, _SQUARE, _LARGE_SQUARE, _FEW_QUERIES, _TALL]
_SEARCH_SIZES = [_SMALL, _SQUARE, _FEW_QUERIES, _MANY_QUERIES, _MANY_QUERIES]
_FITTED_SIZES = [((20, 300), (300, 3000)), ((20, 300), (8500, 40_000))]
_SELF_SIZES = [((4, 60), (1, 1)), ((300, 2500), (1, 1)), _LARGE_SQUARE]

_SEARCHES_TO_EARN_AN_INDEX = 60


def job(function):
    JOBS[function.__name__] = function
    return function


def _draw_pair_or_self(case, sizes):
    """Draw two inputs, or a third of the time one."""
    if case.pick("one input", [False, False, True]):
        return case.draw(_SELF_SIZES, is_self=True)
    return case.draw(sizes)


def _draw_k(case, most):
    return case.pick("k", [k for k in (1, 1, 2, 5, 10, 10, 30, 129, 400) if k <= most])


def _draw_radius(case, oracle):
    """Return a distance that occurs, or one for each query, so that some pairs lie on the edge."""
    share = case.pick("share in radius", [0, 0.001, 0.01, 0.05])
    radii = oracle.typical_distances(share).astype(np.float64)
    if case.pick("radius for each query", [False, True]):
        return radii[oracle.rows.searchsorted(np.arange(oracle.shape[0]))]
    return float(np.sort(radii)[len(radii) // 2])


@job
def matrix(case):
    oracle = _draw_pair_or_self(case, _MATRIX_SIZES)
    keywords = case.keywords | {"method": case.pick("method", ["auto", "auto", "direct"])}
    found = skdist.pairwise_distances(case.X, case.Y, **keywords)
    oracle.check_matrix(found)
    other_resources = keywords | case.draw_resources()
    assert_same_bits(skdist.pairwise_distances(case.X, case.Y, **other_resources), found)
    if case.Y is not None:
        oracle.check_matrix(skdist.cdist(case.X, case.Y, **keywords), nan_at_edge_cases=True)


@job
def condensed(case):
    oracle = case.draw(_SELF_SIZES, is_self=True)
    found = skdist.pdist(case.X, **case.keywords)
    oracle.check_condensed(found)
    if case.metric != "kl_divergence":
        square = skdist.cdist(case.X, case.X, **case.keywords)
        assert_same_bits(found, square[np.triu(np.ones(square.shape, bool), 1)])


@job
def chunked(case):
    oracle = _draw_pair_or_self(case, _MATRIX_SIZES)
    keywords = case.keywords | {"working_memory": case.pick("chunk MiB", [0.3, 2, 20])}
    found = np.vstack(list(skdist.pairwise_distances_chunked(case.X, case.Y, **keywords)))
    oracle.check_matrix(found)
    assert_same_bits(found, skdist.pairwise_distances(case.X, case.Y, **case.keywords))


@job
def paired(case):
    case.draw_metric()
    n = case.size_between(2, 6000)
    case.draw_rows([((n, n), (n, n))])
    case.draw_container()
    found = skdist.paired_distances(case.X, case.Y, **case.keywords)
    case.oracle(case.x, case.y).check_paired(found)


@job
def batch(case):
    n_items = case.pick("items", [3, 40, 700])
    case.draw_metric()
    sizes = [((1, 3), (2, 4)), ((2, 30), (2, 30))] + [((100, 300), (100, 300))] * (n_items < 10)
    case.draw_rows(sizes, n_items=n_items)
    case.draw_container(only_arrays=True)
    x, y = (rows.reshape(n_items, -1, rows.shape[1]) for rows in (case.x, case.y))
    X, Y = case.contain(x), case.contain(y)
    k = _draw_k(case, y.shape[1])
    matrices = skdist.cdist(X, Y, **case.keywords)
    distances, indices = skdist.kneighbors(X, Y, k, **case.keywords)
    for item in {0, int(case.rng.integers(n_items)), n_items - 1}:
        oracle = case.oracle(x[item], y[item], max_terms=200_000)
        oracle.check_matrix(matrices[item], nan_at_edge_cases=True)
        oracle.check_nearest(distances[item], indices[item], k, skip_self=False)


@job
def nearest(case):
    oracle = _draw_pair_or_self(case, _SEARCH_SIZES)
    k = _draw_k(case, oracle.shape[1] - 1)
    found = skdist.kneighbors(case.X, case.Y, k, **case.keywords)
    oracle.check_nearest(*found, k, skip_self=oracle.is_self)
    if case.Y is not None:
        indices, distances = skdist.pairwise_distances_argmin_min(case.X, case.Y, **case.keywords)
        assert_same_bits([distances, indices], [found[0][:, 0], found[1][:, 0]])


@job
def in_radius(case):
    oracle = _draw_pair_or_self(case, _SEARCH_SIZES)
    radius = _draw_radius(case, oracle)
    graph = skdist.radius_neighbors(case.X, case.Y, radius, **case.keywords)
    oracle.check_in_radius(graph, radius, skip_self=oracle.is_self)


@job
def in_groups(case):
    """Search with the functions among groups, for padded lists, for a graph and for counts."""
    oracle = _draw_pair_or_self(case, _SEARCH_SIZES)
    n, m = oracle.shape
    n_groups = case.pick("groups", [1, 2, 7, m // 20 + 1, m])
    groups = case.rng.integers(n_groups, size=m)
    if case.pick("groups are regions", [False, True]):
        first_feature = (case.x if oracle.is_self else case.y)[:, 0].astype(np.float64)
        groups[first_feature.argsort()] = np.sort(groups)
    query_groups = groups if oracle.is_self else case.rng.integers(n_groups + 1, size=n)
    among = case.pick("among", ["same", "same", "other"])
    keywords = case.keywords | {"among": among, "groups": groups}
    if not oracle.is_self:
        keywords["query_groups"] = query_groups
    mask = (query_groups[:, None] == groups) == (among == "same")

    radius = _draw_radius(case, oracle)
    limit = case.pick("max_distance", [np.inf, float(np.max(radius))])
    k = _draw_k(case, 400)
    found = skdist.kneighbors(case.X, case.Y, k, max_distance=limit, **keywords)
    oracle.check_nearest(*found, k, oracle.is_self, mask, max_distance=limit)
    graph = skdist.radius_neighbors(case.X, case.Y, radius, **keywords)
    oracle.check_in_radius(graph, radius, oracle.is_self, mask)
    counts = skdist.count_neighbors(case.X, case.Y, radius, **keywords)
    oracle.check_counts(counts, radius, oracle.is_self, mask)


@job
def service(case):
    """Append, remove, reload and search among groups, in a random order."""
    # Under the first two the last bits depend on the first rows, and the others may give NaN.
    case.draw_metric(without=["mahalanobis", "gower", "nan_euclidean", "correlation", "spearman"])
    case.draw_rows(
        [((300, 30_000), (1, 1))], is_self=True, only_ordinary=case.metric != "euclidean"
    )
    case.draw_container(only_arrays=True)
    settings = {"dtype": case.dtype, **case.draw_resources()}
    Service(case.rng, case.x, case.contain, case.metric, case.params, **settings).run(6)


@job
def graph(case):
    """Search so many rows among themselves that the call builds the structures of a fit."""
    oracle = case.draw([((12_000, 25_000), (1, 1))], is_self=True)
    if case.notes["container"] == "csr":
        return  # The oracle would compute the whole matrix for the bits of a few rows.
    k = _draw_k(case, 30)
    oracle.check_nearest(*skdist.kneighbors(case.X, None, k, **case.keywords), k, skip_self=True)


def _draw_mask(case, references):
    """Return None, or a mask that is scattered, one run of rows, or one side of the data."""
    m = len(references)
    shape = case.pick("mask", [None, None, "scattered", "run", "side"])
    if shape is None:
        return None
    if shape == "scattered":
        order = case.rng.permutation(m)
    elif shape == "run":
        order = np.roll(np.arange(m), case.rng.integers(m))
    else:
        order = np.argsort(references[:, 0].astype(np.float64))
    mask = np.zeros(m, bool)
    mask[order[: 2 + int(m * case.pick("share allowed", [0.002, 0.1, 0.5, 0.95]))]] = True
    return mask


def _search_fitted(case, model, n_fitted, to_the_bit):
    """Search the estimator for some of the queries, or for its own rows."""
    references = case.y[:n_fitted]
    n_queries = case.pick("queries", [1, 3, len(case.x), len(case.x)] + [None] * (n_fitted < 5000))
    if n_queries is None:
        queries, oracle = None, case.oracle(references, None, max_terms=0)
    else:
        queries = case.contain(case.x[:n_queries])
        oracle = case.oracle(case.x[:n_queries], references, max_terms=0)
    mask = _draw_mask(case, references)
    how = {"skip_self": oracle.is_self, "mask": mask, "to_the_bit": to_the_bit}

    k = _draw_k(case, (n_fitted if mask is None else np.count_nonzero(mask)) - 1)
    oracle.check_nearest(*model.kneighbors(queries, k, mask=mask), k, **how)
    radius = _draw_radius(case, oracle)
    graph = model.radius_neighbors_graph(queries, radius, "distance", sort_results=True, mask=mask)
    oracle.check_in_radius(graph, radius, **how)


@job
def fitted(case):
    """Fit, then append rows and reload in a random order, and search after each step."""
    case.draw_metric()
    case.draw_rows(_FITTED_SIZES)
    case.draw_container()
    m = len(case.y)
    n_fitted = n_first = case.pick("first rows", [m, m - 1, m - 40, m // 2, 10])
    model = skdist.NearestNeighbors(**case.estimator_keywords).fit(case.contain(case.y[:n_first]))
    case.notes["steps"] = steps = []
    for _ in range(3):
        # Mahalanobis keeps the centre of the first rows, which changes its last bits.
        to_the_bit = case.metric != "mahalanobis" or n_fitted == n_first
        _search_fitted(case, model, n_fitted, to_the_bit)
        if n_fitted == m or case.rng.random() < 0.3:
            steps.append("pickle")
            model = pickle.loads(pickle.dumps(model))
            continue
        stop = min(n_fitted + pick(case.rng, [1, 300, m // 5, m]), m)
        steps.append(f"partial_fit to {stop}")
        model.partial_fit(case.contain(case.y[n_fitted:stop]))
        n_fitted = stop
        assert model.n_samples_fit_ == n_fitted


def _lists_of(graph):
    """Return the distances and indices of a graph whose rows all have one length."""
    shape = graph.shape[0], -1
    return graph.data.reshape(shape), graph.indices.astype(np.int64).reshape(shape)


def _check_transformed(model, result, oracle):
    if model.mode == "knn":
        oracle.check_nearest(*_lists_of(result), model.n_neighbors + 1, skip_self=False)
    elif model.mode == "radius":
        oracle.check_in_radius(result, model.radius, skip_self=False)
    elif model.mode == "distance":
        oracle.check_matrix(result)
    else:
        oracle.check_kernel(result, model.gamma_)


@job
def transformer(case):
    """Transform before and after enough searches for the transformer to build its index."""
    oracle = case.draw(_FITTED_SIZES)
    mode = case.pick("mode", ["knn", "knn", "knn", "radius", "radius", "distance", "kernel"])
    size = float(np.median(abs(oracle.typical_distances(0.5)).astype(np.longdouble)))
    model = skdist.PairwiseDistanceTransformer(
        mode=mode,
        n_neighbors=_draw_k(case, len(case.y) - 1),
        radius=float(np.sort(oracle.typical_distances(0.002))[len(oracle.rows) // 2]),
        gamma=1 / size if 1e-30 < size < 1e30 else 1.0,
        **case.estimator_keywords,
    )
    if len(case.y) < 3000:
        # A search measures a row against itself, which under russellrao does not give 0.
        own_rows = case.oracle(case.y, case.y if mode in ("knn", "radius") else None)
        _check_transformed(model, model.fit_transform(case.Y), own_rows)
    model.fit(case.Y)
    _check_transformed(model, model.transform(case.X), oracle)

    one_query = case.contain(case.x[:1])
    for _ in range(_SEARCHES_TO_EARN_AN_INDEX if mode in ("knn", "radius") else 0):
        model.transform(one_query)
    _check_transformed(model, model.transform(one_query), case.oracle(case.x[:1], case.y))
    _check_transformed(model, model.transform(case.X), oracle)
    _check_transformed(model, pickle.loads(pickle.dumps(model)).transform(case.X), oracle)


@job
def reduction(case):
    oracle = _draw_pair_or_self(case, [*_MATRIX_SIZES, _LARGE_SQUARE])
    reduce = case.pick("reduce", REDUCTIONS)
    skip_self = case.pick("exclude_self", [False, oracle.is_self])
    arguments = oracle.reduction_arguments(reduce, case.rng)
    keywords = case.keywords | arguments | {"exclude_self": skip_self}
    found = skdist.pairwise_reduce(case.X, case.Y, reduce, **keywords)
    oracle.check_reduction(found, reduce, skip_self, **arguments)
    other_resources = keywords | case.draw_resources()
    assert_same_bits(skdist.pairwise_reduce(case.X, case.Y, reduce, **other_resources), found)


@job
def reduction_by_item(case):
    """One pair of inputs serves several vectors of weights or offsets."""
    oracle = _draw_pair_or_self(case, _MATRIX_SIZES)
    reduce = case.pick("reduce", REDUCTIONS)
    skip_self = case.pick("exclude_self", [False, oracle.is_self])
    items = [
        oracle.reduction_arguments(reduce, case.rng) for _ in range(case.pick("items", [1, 3]))
    ]
    name = "weights" if "weights" in items[0] else "offsets"
    arguments = items[0] | {name: np.stack([item[name] for item in items])}
    keywords = case.keywords | arguments | {"exclude_self": skip_self}
    found = skdist.pairwise_reduce(case.X, case.Y, reduce, **keywords)
    for own, item in zip(found, items, strict=True):
        oracle.check_reduction(own, reduce, skip_self, **item)
    other_resources = keywords | case.draw_resources()
    assert_same_bits(skdist.pairwise_reduce(case.X, case.Y, reduce, **other_resources), found)


@job
def histogram(case):
    oracle = _draw_pair_or_self(case, _MATRIX_SIZES)
    edges = oracle.histogram_edges()
    keywords = case.keywords | {"method": "direct"}
    if oracle.is_self:
        distances = skdist.pdist(case.X, **keywords)
    else:
        distances = skdist.cdist(case.X, case.Y, **keywords)
    expected = np.histogram(distances[np.isfinite(distances)], edges)[0]
    found = skdist.pairwise_histogram(case.X, case.Y, bins=edges, **case.keywords)
    np.testing.assert_array_equal(found, expected, strict=True)

    spread = case.pick("spread of the weights", [0, 1, 20])
    u, v = (
        case.rng.normal(size=size) * case.rng.lognormal(0, spread, size) for size in oracle.shape
    )
    keywords = case.keywords | {"bins": edges, "weights": u if oracle.is_self else (u, v)}
    found = skdist.pairwise_histogram(case.X, case.Y, **keywords)
    if oracle.is_self:
        distances = squareform(distances, checks=False)
        v = u
    assert_weighted_histogram(found, distances, edges, u, v, is_upper=oracle.is_self)
    other_resources = keywords | case.draw_resources()
    assert_same_bits(skdist.pairwise_histogram(case.X, case.Y, **other_resources), found)


@job
def silhouette(case):
    oracle = case.draw(_SELF_SIZES, is_self=True)
    n = len(case.x)
    labels = case.rng.permutation(n) % case.pick("clusters", [2, 3, min(40, n - 1)])
    oracle.check_silhouettes(skdist.silhouette_samples(case.X, labels, **case.keywords), labels)


@job
def spanning_tree(case):
    """Check the tree, and that the transformer's connected graph holds it and the nearest."""
    sizes = [((8, 60), (1, 1)), ((300, 1500), (1, 1))]
    oracle = case.draw(sizes, is_self=True, without=["kl_divergence"])
    matrix = oracle.whole_direct_matrix()
    if np.isnan(matrix).any():
        return  # A tree may then be an error.
    min_samples = case.pick("min_samples", [1, 1, 2, 5])
    tree = skdist.minimum_spanning_tree(case.X, min_samples=min_samples, **case.keywords)
    oracle.check_spanning_tree(tree, min_samples)

    model = skdist.PairwiseDistanceTransformer(
        mode="connected", n_neighbors=min_samples, **case.estimator_keywords
    )
    graph = scipy.sparse.coo_array(model.fit_transform(case.X))
    is_edge = np.eye(len(matrix), dtype=bool)
    searched = matrix.copy()
    np.fill_diagonal(searched, case.oracle(case.x, case.x.copy()).whole_direct_matrix().diagonal())
    nearest = np.argsort(searched, axis=1, kind="stable")[:, : min_samples + 1]
    np.put_along_axis(is_edge, nearest, True, axis=1)
    is_edge[tree.tocoo().coords] = True
    is_edge |= is_edge.T
    assert graph.nnz == np.count_nonzero(is_edge)
    assert is_edge[graph.coords].all()
    stored = np.where(matrix == 0, np.finfo(matrix.dtype).tiny, matrix)
    assert_same_bits(graph.data, stored[graph.coords])


def _minkowski_slopes(x, Y, metric):
    """Return the derivatives, by the row x, of its distances to the rows of Y."""
    gaps = x - Y
    if metric == "cityblock":
        return np.sign(gaps)
    if metric == "sqeuclidean":
        return 2 * gaps
    lengths = np.sqrt((gaps * gaps).sum(axis=1, keepdims=True))
    return gaps / np.where(lengths > 0, lengths, 1)


def _check_minkowski_gradient(case, found, grad, x, y):
    """Hold some rows of a gradient to the contract's bound."""
    x, y = (rows.astype(case.dtype).astype(np.longdouble) for rows in (x, y))
    limits = np.finfo(case.dtype)
    for row in case.rng.integers(len(x), size=3):
        slopes = _minkowski_slopes(x[row], y, case.metric)
        size = abs(grad[row]) @ np.sqrt((slopes * slopes).sum(axis=1))
        error = np.sqrt(((found[row] - grad[row] @ slopes) ** 2).sum())
        distances = reference.distances(x[[row]], y, case.metric)
        is_normal = (distances == 0) | ((limits.tiny <= distances) & (distances <= limits.max))
        if is_normal.all() and size <= limits.max:
            allowed = reference.TOLERANCE[case.dtype] * size
            assert error <= allowed, f"Row {row} of a gradient errs by {error}, over {allowed}"


def _check_directional_derivative(case, found, grad, x, y, is_for_y):
    """Compare one row of a gradient, along a random direction, with central differences."""
    row = case.rng.integers(len(x))
    # A zero may be a kink, or the edge of the metric's domain.
    direction = case.rng.standard_normal(x.shape[1]) * np.minimum(abs(np.nan_to_num(x[row])), 1)
    step = np.longdouble(2.0**-32)
    moved = x[row].astype(np.longdouble) + step * np.array([direction, -direction])
    if is_for_y:
        ahead, behind = reference.distances(y, moved, case.metric, **case.params).T
    else:
        ahead, behind = reference.distances(moved, y, case.metric, **case.params)
    terms = grad[row] * (ahead - behind) / (2 * step)
    # The differences are good to about 1e-9 of a distance.
    allowed = max(1e-6, 100 * reference.TOLERANCE[case.dtype]) * abs(terms).sum()
    allowed += 1e-7 * abs(grad[row]) @ np.maximum(abs(ahead), 1)
    allowed += 10 * reference.TOLERANCE[case.dtype] * (abs(found[row]) @ abs(direction))
    error = abs(found[row] @ direction - terms.sum())
    assert error <= allowed, f"Row {row} of a gradient errs by {error}, over {allowed}"


@job
def gradient(case):
    case.draw_metric(without=NO_GRADIENT)
    while "missing_values" in case.variant.given:  # A step would move the marker.
        case.draw_metric(without=NO_GRADIENT)
    has_formula = (
        case.metric in ("euclidean", "sqeuclidean", "cityblock") and not case.variant.given
    )
    case.draw_rows([_SMALL, ((200, 1500), (200, 1500)), _TALL], only_ordinary=not has_formula)
    case.draw_container(only_arrays=True)
    grad = case.rng.standard_normal((len(case.x), len(case.y))).astype(case.dtype)
    keywords = case.keywords
    if case.pick("distances are given", [False, True]):
        keywords["distances"] = skdist.cdist(case.X, case.Y, **case.keywords)
    by_x, by_y = skdist.cdist_backward(grad, case.X, case.Y, **keywords)
    if has_formula:
        _check_minkowski_gradient(case, by_x, grad, case.x, case.y)
        _check_minkowski_gradient(case, by_y, grad.T, case.y, case.x)
    else:
        _check_directional_derivative(case, by_x, grad, case.x, case.y, is_for_y=False)
        _check_directional_derivative(case, by_y, grad.T, case.y, case.x, is_for_y=True)
