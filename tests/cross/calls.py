"""The input of a case, and for each family of results the call that asks for it and its check."""

import pickle
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse

import gpus
import skdist
from costs import changed_costs
from cross.axes import CONTAINER_COSTS, merged_costs
from helpers import assert_same_bits
from oracle import Oracle
from reduced import assert_weighted_histogram
from routes import ROUTE_COSTS
from skdist._core.filters import Filter
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._core.searches import CountInRadius, InRadius, KNearest
from skdist._ops.entry import compute, make_call
from skdist._ops.pytorch.tensors import on_arrays
from skdist._utils.options import RawOptions
from skdist._utils.routes import RouteName, recorded_routes
from whole_range import default_arithmetic, domain_of, whole_range_rows

_N_QUERIES = 21
_K = 3
_N_GROUPS = 3
_REFERENCE_TERMS = 60_000
_LARGEST_PROJECTED = 1e290
"""Rows that spread over more than 1e300 get no projection."""
_DIRECT_LOOPS = ("pairs", "tiles")
_WITHOUT_TENSOR_CORES = {
    RouteName.CUDA_SPLIT_PRODUCT: RouteName.CUDA_EXPANDED,
    RouteName.CUDA_PREFILTER: RouteName.CUDA_TILES,
}
"""The route that a real GPU must take in place of each of these, if it has no tensor cores."""

# An index would merge the segments of so few rows into one.
_SEVERAL_SEGMENTS = {"search": {"min_segment_rows": 0}}
_NO_FAST_PATH = {"fast_path": {"is_enabled": False}}
_ALWAYS_DENSE = {"forms": {"densified_min_share": 0}}


def _costs_of(case):
    """Return the keywords of ``changed_costs`` that lead a case to its route."""
    changes = [CONTAINER_COSTS, _ALWAYS_DENSE, _SEVERAL_SEGMENTS, case.route.costs]
    # An estimator's fast path searches the same structures, so it may stay on, but copies no rows.
    takes_general_path = case.history.name == "no_estimator" or case.route.name == "NARROWED"
    if case.route.name != "FAST_PATH" and takes_general_path:
        changes.append(_NO_FAST_PATH)
    return merged_costs(*changes)


def on_host(result):
    """Return a result of any kind, or a tuple of them, as NumPy arrays or a SciPy graph."""
    if isinstance(result, tuple):
        return tuple(map(on_host, result))
    if isinstance(result, np.ndarray) or scipy.sparse.issparse(result):
        return result
    if hasattr(result, "compute"):
        return result.compute(scheduler="synchronous")
    return result.get() if hasattr(result, "get") else result.numpy()


def contained(container, rows, gpu):
    """Return the rows in a container of the axis."""
    return gpus.put(gpu, rows) if container.make is None else container.make(rows)


class Trial:
    """The rows, the arguments and the oracles of one case.

    Attributes
    ----------
    x, y : the rows as NumPy arrays. ``y`` is None if the case has one input.
    X, Y : the same rows in the case's container.
    keywords : the metric, its parameters and the options, as the functions take them.
    """

    def __init__(self, case, gpu):
        self.case, self._gpu = case, gpu
        self.rng = np.random.default_rng(zlib.crc32(str(case).encode()))
        self.dtype = case.arithmetic.dtype
        self.definition = case.metric.sample.metric
        self.x, self.y = self._draw_rows()
        self.references = self.x if self.y is None else self.y
        self.shape = self.x.shape[-2], self.references.shape[-2]
        self.X = self.contained(self.x)
        self.Y = None if self.y is None else self.contained(self.y)

        self.params = case.metric.sample.params(self.x.shape[-1])
        if "ranges" in self.params:
            # With ranges far below the gaps, every term would be capped at 1.
            sizes = abs(np.nan_to_num(self.x.astype(np.float64)))
            self.params["ranges"] = self.params["ranges"] * 2.0 ** np.frexp(np.median(sizes))[1]
            if case.stored.name == "bool":
                self.params["ranges"][:] = 1
        self.metric = case.metric.argument
        if case.metric.name == "function":
            self.metric = partial(self.metric, arithmetic=self.dtype)

        is_implied = case.container.keeps_dtype and self.dtype == default_arithmetic(self.x.dtype)
        is_on_gpu = case.engine.name == "cuda" or case.route.is_cuda
        self.options = {
            "dtype": None if is_implied else self.dtype,
            "device": "cuda" if is_on_gpu else "cpu",
        }
        if case.route.name == "SPLIT_INDEX":
            self.options["n_jobs"] = 3
        self.keywords = {"metric": self.metric, **self.params, **self.options}

    def contained(self, rows):
        return contained(self.case.container, rows, self._gpu)

    def _draw_rows(self):
        case, route = self.case, self.case.route
        m = route.n_references
        n = m if case.result.name == "paired" else min(_N_QUERIES, m - 2)
        width = {"haversine": 2, "precomputed": m}.get(case.metric.name)
        width = width or int(self.rng.choice(route.widths))
        n_items = max(route.n_items, 1)

        domain = domain_of(self.definition, self.dtype, width)
        if route.name in ("PROJECTED_CODES", "SELF_SEARCH"):
            domain = replace(domain, largest=min(domain.largest, _LARGEST_PROJECTED))
        sizes = {"typical_size": domain.largest / 2} if route.name == "RESCALED" else {}
        if route.loop in ("8 bits", "16 bits") and self.rng.random() < 0.75:
            # Many huge rows would stretch the grid of the codes, and then every pair would pass.
            sizes["rescaled_share"] = 1 / 32
        shape = n_items * (n + m), width
        rows = whole_range_rows(case.stored.dtype, shape, domain, self.rng, **sizes)
        if route.name == "LATTICE" and rows.dtype.kind not in "biu":
            # The ordinary rows become whole numbers, and the others must fail the guard.
            is_ordinary = abs(rows).max(axis=1) > 10
            rows[is_ordinary] = np.rint(rows[is_ordinary].astype(np.float64))

        rows = rows.reshape(n_items, n + m, width) if route.n_items else rows
        x, y = rows[..., :n, :].copy(), rows[..., n:, :].copy()
        if case.metric.name == "precomputed":
            y = np.where(np.tri(m, dtype=bool), y, y.T)
            np.fill_diagonal(y, 0)
        has_one_input = case.result.has_one_input or case.filter.skips_self
        return (y, None) if has_one_input else (x, y)

    def _direct_matrix(self, x, y, needs_bits):
        """Return the direct matrix of plain arrays, on the route's device if its bits matter."""
        route = self.case.route
        if route.name == "SPARSE":
            x, y = self.contained(x), self.contained(y)
        elif self.definition != "hamming":
            x, y = x.astype(self.dtype), y.astype(self.dtype)
        device = "cuda" if route.is_cuda and needs_bits else "cpu"
        keywords = self.keywords | {"dtype": self.dtype, "device": device, "method": "direct"}
        with changed_costs(**ROUTE_COSTS[RouteName.PAIR_LOOP]):
            return skdist.pairwise_distances(x, y, **keywords)

    def oracle(self, item=(), needs_bits=False):
        """Return the oracle for the input, or for one item of its batch."""
        x, references = self.x[item], self.references[item]
        return Oracle(
            X=x,
            Y=None if self.y is None else references,
            metric=self.definition,
            params=self.params,
            dtype=self.dtype,
            direct=self._direct_matrix(x, references, needs_bits).__getitem__,
            max_terms=_REFERENCE_TERMS,
            has_zero_diagonal=self.definition != "neg_inner_product",
        )

    @property
    def items(self):
        """The indices of the batch's items. Without a batch there is one, which is empty."""
        return list(np.ndindex(self.x.shape[:-2]))

    def on_route(self, function, *args, **keywords):
        """Call a function, assert that it takes the case's route, and return its host result."""
        with recorded_routes() as taken:
            result = on_host(function(*args, **keywords))
        expected = self.case.route.member
        if expected in _WITHOUT_TENSOR_CORES and not self._gpu.has_tensor_cores:
            expected = _WITHOUT_TENSOR_CORES[expected]
        assert expected in taken, f"It took {sorted(each.name for each in taken)}"
        return result

    def new_estimator(self, kind):
        params = dict(self.params)
        power = {"p": params.pop("p")} if "p" in params else {}
        return kind(metric=self.metric, metric_params=params, **power, **self.options)

    def estimator(self, kind, groups=None):
        """Return an estimator of that class, which has the references and the case's history."""
        model, rows, history = self.new_estimator(kind), self.references, self.case.history.name

        def labels(part):
            return {} if groups is None else {"groups": groups[part]}

        if history == "grown":
            # Each part has under half the rows of the one before, so their segments stay apart.
            for part in np.split(np.arange(len(rows)), [len(rows) * 7 // 10, len(rows) * 19 // 20]):
                model.partial_fit(self.contained(rows[part]), **labels(part))
            return model
        model.fit(self.contained(rows), **labels(slice(None)))
        if history == "thinned":
            # The first removal drops its rows, and the second only marks its row.
            model.remove(self.removed[1:]).remove(self.removed[0])
        return pickle.loads(pickle.dumps(model)) if history == "loaded" else model

    @property
    def removed(self):
        """The indices of the references that the case's history removes."""
        is_thinned = self.case.history.name == "thinned"
        return np.arange(2, self.shape[1] if is_thinned else 0, 4)


class _Filtering:
    """The arrays of a case's filter, and which pairs they leave to be found."""

    def __init__(self, trial):
        fields, rng = trial.case.filter.fields, trial.rng
        n, m = trial.shape
        self.skip_self = "skip_self" in fields
        self.arrays = {}
        self.is_findable = np.ones((n, m), bool)
        if "allowed" in fields:
            self.arrays["allowed"] = rng.permutation(m) % 3 > 0
            self.is_findable &= self.arrays["allowed"]
        if "among" in fields:
            among = "same" if trial.case.filter.name.startswith("same") else "other"
            query_groups, groups = (rng.permutation(size) % _N_GROUPS for size in (n, m))
            query_groups = groups if self.skip_self else query_groups
            self.arrays |= {"among": among, "query_groups": query_groups, "groups": groups}
            self.is_findable &= (query_groups[:, None] == groups) == (among == "same")
        self.is_findable[:, trial.removed] = False
        if self.skip_self:
            self.is_findable[trial.removed] = False
        if "floors" in fields:
            # Floors are distances that occur, so that some pairs are raised to a tie.
            oracle = trial.oracle(trial.items[0])
            near = oracle.typical_distances(0.1)
            self.arrays |= {"query_floors": rng.choice(near, n), "floors": rng.choice(near, m)}

    def oracle(self, trial, item=()):
        oracle = trial.oracle(item, needs_bits=True)
        if "floors" in self.arrays:
            oracle.raise_to(np.maximum.outer(self.arrays["query_floors"], self.arrays["floors"]))
        return oracle

    def promises(self, trial):
        """Return the keywords of the oracle's checks of a search."""
        case = trial.case
        # Mahalanobis whitens about a centre, which it takes from the rows of the first fit.
        to_the_bit = case.metric.name != "mahalanobis" or case.history.name not in (
            "grown",
            "thinned",
        )
        return {"skip_self": self.skip_self, "mask": self.is_findable, "to_the_bit": to_the_bit}

    @property
    def record(self):
        return Filter(skip_self=self.skip_self, **self.arrays)

    @property
    def is_public(self):
        """Whether the public functions take this filter."""
        return not self.arrays.keys() & {"allowed", "floors"}

    def keywords(self, *names):
        """Return the filter's arguments by these names, as the public searches take them."""
        names = set(names) - {"query_groups"} if self.skip_self else set(names)
        given = {"mask" if name == "allowed" else name: a for name, a in self.arrays.items()}
        return {name: value for name, value in given.items() if name in names}

    def fitted_search(self, trial, method):
        """Return a method of an estimator, with the filter's arguments."""
        model = trial.estimator(skdist.NearestNeighbors, self.arrays.get("groups"))
        return partial(getattr(model, method), **self.keywords("mask", "among", "query_groups"))

    def function(self, trial, function):
        """Return a public function, with the inputs, the metric and the filter's arguments."""
        keywords = self.keywords("among", "groups", "query_groups")
        return partial(function, trial.X, trial.Y, **trial.keywords, **keywords)


def _run_request(trial, request):
    """Run a search with a filter that no public function takes, as those functions would."""
    options = RawOptions(
        **trial.options, method="auto", n_jobs=None, working_memory=None, progress=False
    )
    call = make_call(trial.metric, trial.params, options, BATCHED_PAIRWISE)
    return on_arrays(lambda X, Y: compute(call, request, X, Y), X=trial.X, Y=trial.Y)


def matrix(trial):
    case = trial.case
    is_scipy = bool(case.route.n_items)
    if is_scipy:
        found = trial.on_route(skdist.cdist, trial.X, trial.Y, **trial.keywords)
    elif case.history.name == "no_estimator":
        found = trial.on_route(skdist.pairwise_distances, trial.X, trial.Y, **trial.keywords)
    elif trial.Y is None:
        model = trial.new_estimator(skdist.PairwiseDistanceTransformer)
        found = trial.on_route(model.fit_transform, trial.X)
    else:
        model = trial.estimator(skdist.PairwiseDistanceTransformer)
        found = trial.on_route(model.transform, trial.X)
    for item in trial.items:
        oracle = trial.oracle(item)
        oracle.check_matrix(found[item], nan_at_edge_cases=is_scipy)
        if case.route.loop in _DIRECT_LOOPS:
            assert_same_bits(found[item], oracle.whole_direct_matrix())


def condensed(trial):
    trial.oracle().check_condensed(trial.on_route(skdist.pdist, trial.X, **trial.keywords))


def paired(trial):
    found = trial.on_route(skdist.paired_distances, trial.X, trial.Y, **trial.keywords)
    trial.oracle().check_paired(found)


def _queries(trial):
    """Return what an estimator takes as queries, which is None for its own rows."""
    return None if trial.Y is None else trial.X


def nearest(trial):
    filtering = _Filtering(trial)
    oracles = {item: filtering.oracle(trial, item) for item in trial.items}
    k, limit = _K, None
    if trial.case.result.name == "padded_nearest":
        # The limit is a distance that occurs, under which some lists fill up and some do not.
        near = np.sort(oracles[trial.items[0]].typical_distances(0.1))
        k, limit = 2 * _K, float(near[len(near) // 2])
    elif filtering.is_findable.sum(axis=1).min() <= k:
        limit = np.inf

    if trial.case.history.name != "no_estimator":
        search = filtering.fitted_search(trial, "kneighbors")
        found = trial.on_route(search, _queries(trial), k, max_distance=limit)
    elif filtering.is_public:
        search = filtering.function(trial, skdist.kneighbors)
        found = trial.on_route(search, k, max_distance=limit)
    else:
        found = trial.on_route(_run_request, trial, KNearest(k, filtering.record, limit))
    distances, indices = found
    for item, oracle in oracles.items():
        promises = filtering.promises(trial)
        oracle.check_nearest(distances[item], indices[item], k, max_distance=limit, **promises)


def _radius(trial, oracle):
    """Each radius is a distance that occurs, so some pairs lie exactly on it."""
    radii = oracle.typical_distances(0.2).astype(np.float64)
    if trial.case.result.name == "in_radius":
        return float(np.sort(radii)[len(radii) // 2])
    return radii


def in_radius(trial):
    filtering = _Filtering(trial)
    oracle = filtering.oracle(trial)
    radius = _radius(trial, oracle)
    if trial.case.history.name != "no_estimator":
        search = filtering.fitted_search(trial, "radius_neighbors_graph")
        graph = trial.on_route(search, _queries(trial), radius, "distance", sort_results=True)
    elif filtering.is_public:
        graph = trial.on_route(filtering.function(trial, skdist.radius_neighbors), radius)
    else:
        parts = trial.on_route(_run_request, trial, InRadius(radius, filtering.record))
        graph = scipy.sparse.csr_array(parts, trial.shape)
    oracle.check_in_radius(graph, radius, **filtering.promises(trial))


def count(trial):
    filtering = _Filtering(trial)
    oracle = filtering.oracle(trial)
    radius = _radius(trial, oracle)
    if filtering.is_public:
        counts = trial.on_route(filtering.function(trial, skdist.count_neighbors), radius)
    else:
        counts = trial.on_route(_run_request, trial, CountInRadius(radius, filtering.record))
    oracle.check_counts(counts, radius, filtering.skip_self, filtering.is_findable)


def fold(trial):
    reduce, skip_self = trial.case.result.name, trial.case.filter.skips_self
    oracles = {item: trial.oracle(item) for item in trial.items}
    arguments = oracles[trial.items[0]].reduction_arguments(reduce, trial.rng)
    keywords = trial.keywords | arguments | {"exclude_self": skip_self}
    found = trial.on_route(skdist.pairwise_reduce, trial.X, trial.Y, reduce, **keywords)
    for item, oracle in oracles.items():
        oracle.check_reduction(found[item], reduce, skip_self, **arguments)

    # Each item then gets a vector of its own. Rows without a batch serve two vectors.
    name = "weights" if "weights" in arguments else "offsets"
    items = trial.items if trial.case.route.n_items else [(), ()]
    vectors = np.stack([trial.rng.permutation(arguments[name]) for _ in items])
    found = on_host(skdist.pairwise_reduce(trial.X, trial.Y, reduce, **keywords | {name: vectors}))
    for item, vector, own in zip(items, vectors, found, strict=True):
        oracles[item].check_reduction(own, reduce, skip_self, **arguments | {name: vector})


def histogram(trial):
    oracle = trial.oracle(needs_bits=True)
    edges = oracle.histogram_edges()
    found = trial.on_route(
        skdist.pairwise_histogram, trial.X, trial.Y, bins=edges, **trial.keywords
    )
    np.testing.assert_array_equal(found, oracle.expected_histogram(edges), strict=True)

    u, v = (trial.rng.standard_normal(size) for size in trial.shape)
    keywords = trial.keywords | {"bins": edges, "weights": v if oracle.is_self else (u, v)}
    found = trial.on_route(skdist.pairwise_histogram, trial.X, trial.Y, **keywords)
    row_weights = v if oracle.is_self else u
    matrix = oracle.whole_direct_matrix()
    assert_weighted_histogram(found, matrix, edges, row_weights, v, is_upper=oracle.is_self)


def silhouette(trial):
    oracle = trial.oracle()
    # The farthest rows get a label of their own, as they would outweigh all others in any mean.
    remoteness = np.sort(abs(oracle.whole_direct_matrix()), axis=1)[:, len(trial.x) // 2]
    labels = trial.rng.permutation(len(trial.x)) % _N_GROUPS
    labels[np.argsort(remoteness)[-len(labels) // 4 :]] = _N_GROUPS
    found = trial.on_route(skdist.silhouette_samples, trial.X, labels, **trial.keywords)
    assert oracle.check_silhouettes(found, labels) >= len(oracle.rows) // 2


def spanning_tree(trial):
    min_samples = int(trial.rng.choice([1, _K]))
    keywords = trial.keywords | {"min_samples": min_samples}
    tree = trial.on_route(skdist.minimum_spanning_tree, trial.X, **keywords)
    trial.oracle(needs_bits=True).check_spanning_tree(tree, min_samples)


_FAMILIES = {
    function.__name__: function
    for function in (
        *(matrix, condensed, paired, nearest, in_radius, count),
        *(fold, histogram, silhouette, spanning_tree),
    )
}


def run(case, gpu=None):
    """Make the case's call under its table of costs, and check the result."""
    with changed_costs(**_costs_of(case)):
        _FAMILIES[case.result.family](Trial(case, gpu))
