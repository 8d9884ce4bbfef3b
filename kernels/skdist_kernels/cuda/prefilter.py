"""A search that rules pairs out on tensor cores, and computes the others directly.

It works in rounds, on successively larger subsamples of the references. In each round
src/prefilter.cu lists the pairs that may be within a query's k-th distance so far, and
src/refine.cu computes those and sorts them in. Each subsample thus bounds the next, so few pairs
pass whatever the order of the references.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdist_kernels.cuda.filters import DeviceFilter
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel, ceil_div, team_grid
from skdist_kernels.cuda.neighbours import Neighbours
from skdist_kernels.cuda.panels import PANEL, Packer
from skdist_kernels.cuda.render import Scope
from skdist_kernels.expression import Expr, X, vector
from skdist_kernels.formula import BOUND, Formula, Parameters
from skdist_kernels.lazy import bounded_cache

_GROWTH = 11
"""Each round looks at this many times the references of the last, so about that times k pass.

It is a prime, because rows often come in a cycle of classes.
"""

# A thread block takes several tiles in a row, which spreads the cost of its start. It takes no more
# than _MAX_TILES_PER_BLOCK, and few enough to leave each multiprocessor this many blocks.
_BLOCKS_PER_PROCESSOR = 16
_MAX_TILES_PER_BLOCK = 16

_CENTRED = X - vector("centre")


def list_capacity(k: int) -> int:
    """Return the room for a query's k nearest and the pairs that pass one round.

    That is three times the number expected to pass, and more for a small k, where it varies most.
    """
    return _GROWTH * (3 * k + 32)


@dataclass(frozen=True)
class SearchState:
    """A block of queries in the middle of a search.

    Attributes
    ----------
    rows : array of shape (1, queries, features)
        The prepared queries.
    panels : array
        The same, centred and packed.
    pair_filter : DeviceFilter
        The pairs that these queries may find.
    k : int
        The number of neighbours wanted.
    found : Neighbours of shape (1, queries, capacity)
        The k nearest so far are at the front of each list, in order.
    counts : array of shape (1, 1, queries)
        The entries in use in each list. Between rounds that is k, unless the list has overflowed.
    """

    rows: DeviceArray
    panels: DeviceArray
    pair_filter: DeviceFilter
    k: int
    found: Neighbours
    counts: DeviceArray

    @property
    def has_overflowed(self) -> DeviceArray:
        """Whether each query must be searched again directly, as an array of shape (1, queries)."""
        return self.counts[0] != self.k


class PrefilterKernels:
    """The kernels of a prefiltered search under one formula.

    ``limit`` is an expression of ``BOUND``. The formula must exceed the bound wherever the squared
    euclidean distance exceeds the limit. The parameter buffers also hold the vector ``centre``,
    which should lie among the references.
    """

    def __init__(self, formula: Formula, limit: Expr, dtype: np.dtype) -> None:
        self.parameters = Parameters([*formula.roots, limit, _CENTRED])
        self._dtype = dtype
        self.pack = Packer(_CENTRED, self.parameters, dtype, n_parts=1)
        types = {"Real": dtype, "Element": dtype}

        scope = Scope(dtype, self.parameters)
        head = "inline Real squared_limit(ParamBuffer<Real> param_buffer, Real bound)"
        with scope.block(head, {BOUND: "bound"}):
            scope.write(f"return {scope.evaluate(limit)};")
        self.prefilter = Kernel("prefilter", types, scope.text)

        scope = Scope(dtype, self.parameters)
        scope.define_pair_value("pair_value", formula)
        self.refine = Kernel("refine", types, scope.text)

    def start(
        self,
        gpu: Gpu,
        rows: DeviceArray,
        param_buffers: DeviceArray,
        pair_filter: DeviceFilter,
        k: int,
    ) -> SearchState:
        """Return the state of some queries that have found nothing yet."""
        n_queries = rows.shape[1]
        shape = (1, n_queries, list_capacity(k))
        return SearchState(
            rows=rows,
            pair_filter=pair_filter,
            k=k,
            found=Neighbours.empty(gpu, shape, self._dtype, pair_filter.max_distance),
            counts=gpu.xp.full((1, 1, n_queries), k, np.int32),
            panels=self.pack(gpu, "x", rows, param_buffers),
        )

    def offer(
        self,
        gpu: Gpu,
        state: SearchState,
        y: DeviceArray,
        param_buffers: DeviceArray,
        first_index: int,
    ) -> None:
        """Search a block of references, whose indices start at ``first_index``."""
        # The first round takes every spacing-th reference. Nothing bounds it, so it must be small.
        spacings = [1]
        while y.shape[1] > spacings[-1] * _GROWTH * (state.k + 1):
            spacings.append(spacings[-1] * _GROWTH)

        for spacing in reversed(spacings):
            sample = y[:, ::spacing]
            is_first_round = spacing == spacings[-1]
            seen_spacing = 0 if is_first_round else _GROWTH
            self._list_candidates(gpu, state, sample, param_buffers, seen_spacing)
            self._refine_candidates(gpu, state, sample, param_buffers, first_index, spacing)

    def _list_candidates(
        self,
        gpu: Gpu,
        state: SearchState,
        sample: DeviceArray,
        param_buffers: DeviceArray,
        seen_spacing: int,
    ) -> None:
        """Append the rows of ``sample`` that pass the prefilter to each query's list.

        Every ``seen_spacing``-th row was in an earlier round, and is left out. 0 leaves out none.
        """
        n_columns = sample.shape[1]
        tiles_down = ceil_div(state.rows.shape[1], PANEL)
        tiles_across = ceil_div(n_columns, PANEL)
        wanted_blocks = _BLOCKS_PER_PROCESSOR * gpu.n_processors
        tiles_per_block = ceil_div(tiles_down * tiles_across, wanted_blocks)
        tiles_per_block = min(tiles_per_block, _MAX_TILES_PER_BLOCK)
        self.prefilter(
            gpu,
            tiles_down * ceil_div(tiles_across, tiles_per_block),
            state.panels,
            self.pack(gpu, "y", sample, param_buffers),
            param_buffers,
            n_columns,
            tiles_per_block,
            seen_spacing,
            state.k,
            state.found.distances,
            state.found.indices,
            state.counts,
        )

    def _refine_candidates(
        self,
        gpu: Gpu,
        state: SearchState,
        sample: DeviceArray,
        param_buffers: DeviceArray,
        first_index: int,
        spacing: int,
    ) -> None:
        """Compute the listed pairs directly, and keep each query's k nearest."""
        grid = team_grid(state.rows.shape[1], wanted_size=_GROWTH * state.k)
        self.refine(
            gpu,
            grid.n_blocks,
            state.rows,
            sample,
            param_buffers,
            first_index,
            spacing,
            *state.pair_filter,
            grid.team_size,
            state.k,
            state.found.distances,
            state.found.indices,
            state.counts,
        )


prefilter_kernels = bounded_cache(PrefilterKernels)
