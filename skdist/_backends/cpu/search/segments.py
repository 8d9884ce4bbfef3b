"""A run of references that is searched as one, and the direct scan that any run can fall back on.

A subclass keeps a structure that rules most pairs out. Those that remain are computed directly, so
a structure changes the speed of a search and never its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from skdist._backends.common.bounds import underflow_of
from skdist._backends.cpu.blocks import CACHED_BYTES, MAX_BLOCK_NS, fed_pairs, keeps_many
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._core.binding import Binding
from skdist._core.references import PreparedReferences
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import UNBATCHED, gen_slices, length, sample_rows
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.sinks.base import Sink
from skdist_kernels.cpu.sinks.selections import (
    NEAREST,
    NEAREST_OUTSIDE,
    NearestArguments,
    OutsideArguments,
    Selection,
)
from skdist_kernels.lazy import cached_property

_FILTERED_ROWS = 5
_INSERTION_NS = 30
_BOUNDING_STEP = 16
_SAMPLED_ROWS, _SAMPLED_VALUES = 512, 2**16


class Wanted(NamedTuple):
    """What a search wants, so that a structure can be tried for it.

    Attributes
    ----------
    new_arguments : a function from n to the sink's arguments for n queries that are thrown away.
    k, selection_ns : the length of a query's list, and the time to fill it without a tree.
    """

    sink: Selection
    new_arguments: Callable[[int], Any]
    k: int
    selection_ns: float

    @classmethod
    def nearest(cls, k: int, m: int, dtype: np.dtype) -> Wanted:
        def new_arguments(n: int) -> NearestArguments:
            return NearestArguments(0, 0, *NEAREST.new_lists(n, k, dtype), 0, 0)

        each = _INSERTION_NS + min(k, NEAREST.MAX_SORTED) / 8
        selection_ns = k * each + m if keeps_many(m, k) else 2 * k * each * math.log(m / k)
        return cls(NEAREST, new_arguments, k, selection_ns)


class Searched:
    """The references under one binding, and the route that measures them."""

    def __init__(self, binding: Binding, references: PreparedReferences) -> None:
        assert isinstance(binding.metric, BoundMetric)
        self.references, self.options, self.metric = references, binding.options, binding.metric
        self.route = route = binding.derive(DirectRoute)
        self.dtype, self.width = route.dtype, route.prepare.width
        self.prepare = route.prepare.centred_on(references.first)
        self.values = {**self.metric.values, "underflow": underflow_of(self.metric, self.dtype)}
        n_bytes = min(CACHED_BYTES, self.options.budget // 32)
        row_bytes = route.prepare.row_bytes + route.row_bytes + route.packed_bytes
        self.rows_at_once = max(n_bytes // row_bytes, 16)

    def rows(self, rows: slice) -> np.ndarray:
        """Prepared rows, of shape (rows, width)."""
        return self.prepare(self.references.operand, UNBATCHED, rows)[0]

    def offer(
        self, x: np.ndarray, y: np.ndarray, sink: Sink, arguments: Any, n_wanted: int
    ) -> None:
        """Compute every pair of prepared rows for a sink that keeps about ``n_wanted`` a query."""
        route, m = self.route, self.references.operand.n_rows
        # A tile only filters, and each pair that passes is computed again. All the near pairs
        # within a group would pass.
        if len(x) >= _FILTERED_ROWS and not (keeps_many(m, n_wanted) or sink is NEAREST_OUTSIDE):
            note_route(RouteName.FILTERING_TILE)
            tile_loop(route.formula, self.dtype, sink)(x, y, route.param_buffer, arguments)
            return
        for part in gen_slices(0, len(y), max(fed_pairs(self.options, self.dtype) // len(x), 64)):
            route.feed(x, y[part], sink, moved(arguments, part.start))


def moved(arguments: Any, n_columns: int) -> Any:
    """A sink's arguments for the block that starts so many columns further on."""
    if not n_columns:
        return arguments
    column0 = arguments.column0 + n_columns * getattr(arguments, "step", 1)
    return having_met(arguments._replace(column0=column0), n_columns)


@lru_cache(maxsize=64)
def shuffled(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count).astype(np.int64)


def having_met(arguments: Any, n_columns: int) -> Any:
    if isinstance(arguments, NearestArguments | OutsideArguments):
        return arguments._replace(n_met=arguments.n_met + n_columns)
    return arguments


class Segment:
    """The references in ``span``, of which a pair takes about ``pair_ns``."""

    def __init__(self, searched: Searched, span: slice) -> None:
        self.searched, self.span, self.n_rows = searched, span, length(span)
        self.pair_ns = searched.route.pair_ns * 3 / 4

    def every(self, step: int, first: int = 0) -> slice:
        return slice(self.span.start + first, self.span.stop, step)

    def sample(self, count: int | None = None, shift: float = 0) -> np.ndarray:
        """At least ``count`` evenly spaced rows, prepared. By default they take little memory."""
        count = count or min(_SAMPLED_ROWS, max(_SAMPLED_VALUES // self.searched.width, 16))
        rows = sample_rows(self.n_rows, count, shift)
        return self.searched.rows(self.every(rows.step, rows.start))

    def scan(self, x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int) -> Iterator[None]:
        """Offer all pairs that matter, in brief steps. ``arguments`` are for column 0."""
        return self.scan_directly(x, sink, arguments, n_wanted, self.every(1))

    def scan_directly(
        self, x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int, columns: slice
    ) -> Iterator[None]:
        searched, (start, stop, step) = self.searched, (columns.start, columns.stop, columns.step)
        n_columns = min(searched.rows_at_once, MAX_BLOCK_NS / searched.route.pair_ns / len(x))
        arguments = moved(arguments, start)._replace(step=step)
        for part in gen_slices(start, stop, math.ceil(n_columns) * step):
            y = searched.rows(slice(part.start, part.stop, step))
            searched.offer(x, y, sink, arguments, n_wanted)
            arguments = moved(arguments, len(y))
            yield

    @cached_property
    def drifts(self) -> bool:
        """Whether rows lie much nearer to their successors than to other rows."""
        step, searched = max(self.n_rows // 16, 2), self.searched
        rows, successors = (searched.rows(self.every(step, first))[:15] for first in (0, 1))
        values = searched.route.values(rows[None], successors[None])[0]
        return 2 * (values.diagonal() < values.diagonal(1).min() / 2).sum() > len(values)

    def bound_by_sample(self, x: np.ndarray, arguments: NearestArguments) -> None:
        """Give empty lists a bound, so that rows which draw ever nearer do not all enter them."""
        searched, k = self.searched, arguments.distances.shape[-1] + arguments.skip_self
        if arguments.allowed.size:
            return
        y = self.sample(min(self.n_rows // _BOUNDING_STEP, searched.rows_at_once))
        trial = Wanted.nearest(k, self.n_rows, searched.dtype).new_arguments(len(x))
        searched.offer(x, y[shuffled(len(y))], NEAREST, trial, k)
        NEAREST.set_bound(arguments, trial.distances.max(axis=1, keepdims=True))

    def last_distances(self, x: np.ndarray, k: int) -> np.ndarray:
        """The distance from each query to its k-th nearest row."""
        arguments = Wanted.nearest(k, self.n_rows, self.searched.dtype).new_arguments(len(x))
        for _ in self.scan_directly(x, NEAREST, arguments, k, self.every(1)):
            pass
        return arguments.distances.max(axis=1)
