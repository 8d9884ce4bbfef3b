"""What can meet in one call, what must meet beyond pairs, and which kernel a case compiles.

A rule's arguments are named after axes. It returns whether those values can meet, and its docstring
says why some cannot. Two values can meet if some whole case that holds them keeps every rule.
"""

from cross.axes import FILTERS, ROUTES, SEARCHES, STORED

RULES = []

_FAST = ("FAST_PATH", "SPLIT_INDEX")
_PROJECTING = ("PROJECTED_CODES", "SELF_SEARCH")
_CODES = ("CODES_8", "CODES_16", "PROJECTED_CODES")


def rule(function):
    RULES.append(function)
    return function


# What the contract offers.


@rule
def the_container_holds_the_dtype(container, stored):
    """Each container has only its own library's dtypes."""
    return stored.name not in container.lacks


@rule
def objects_need_a_function(container, metric):
    """Only a Python function can compare objects that are not rows of numbers."""
    return container.name != "tuples" or metric.name == "function"


@rule
def aitchison_needs_positive_values(metric, stored):
    """It refuses a zero, and bool rows without one are all the same."""
    return (metric.name, stored.name) != ("aitchison", "bool")


@rule
def precomputed_distances_are_a_dense_matrix(metric, result, container, history):
    """SciPy's functions and pairs take none, it cannot grow, and a sparse one is a graph."""
    if metric.name != "precomputed":
        return True
    takes_it = result.family not in ("condensed", "paired", "histogram")
    return takes_it and container.name != "csr" and history.name != "grown"


@rule
def a_tree_needs_symmetry(result, metric):
    """The Kullback-Leibler divergence is not symmetric."""
    return (result.name, metric.name) != ("spanning_tree", "kl_divergence")


@rule
def a_silhouette_needs_finite_distances(result, metric, stored):
    """Between bool rows, nearly every Kullback-Leibler divergence is infinite."""
    return (result.name, metric.name, stored.name) != ("silhouette", "kl_divergence", "bool")


@rule
def filters_are_for_searches(filter, result):
    """Beyond those, a fold may leave out the diagonal, and a histogram of one input does."""
    if filter.has_arrays:
        return result.family in SEARCHES
    return not filter.skips_self or result.family in (*SEARCHES, "fold", "histogram")


@rule
def what_the_estimators_give(history, result, filter):
    """NearestNeighbors lists neighbours, without floors. The transformer gives fixed matrices."""
    if history.name == "no_estimator":
        return True
    if result.family in ("nearest", "in_radius"):
        return "floors" not in filter.fields
    if result.name == "square_matrix":
        return history.name == "fitted"  # It comes from fit_transform.
    return result.name == "matrix" and history.name not in ("grown", "thinned")


@rule
def dask_runs_on_dask_arrays(engine, container):
    """The arrays choose this engine, and no option does."""
    return (engine.name == "dask") == (container.name == "dask_array")


@rule
def what_has_a_dask_form(engine, result, history):
    """The estimators, pdist and the spanning tree refuse Dask arrays."""
    has_form = history.name == "no_estimator" and result.name not in ("condensed", "spanning_tree")
    return engine.name != "dask" or has_form


@rule
def gower_takes_no_lazy_objects(engine, metric, stored):
    """It refuses them, as each block would decide for itself what kind of column it holds."""
    return (engine.name, metric.name, stored.name) != ("dask", "gower", "object")


@rule
def the_engine_runs_the_route(engine, route):
    """Dask's tasks run on either device. CUDA hands a precomputed matrix to the CPU."""
    if route.is_cuda:
        return engine.name != "cpu"
    return engine.name != "cuda" or route.name == "PRECOMPUTED"


@rule
def a_function_runs_on_the_cpu(engine, metric):
    """With device="cuda" it is an error."""
    return (engine.name, metric.name) != ("cuda", "function")


# What each route serves.


@rule
def the_route_serves_the_result(route, result):
    """A route is written for certain kinds of result."""
    return result.family in route.serves


@rule
def the_route_suits_the_metric(route, metric):
    """A route needs a certain form of the metric."""
    if not metric.has_formula:
        is_narrowed = (route.name, metric.name) == ("NARROWED", "function")
        return is_narrowed or route.name in (metric.name.upper(), "CACHED_BLOCKS")
    has_euclidean_codes = metric.is_euclidean and metric.has_pruning_radius
    match route.name:
        case "FUNCTION" | "PRECOMPUTED":
            return False
        case "GUARDED":
            return metric.is_euclidean or metric.has_own_guarded_form or metric.name == "cityblock"
        case "LATTICE":
            return metric.name in ("euclidean", "sqeuclidean", "cosine")
        case "RESCALED":
            return metric.name == "euclidean"
        case "CUDA_EXPANDED" | "CUDA_SPLIT_PRODUCT":
            return metric.is_euclidean
        case "CODES_8" | "CODES_16" | "SHARED_CODES":
            return has_euclidean_codes or metric.name == "cityblock"
        case "PROJECTED_CODES" | "SELF_SEARCH" | "CUDA_PREFILTER":
            return has_euclidean_codes
        case "KD_TREE" | "SELF_SEARCH_IN_TREE":
            return metric.has_pruning_radius
        case "SYMMETRIC_BLOCKS":
            return metric.is_built_in and metric.name != "kl_divergence"
        case "FAST_PATH" | "SPLIT_INDEX":
            return metric.is_built_in and metric.name != "gower"
    return True


@rule
def the_sparse_route_ignores_common_zeros(route, container, metric):
    """It takes sparse rows, under a metric to which a column of two zeros adds nothing."""
    counts_zeros = ("mahalanobis", "correlation", "spearman", "haversine", "aitchison")
    counts_zeros += ("nan_euclidean", "gower")
    return route.name != "SPARSE" or (container.name == "csr" and metric.name not in counts_zeros)


@rule
def a_guarded_form_of_its_own_is_for_float64(route, metric, arithmetic):
    """Canberra's form saves divisions, which are cheap enough in float32."""
    return (route.name, metric.name, arithmetic.name) != ("GUARDED", "canberra", "in_float32")


@rule
def rescaling_needs_squares_that_overflow(route, stored, arithmetic):
    """Values must reach the root of the arithmetic's largest number."""
    reaches_it = ["float64", "longdouble", "object"]
    if arithmetic.name == "in_float32":
        reaches_it += ["float32", "bfloat16", "int64", "uint64"]
    return route.name != "RESCALED" or stored.name in reaches_it


@rule
def tensor_cores_multiply_float32(route, arithmetic):
    """The split product has no float64 form."""
    return (route.name, arithmetic.name) != ("CUDA_SPLIT_PRODUCT", "in_float64")


@rule
def some_routes_need_a_narrow_filter(route, filter):
    """They skip the rows that a mask or a query's group leaves out."""
    return route.name not in ("LISTED", "NARROWED") or filter.is_narrowing


@rule
def the_filtering_tile_skips_no_group(route, filter):
    """The near pairs within a query's own group would all pass it, so they are stored instead."""
    return route.name != "FILTERING_TILE" or not filter.name.startswith("other_groups")


@rule
def the_self_search_has_one_input(route, result, filter, history):
    """Its queries are all the references, and each may find nearly all of those."""
    is_self = result.has_one_input or filter.name == "skip_self"
    return not route.name.startswith("SELF_SEARCH") or (is_self and history.name != "thinned")


@rule
def the_order_of_a_tree_is_for_one_array(route, history, container):
    """One tree must hold all the rows, and those must be quick to pick."""
    is_array = container.name in ("array", "strided", "tensor")
    return route.name != "SELF_SEARCH_IN_TREE" or (is_array and history.name != "grown")


@rule
def own_rows_after_a_removal_have_no_index(route, history, filter):
    """They are searched in a copy that lacks the removed rows, so no projection is at hand."""
    return not (route.name in _PROJECTING and history.name == "thinned" and filter.skips_self)


@rule
def shared_codes_are_for_one_call(route, history):
    """Fitted rows have an index in their place."""
    return route.name != "SHARED_CODES" or history.name == "no_estimator"


@rule
def some_routes_read_rows_where_they_are(route, history, container, stored, metric):
    """Their kernels take a plain array, and can run only the steps that map each feature."""
    is_for_one_call = route.name in _PROJECTING and history.name == "no_estimator"
    if route.name not in ("LISTED", "SHARED_CODES") and not is_for_one_call:
        return True
    is_plain = container.name in ("array", "tensor", "dask_array")
    is_number = stored.name not in ("bool", "longdouble", "object")
    if stored.name == "bfloat16":  # Only PyTorch's is read in place.
        is_number = container.name == "tensor"
    return (
        is_plain and is_number and metric.has_only_maps and metric.name not in ("gower", "hamming")
    )


@rule
def an_index_has_codes_of_dense_rows(route, history, container):
    """Sparse references would have to be kept dense, to be refined."""
    is_coded = route.name in (*_CODES, "SELF_SEARCH")
    return not is_coded or history.name == "no_estimator" or container.name != "csr"


@rule
def batches_are_arrays(route, container, history):
    """Frames, sparse matrices and the estimators have no batch axes."""
    return not route.n_items or (container.has_batches and history.name == "no_estimator")


@rule
def some_batches_are_searched_by_item(route, engine, metric):
    """On Dask each item has tasks of its own, and some metrics estimate parameters for each."""
    is_by_item = engine.name == "dask" or metric.name in ("mahalanobis", "seuclidean", "gower")
    return route.name != "BATCHED_SEARCH" or not is_by_item


@rule
def some_routes_need_a_whole_block(route, result, filter):
    """Of one input only the upper triangle is computed, which these two routes cannot store."""
    is_triangle = result.name == "square_matrix" or (result.name == "histogram" and filter.fields)
    return route.name not in ("TRANSPOSED_TILES", "ACROSS_ITEMS") or not is_triangle


@rule
def symmetric_blocks_need_one_input(route, result, filter):
    """A block serves its transpose only among the rows of one input."""
    return route.name != "SYMMETRIC_BLOCKS" or result.has_one_input or filter.skips_self


@rule
def the_fast_path_takes_plain_arrays(route, container, engine):
    """It leaves all else to the general path."""
    is_plain = container.name in ("array", "strided") and engine.name == "cpu"
    return route.name not in _FAST or is_plain


@rule
def the_fast_path_converts_few_floats(route, result, history, arithmetic, stored):
    """Its test for NaN reads the arithmetic's dtype. Only queries of an index are converted."""
    if route.name not in _FAST or stored.dtype.kind in "biu":
        return True
    has_index = history.name != "no_estimator" and result.family in SEARCHES
    return stored.dtype.kind == "f" if has_index else stored.dtype == arithmetic.dtype


@rule
def the_fast_path_takes_no_nan(route, result, metric, stored):
    """Float rows under nan_euclidean have missing values. Only pdist does not test for them."""
    has_nan = metric.name == "nan_euclidean" and stored.dtype.kind not in "biu"
    return route.name not in _FAST or not has_nan or result.name == "condensed"


@rule
def the_fast_path_has_two_searches(route, result, filter, history, metric):
    """One finds the nearest in plain arrays. One takes queries, each by itself, to an index."""
    if route.name not in _FAST or result.family not in SEARCHES:
        return True
    if history.name == "no_estimator":
        return (route.name, result.name) == ("FAST_PATH", "nearest") and not filter.has_arrays
    return not filter.skips_self and metric.name != "mahalanobis"


@rule
def the_fast_path_does_not_encode(route, history, metric, arithmetic, stored):
    """Hamming replaces values by their ranks if the arithmetic would round them.

    For an index that is told by the dtype, and for plain arrays of floats by the values.
    """
    if route.name not in _FAST or metric.name != "hamming":
        return True
    if stored.dtype.kind in "iu":
        return stored.dtype.itemsize < arithmetic.dtype.itemsize
    return history.name == "no_estimator" or stored.dtype.itemsize <= arithmetic.dtype.itemsize


def required_meetings():
    """Yield what must meet beyond pairs, as dictionaries from axes to the names of values.

    One that cannot meet is passed over.
    """
    for stored in STORED:
        # These kernels read rows as they are stored, and convert each value themselves.
        for route in _CODES:
            plain = {"container": "array", "metric": "euclidean", "history": "fitted"}
            yield {"stored": stored.name, "route": route, **plain}
        yield {"stored": stored.name, "container": "gpu_array", "route": "CUDA_TILES"}
        # Hamming compares values before they are converted.
        yield {"stored": stored.name, "metric": "hamming", "history": "grown"}
    # Each structure applies each filter by itself, for the two sinks that list.
    for route in ROUTES:
        for filter in FILTERS:
            for result in ("nearest", "in_radius"):
                yield {"route": route.name, "filter": filter.name, "result": result}


def kernel_of(route, result, filter, history):
    """Name what a case compiles for its metric and arithmetic, so that cases can share it."""
    if history.name != "no_estimator" and result.family in SEARCHES:
        return route.loop, "the searches of fit"
    if route.loop in ("pairs", "tiles", "guarded", "lattice", "rescaled", "none"):
        return route.loop, "a stored block"
    if result.family in ("matrix", "condensed"):
        return route.loop, "a stored block"
    sink = result.name if result.family == "fold" else result.family
    return route.loop, sink, filter.name if filter.has_rule else None
