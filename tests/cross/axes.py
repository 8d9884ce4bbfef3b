"""The axes of the cross test. Each is a list of values, and the plainest value comes first."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.sparse

import gpus
import samples
import skdist
import structures
from oracle import REDUCTIONS
from registry import PLAIN_CASES
from routes import ROUTE_COSTS
from skdist._inputs.operand import DenseOperand
from skdist._metrics import METRICS
from skdist._metrics.spec import Context
from skdist._metrics.steps import RowMap
from skdist._utils.routes import RouteName
from whole_range import STORED_DTYPES


def merged_costs(*changes):
    """Join several sets of keywords for ``changed_costs``. A later number replaces an earlier."""
    merged = {}
    for sections in changes:
        for section, numbers in sections.items():
            merged[section] = merged.get(section, {}) | numbers
    return merged


@dataclass(frozen=True, eq=False)
class Value:
    """One value of an axis."""

    name: str


@dataclass(frozen=True, eq=False)
class Dtype(Value):
    """A dtype in which rows are stored, or in which the arithmetic is done."""

    dtype: np.dtype


STORED = [Dtype(name, dtype) for name, dtype in STORED_DTYPES.items()]
ARITHMETICS = [Dtype("in_float64", np.dtype(np.float64)), Dtype("in_float32", np.dtype(np.float32))]


@dataclass(frozen=True, eq=False)
class Container(Value):
    """A kind of object in which rows are passed.

    Attributes
    ----------
    make : a function from a NumPy array, or None for a GPU array, which the GPU makes.
    lacks : the stored dtypes that it cannot hold.
    has_batches : whether it may have more than two axes.
    keeps_dtype : whether the library can see the stored dtype, and so choose the arithmetic.
    """

    make: Callable | None
    lacks: tuple[str, ...] = ()
    has_batches: bool = True
    keeps_dtype: bool = True


def _masked(rows):
    is_missing = rows != rows
    return np.ma.masked_array(np.where(is_missing, np.ones_like(rows), rows), is_missing)


def _pandas_frame(rows):
    import pandas as pd

    # Its columns lie apart, as read_csv leaves them.
    return pd.DataFrame({f"x{k}": column.copy() for k, column in enumerate(rows.T)}, copy=False)


def _polars_frame(rows):
    import polars as pl

    return pl.DataFrame({f"x{k}": column.copy() for k, column in enumerate(rows.T)})


def _tensor(rows):
    import torch

    if rows.dtype.name == "bfloat16":
        return torch.tensor(rows.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(rows)


def _hdf5_dataset(rows):
    import h5py

    return h5py.File(io.BytesIO(), "w").create_dataset("rows", data=rows)


def _dask_array(rows):
    import dask.array as da

    # Two blocks of rows, of unequal lengths.
    return da.from_array(rows, (*rows.shape[:-2], rows.shape[-2] * 5 // 9 + 1, -1), name=False)


def _tuples(rows):
    return np.fromiter(map(tuple, rows), object)


_NOT_IN_C = ("bfloat16", "object")
CONTAINERS = [
    Container("array", np.ascontiguousarray),
    Container("strided", samples.LAYOUTS["column_step"]),
    Container("masked", _masked),
    Container("csr", scipy.sparse.csr_array, ("float16", *_NOT_IN_C), has_batches=False),
    Container("pandas", _pandas_frame, ("bfloat16", "longdouble"), has_batches=False),
    Container("polars", _polars_frame, ("float16", "longdouble", *_NOT_IN_C), has_batches=False),
    Container("tensor", _tensor, ("longdouble", "object")),
    Container("hdf5", _hdf5_dataset, _NOT_IN_C),
    Container("gpu_array", None, ("longdouble", *_NOT_IN_C)),
    Container("dask_array", _dask_array),
    Container("tuples", _tuples, has_batches=False, keeps_dtype=False),
]
# A small frame or file would be copied into one array, and its own operand would never run.
CONTAINER_COSTS = {"inputs": {"max_loaded_values": 0, "max_joined_values": 0}}


@dataclass(frozen=True, eq=False)
class Metric(Value):
    """What is passed as ``metric``.

    Attributes
    ----------
    argument : the name, ``skdist.Metric`` or function.
    sample : names the definition in ``reference``, and gives the parameters.
    has_formula : whether it is compiled into the kernels.
    is_euclidean, has_pruning_radius, has_own_guarded_form, has_only_maps
        The routes that its record opens.
    """

    argument: object
    sample: samples.Case
    has_formula: bool = True
    is_euclidean: bool = False
    has_pruning_radius: bool = False
    has_own_guarded_form: bool = False
    has_only_maps: bool = True

    @property
    def is_built_in(self):
        return self.name in METRICS


def _built_in(sample):
    """Read the routes off the metric's own record, so that a new metric needs no entry."""
    context = Context(n_features=2, dtype=np.dtype(np.float64))
    spec, params = METRICS[sample.metric], sample.params(2)
    if spec.fitter is not None:
        params = spec.fitter([DenseOperand(samples.normal(9, 2), "X")], params)
    bound = spec.build(context, **params)
    return Metric(
        name=sample.metric,
        argument=sample.metric,
        sample=sample,
        is_euclidean=bound.euclidean is not None,
        has_pruning_radius=bound.pruning_radius is not None,
        has_own_guarded_form=bound.guarded is not None,
        has_only_maps=all(isinstance(step, RowMap) for step in bound.steps),
    )


def _gap(x, y):
    return np.maximum(x, y) - np.minimum(x, y)


def _sum_of_gaps(x, y, arithmetic):
    """Return the cityblock distance of two rows, which come as they are stored."""
    x, y = (row.toarray() if scipy.sparse.issparse(row) else np.array(row) for row in (x, y))
    gaps = x.astype(arithmetic).astype(np.float64) - y.astype(arithmetic)
    return math.fsum(abs(gaps).flat)


METRIC_VALUES = [
    *map(_built_in, PLAIN_CASES),
    Metric("traced", skdist.Metric(_gap), samples.Case("cityblock")),
    Metric("function", _sum_of_gaps, samples.Case("cityblock"), has_formula=False),
    Metric("precomputed", "precomputed", samples.Case("precomputed"), has_formula=False),
]


@dataclass(frozen=True, eq=False)
class Result(Value):
    """A kind of result.

    Attributes
    ----------
    request : the name of the library's record for it.
    family : the function of ``calls`` that asks for it and checks it.
    has_one_input : whether it is always among the rows of one input.
    """

    request: str
    family: str
    has_one_input: bool = False


RESULTS = [
    Result("matrix", "Matrix", "matrix"),
    Result("square_matrix", "Matrix", "matrix", has_one_input=True),
    Result("condensed", "Condensed", "condensed", has_one_input=True),
    Result("paired", "Paired", "paired"),
    Result("nearest", "KNearest", "nearest"),
    Result("padded_nearest", "KNearest", "nearest"),
    Result("count", "CountInRadius", "count"),
    Result("in_radius", "InRadius", "in_radius"),
    Result("in_own_radii", "InRadius", "in_radius"),
    *(Result(name, "RowFold", "fold") for name in REDUCTIONS),
    Result("histogram", "Histogram", "histogram"),
    Result("silhouette", "Silhouette", "silhouette", has_one_input=True),
    Result("spanning_tree", "KNearest", "spanning_tree", has_one_input=True),
]


@dataclass(frozen=True, eq=False)
class Route(Value):
    """A route, and how to lead a small call to it.

    Attributes
    ----------
    costs : the keywords of ``changed_costs`` under which it is taken.
    serves : the families of the results that it computes.
    loop : names its kernel, which other routes may share.
    n_references, widths : the rows of Y, and the numbers of features of which a case takes one.
    n_items : the size of the batch, or 0 for none.
    """

    costs: dict
    serves: tuple[str, ...]
    loop: str
    n_references: int = 45
    widths: tuple[int, ...] = (5, 27)
    n_items: int = 0
    member: RouteName = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "member", RouteName[self.name])

    @property
    def is_cuda(self):
        return self.name.startswith("CUDA")


SEARCHES = ("nearest", "in_radius", "count")
_ALL_SEARCHES = (*SEARCHES, "spanning_tree")
_REDUCTIONS = ("fold", "histogram", "silhouette")
_EVERYTHING = ("matrix", "condensed", "paired", *_ALL_SEARCHES, *_REDUCTIONS)
_BLOCKS = tuple(family for family in _EVERYTHING if family != "paired")
_WHOLE_BLOCKS = tuple(family for family in _BLOCKS if family != "condensed")
# The searches and the histogram are defined by the bits of the direct form.
_ANY_FORM = ("matrix", "condensed", "fold", "silhouette")

_NO_STRUCTURE = structures.SETTINGS[RouteName.EVERY_PAIR]


def _storing(name, serves, loop, **sizes):
    """Return a route that stores blocks, which a search takes if it has no structure."""
    costs = merged_costs(_NO_STRUCTURE, ROUTE_COSTS[RouteName[name]])
    return Route(name, costs, serves, loop, **sizes)


def _searching(name, serves, loop, **sizes):
    return Route(name, structures.SETTINGS[RouteName[name]], serves, loop, **sizes)


_FUSED = {"fusion": {"min_pairs": 0, "min_side_rows": 0}}
_SYMMETRIC = {"reductions": {"min_symmetric_row_bytes": 0, "min_symmetric_thread_blocks": 0}}
# Each width is a kernel of its own on a GPU.
_ONE_WIDTH = (7,)

ROUTES = [
    _storing("PAIR_LOOP", _EVERYTHING, "pairs"),
    _storing("TILES", _BLOCKS, "tiles"),
    _storing("TRANSPOSED_TILES", _WHOLE_BLOCKS, "tiles"),
    _storing("ACROSS_ITEMS", ("matrix", "fold"), "pairs", n_references=6, n_items=9),
    _storing("GUARDED", _ANY_FORM, "guarded"),
    _storing("LATTICE", _ANY_FORM, "lattice"),
    _storing("RESCALED", (*_ANY_FORM, "histogram"), "rescaled"),
    Route(
        "FAST_PATH",
        {},
        ("matrix", "condensed", "paired", "nearest", "in_radius"),
        "pairs",
        n_references=12,
    ),
    Route("FUNCTION", {}, _EVERYTHING, "none"),
    Route("PRECOMPUTED", {}, _BLOCKS, "none"),
    _searching("SPARSE", _EVERYTHING, "sparse"),
    _searching("EVERY_PAIR", _ALL_SEARCHES, "tiles"),
    _searching("FILTERING_TILE", _ALL_SEARCHES, "filtering tile"),
    _searching("CODES_8", _ALL_SEARCHES, "8 bits", n_references=150),
    _searching("CODES_16", _ALL_SEARCHES, "16 bits", n_references=150),
    _searching("PROJECTED_CODES", _ALL_SEARCHES, "8 bits", n_references=150, widths=(27,)),
    _searching("SHARED_CODES", _ALL_SEARCHES, "8 bits", n_references=150),
    _searching("SPLIT_INDEX", ("nearest",), "8 bits", n_references=150),
    _searching("KD_TREE", (*_ALL_SEARCHES, "histogram"), "tree", n_references=150, widths=(3, 7)),
    _searching(
        "SELF_SEARCH", ("nearest", "spanning_tree"), "8 bits", n_references=150, widths=(27,)
    ),
    _searching(
        "SELF_SEARCH_IN_TREE", ("nearest", "spanning_tree"), "tree", n_references=150, widths=(3, 7)
    ),
    _searching("LISTED", SEARCHES, "listed"),
    _searching("NARROWED", SEARCHES, "tiles"),
    _searching("BATCHED_SEARCH", ("nearest",), "tiles", n_items=3),
    Route("CACHED_BLOCKS", {}, _REDUCTIONS, "tiles"),
    Route("FUSED_TILE", _FUSED, ("fold", "histogram"), "fused tile", widths=(3, 11)),
    # More than one run of 512 columns, so that a block lies off the diagonal.
    Route("SYMMETRIC_BLOCKS", _SYMMETRIC, ("fold", "silhouette"), "tiles", 530, widths=(5,)),
    Route("CUDA_TILES", {}, _EVERYTHING, "cuda tiles", widths=_ONE_WIDTH),
    Route(
        "CUDA_EXPANDED",
        gpus.ANY_PRODUCTS_ON_ORDINARY_CORES,
        ("matrix", "condensed"),
        "cuda expanded",
        widths=_ONE_WIDTH,
    ),
    Route(
        "CUDA_SPLIT_PRODUCT",
        gpus.ANY_PRODUCTS,
        ("matrix", "condensed"),
        "cuda split",
        widths=_ONE_WIDTH,
    ),
    Route(
        "CUDA_PREFILTER",
        gpus.ANY_PREFILTER,
        ("nearest", "spanning_tree"),
        "cuda prefilter",
        widths=_ONE_WIDTH,
    ),
]


@dataclass(frozen=True, eq=False)
class Filter(Value):
    """A limit on the pairs that count, given by the ``fields`` of the library's ``Filter``."""

    fields: tuple[str, ...] = ()

    @property
    def skips_self(self):
        return "skip_self" in self.fields

    @property
    def has_arrays(self):
        return bool(set(self.fields) - {"skip_self"})

    @property
    def has_rule(self):
        """Whether it is compiled into the sink."""
        return bool(set(self.fields) - {"skip_self", "allowed"})

    @property
    def is_narrowing(self):
        return "allowed" in self.fields or self.name.startswith("same")


_GROUPS = ("among", "query_groups", "groups", "has_fitted_groups")
FILTERS = [
    Filter("all_pairs"),
    Filter("skip_self", ("skip_self",)),
    Filter("mask", ("allowed",)),
    Filter("mask_and_skip_self", ("allowed", "skip_self")),
    Filter("same_group", _GROUPS),
    Filter("same_group_and_mask_and_skip_self", (*_GROUPS, "allowed", "skip_self")),
    Filter("other_groups", _GROUPS),
    Filter("other_groups_with_floors", (*_GROUPS, "query_floors", "floors")),
]

ENGINES = [Value("cpu"), Value("cuda"), Value("dask")]
HISTORIES = [
    Value("no_estimator"),
    Value("fitted"),
    Value("grown"),
    Value("loaded"),
    Value("thinned"),
]


class Case(NamedTuple):
    """One value of each axis."""

    route: Route
    result: Result
    filter: Filter
    engine: Value
    history: Value
    container: Container
    metric: Metric
    arithmetic: Dtype
    stored: Dtype

    def __str__(self):
        return "-".join(value.name for value in self)


AXES = Case(
    route=ROUTES,
    result=RESULTS,
    filter=FILTERS,
    engine=ENGINES,
    history=HISTORIES,
    container=CONTAINERS,
    metric=METRIC_VALUES,
    arithmetic=ARITHMETICS,
    stored=STORED,
)._asdict()
