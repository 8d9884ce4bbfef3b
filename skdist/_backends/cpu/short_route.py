"""A metric's route for calls on plain arrays that take a few milliseconds at most."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from skdist._backends.common.expanded import guarded_formula, trial_rows
from skdist._backends.cpu.blocks import MIN_THREADED_NS, threads_for
from skdist._backends.cpu.direct import ITEM_NS, DirectRoute
from skdist._backends.cpu.guarded import GuardedRoute
from skdist._backends.cpu.preparation import Preparation
from skdist._inputs.operand import DenseOperand
from skdist._metrics import find_spec
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.steps import Whiten
from skdist._utils.cache_keys import from_cache_key
from skdist._utils.chunking import sample_rows
from skdist._utils.options import FLOAT32, FLOAT64, MIB
from skdist._utils.threads import run_tasks
from skdist_kernels.layout import Layout

_MAX_TINY, _EXACT_INTEGERS = 200, 2**53
_MAX_NS, _MIN_PAIRS_A_ROW = 8_000_000, 100
MAX_SCRATCH = 4 * MIB
"""This route does not look up ``working_memory``, so it keeps well within the bound's margin."""


class ShortRoute:
    """All that can be decided before the rows are known.

    Attributes
    ----------
    needs_values : whether a call must go through ``admits``, and perhaps ``preparation_for``.
    prepare : for aligned C-contiguous rows, or None if those are ready as they are.
    max_tiny : the most pairs that can go to ``pair_loop`` with no further thought.
    """

    def __init__(self, spec: MetricSpec, metric: BoundMetric, given: np.dtype, width: int) -> None:
        self.metric, self.dtype, self.n_features = metric, _result_dtype(given), width
        self.direct = direct = DirectRoute(metric, self.dtype, width)
        self.param_buffer, self.pair_loop = direct.param_buffer, self._compile_and_call
        self.spec, self._may_warn = spec, bool(spec.check_input) and not spec.checks_dtype_only
        self._may_round = bool(spec.encode) and given.kind in "iu" and given.itemsize == 8
        has_checks = self._may_warn or self._may_round or spec.non_negative_input
        self.needs_values = has_checks or spec.samples_references
        self.prepare = direct.prepare.for_c_order(given)
        affordable = MIN_THREADED_NS / (direct.pair_ns + 2 * direct.row_ns)
        self.max_tiny = min(_MAX_TINY, int(affordable))

    def _compile_and_call(self, arguments: tuple[Any, ...]) -> None:
        self.pair_loop = self.direct.pair_loop
        self.pair_loop(arguments)

    def admits(self, params: Params, **arrays: np.ndarray) -> bool:
        """False if the general path must look at these values, to refuse or to encode them."""
        lowest = 0 if self.spec.non_negative_input else -_EXACT_INTEGERS
        if self._may_round or self.spec.non_negative_input:
            for array in arrays.values():
                if not np.minimum.reduce(array, None, initial=0) >= lowest:
                    return False
                if self._may_round and np.maximum.reduce(array, None, initial=0) > _EXACT_INTEGERS:
                    return False
        for name, array in arrays.items() if self._may_warn else ():
            self.spec.check_values(DenseOperand(array, name), params)
        return True

    def preparation_for(self, references: np.ndarray) -> Preparation:
        """For a metric that samples the references, of which there must be one at least."""
        sample = references[sample_rows(len(references))]
        steps = [s.centred_on(sample) if isinstance(s, Whiten) else s for s in self.metric.steps]
        return Preparation(replace(self.metric, steps=tuple(steps)), self.dtype, self.n_features)

    def direct_ns(self, n_items: int, n: int, m: int) -> float:
        """About the time for such a job, or infinity if it calls for a trial of a guarded form."""
        direct = self.direct
        if guarded_formula(self.metric, n_items, n, m, direct.prepare.width):
            return math.inf
        return n_items * (n * m * direct.pair_ns + (n + m) * direct.row_ns + ITEM_NS)

    def can_share_out(self, XA: np.ndarray, XB: np.ndarray | None, duration: float) -> bool:
        """Whether a call that is worth some threads would gain nothing from the general path."""
        Y = XA if XB is None else XB
        n, m = XA.shape[-2], Y.shape[-2]
        is_ready = self.prepare is None and XA.flags.carray and Y.flags.carray
        # Here rows are prepared all at once, on one thread.
        if duration > _MAX_NS or not (is_ready or n * m >= (n + m) * _MIN_PAIRS_A_ROW):
            return False
        could_be_halved = XB is not None and n == m and not (XA[-1] != XB[-1]).any()
        return self.direct.scratch_bytes(n, m) <= MAX_SCRATCH and not could_be_halved

    def _fastest(self, x: np.ndarray, y: np.ndarray) -> DirectRoute | GuardedRoute:
        formula = guarded_formula(self.metric, 1, len(x), *y.shape)
        if formula is None:
            return self.direct
        rows, columns = trial_rows(len(x), len(y), self.n_features)
        guarded = GuardedRoute(formula, self.metric, y[columns])
        return guarded if guarded.is_faster_for(x[rows]) else self.direct

    def fill(self, x: np.ndarray, y: np.ndarray, out: np.ndarray, duration: float) -> None:
        """Fill a matrix, or a condensed one, from prepared rows, on the threads that it repays."""
        n_threads = threads_for(duration, None)
        _store_all(self._fastest(x, y), _even_blocks(x, y, out, n_threads))

    def fill_items(self, x: np.ndarray, y: np.ndarray, sink: tuple[Any, ...], count: int) -> None:
        """Fill a batch from prepared rows, on ``count`` threads."""
        top, left, out, *rest = sink
        edges = pairwise(len(x) * part // count for part in range(count + 1))
        _store_all(self.direct, [(x[a:b], y[a:b], (top, left, out[a:b], *rest)) for a, b in edges])


def _store_all(route: DirectRoute | GuardedRoute, blocks: list[Any]) -> None:
    """On a thread for each block."""

    def work(block: tuple[Any, ...]) -> Iterator[int]:
        route.store(*block)
        yield 0

    run_tasks(work, blocks, len(blocks))


def _even_blocks(x: np.ndarray, y: np.ndarray, out: np.ndarray, count: int) -> list[Any]:
    """The rows, columns and sink of ``count`` blocks with about as many pairs each."""
    n, m, shares = len(x), len(y), [part / count for part in range(count + 1)]
    if out.ndim == 1:
        edges = pairwise(round(n - n * math.sqrt(1 - share)) for share in shares)
        return [(x[a:b], y[a:], (a, a, out, Layout.CONDENSED, n)) for a, b in edges]
    if n >= m // 4:
        edges = pairwise(round(n * share) for share in shares)
        return [(x[a:b], y, (a, 0, out, Layout.FULL, n)) for a, b in edges]
    edges = pairwise(round(m * share) for share in shares)
    return [(x, y[a:b], (0, a, out, Layout.FULL, n)) for a, b in edges]


def _result_dtype(given: np.dtype) -> np.dtype:
    return FLOAT32 if given == FLOAT32 else FLOAT64


def is_read_plainly(given: np.dtype) -> bool:
    return given in (FLOAT32, FLOAT64) or given.kind in "biu"


def short_route(
    metric: str, given: np.dtype, width: int, sklearn: bool = False, /, **keys: Any
) -> ShortRoute | None:
    """The route for rows of that dtype and width, and frozen parameters, if the metric has one."""
    spec, params = find_spec(metric), from_cache_key(keys)
    if spec.takes_tables or not is_read_plainly(given):
        return None
    if spec.fitter and any(params.get(name) is None for name in spec.parameters):
        return None
    spec.check_names(params)
    if spec.checks_dtype_only:
        spec.check_values(DenseOperand(np.empty((0, width), given), ""), params)
    context = Context(width, _result_dtype(given), sklearn, boolean=given.kind == "b")
    bound = spec.build(context, **params)
    return ShortRoute(spec, bound, given, width) if isinstance(bound, BoundMetric) else None
