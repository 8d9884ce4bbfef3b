"""Switches that choose the path of a call on the CPU, and fixtures that show which one it took."""

import functools
import math
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from costs import changed_costs
from samples import normal
from skdist._backends.common import expanded
from skdist._backends.cpu.search.prefilter import QuantizedSegment
from skdist._inputs.operand import DenseOperand
from skdist._metrics.registry import find_spec
from skdist._metrics.spec import Context
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.cpu.dense.shorts import ShortPacker
from skdist_kernels.cpu.dense.tile_loop import TileLoop
from skdist_kernels.cpu.search.code_loop import BudgetSlot
from skdist_kernels.cpu.search.tree_loop import TreeLoop

GUARDED = ["euclidean", "sqeuclidean", "cityblock", "cosine"]


def general_path():
    return changed_costs(fast_path={"is_enabled": False})


def on_general_path(function, *args, **keywords):
    with general_path():
        return function(*args, **keywords)


def on_fast_path(function, *args, **keywords):
    """Call a function, and fail unless the fast path serves it."""
    with recorded_routes() as taken:
        result = function(*args, **keywords)
    assert RouteName.FAST_PATH in taken, "The call took the general path."
    return result


@contextmanager
def recorded_tile_runs():
    """For each run of the tile loop: its kind, its pairs, and the pairs that it flagged."""
    runs, call = [], TileLoop.__call__

    def recorded(loop, x, y, param_buffer, arguments):
        flagged = call(loop, x, y, param_buffer, arguments)
        is_guarded = loop.formula.any_order and loop.formula.fallback
        kind = "guarded" if is_guarded else "direct"
        kind = "lattice" if isinstance(loop.tile.x, ShortPacker) else kind
        runs.append((kind, x.shape[-2] * y.shape[-2], flagged))
        return flagged

    with mock.patch.object(TileLoop, "__call__", recorded):
        yield runs


_HUGE = 10**9
_ALWAYS_THIN = {"thin_pairs_per_row": _HUGE, "max_thin_pairs": _HUGE}
_NEVER_THIN = {"thin_pairs_per_row": 0, "max_thin_pairs": 0, "max_thin_columns": 0}
_NO_FORM = {"min_rows": _HUGE, "min_rescaled_pairs": _HUGE**2}
_ANY_SIZE = {"min_features": 0, "min_rows": 0, "min_terms": 0, "max_recomputed_share": 1}

ROUTE_COSTS = {
    RouteName.PAIR_LOOP: {
        "routes": {**_ALWAYS_THIN, "min_across_items_per_row": _HUGE},
        "forms": _NO_FORM,
    },
    RouteName.ACROSS_ITEMS: {
        "routes": {**_ALWAYS_THIN, "min_across_items_per_row": 0, "max_across_terms": _HUGE},
        "forms": _NO_FORM,
    },
    RouteName.TILES: {"routes": {**_NEVER_THIN, "max_transposed_vectors": 0}, "forms": _NO_FORM},
    RouteName.TRANSPOSED_TILES: {
        "routes": {**_NEVER_THIN, "long_side_rows": 1, "max_transposed_vectors": _HUGE},
        "forms": _NO_FORM,
    },
    RouteName.GUARDED: {"forms": {**_ANY_SIZE, "max_lattice_denominator": 0}},
    RouteName.LATTICE: {
        "forms": {
            **_ANY_SIZE,
            "assumed_lattice_denominator": 1,
            "min_lattice_cosine_row_bytes": 0,
            "lattice_needs_fast_shorts": False,
        }
    },
    RouteName.RESCALED: {
        "forms": {
            "min_rescaled_pairs": 1,
            "rescaled_underflow_ratio": math.inf,
            "max_recomputed_share": 1,
        }
    },
}
"""For each dense route, the changes of costs under which any call that can take it does."""


@contextmanager
def forced_route(route, **forms):
    """Take a dense route at any size, and check that it ran. Keywords change ``costs().forms``."""
    sections = {**ROUTE_COSTS[route], "forms": {**ROUTE_COSTS[route]["forms"], **forms}}
    with general_path(), changed_costs(**sections), recorded_routes() as taken:
        yield
    assert route in taken


@contextmanager
def guarded_form():
    """Take a metric's guarded form at any size and on any data, and give the tile runs."""
    with forced_route(RouteName.GUARDED), recorded_tile_runs() as runs:
        yield runs


@contextmanager
def lattice_form(denominator):
    """The same for the form that rounds rows to multiples of 1 / ``denominator``."""
    forced = forced_route(RouteName.LATTICE, assumed_lattice_denominator=denominator)
    with forced, recorded_tile_runs() as runs:
        yield runs


def has_guarded_form(metric, n_features, dtype, **params):
    """Ask the metric's own record, so that a new metric is covered without a new test."""
    spec = find_spec(metric)
    if spec.takes_tables:
        return False
    if spec.fitter:
        n_rows = 2 if params.keys() >= set(spec.parameters) else n_features + 2
        params = spec.fitter([DenseOperand(normal(n_rows, n_features), "X")], params)
    bound = spec.build(Context(n_features, np.dtype(dtype)), **params)
    return expanded.guarded_formula(bound, "auto", 1, 10**6, 10**6, 10**6) is not None


def on_every_route(function, XA, XB, metric, **params):
    """Give the distinct results of the fast path, the general path and the guarded form."""
    operands = (XA,) if XB is None else (XA, XB)
    call = functools.partial(function, *operands, metric=metric, **params)
    results = [call(), on_general_path(call, method="direct")]
    own = {name: value for name, value in params.items() if name != "dtype"}
    if has_guarded_form(metric, XA.shape[-1], results[0].dtype, **own):
        with guarded_form():
            results.append(call())
    return list({result.tobytes(): result for result in results}.values())


@pytest.fixture
def tile_runs():
    with recorded_tile_runs() as runs:
        yield runs


@pytest.fixture
def code_scans(monkeypatch):
    """For each scan of codes: their bits, its pairs, and the pairs that it refined."""
    scans, scan = [], QuantizedSegment.scan_codes

    def recorded(segment, first_piece, x, sink, arguments, budget, progress):
        before = budget[BudgetSlot.PAIRS_LEFT]
        next_piece = scan(segment, first_piece, x, sink, arguments, budget, progress)
        n_pairs = len(x) * (next_piece - first_piece) * len(segment._order)
        gained = budget[BudgetSlot.GAIN_PER_PAIR] * n_pairs
        n_refined = before + gained - budget[BudgetSlot.PAIRS_LEFT]
        scans.append((segment.quantizer.code_type.bits, n_pairs, n_refined))
        return next_piece

    monkeypatch.setattr(QuantizedSegment, "scan_codes", recorded)
    return scans


@pytest.fixture
def tree_runs(monkeypatch):
    """For each run of the tree's loop that was no trial: its sink, and the steps that it took."""
    runs, call = [], TreeLoop.__call__

    def recorded(loop, *arguments):
        n_steps, n_done = call(loop, *arguments)
        if arguments[-1] > 1:
            runs.append((loop.sink, n_steps))
        return n_steps, n_done

    monkeypatch.setattr(TreeLoop, "__call__", recorded)
    return runs


@pytest.fixture
def always_guarded():
    with guarded_form():
        yield


@pytest.fixture(params=["fast", "general"])
def path(request):
    with changed_costs(fast_path={"is_enabled": request.param == "fast"}):
        yield
