"""A search that rules pairs out on tensor cores, and computes the others directly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel, ceil_div, teams
from skdist_kernels.cuda.neighbours import Neighbours
from skdist_kernels.cuda.panels import PANEL, Packer
from skdist_kernels.cuda.render import Scope
from skdist_kernels.expression import Expr, X, vector
from skdist_kernels.formula import BOUND, Formula, Parameters
from skdist_kernels.lazy import bounded_cache

# Each round looks at this many times the references of the last, so about this many times k pass.
# It is a prime, as rows often come in a cycle of classes.
_GROWTH = 11
_CENTRED = X - vector("centre")
_BLOCKS_PER_PROCESSOR, _MAX_WALK = 16, 16


def capacity_for(k: int) -> int:
    """Room for a row's k nearest and for what passes a round, several times over."""
    return _GROWTH * (3 * k + 32)


@dataclass(frozen=True)
class Queries:
    """Rows (1, rows, features) in the middle of a search.

    Attributes
    ----------
    selves : (1, 1, rows), the index that each row leaves out; or empty.
    found : (1, rows, capacity), with the k nearest so far at the front.
    counts : (1, 1, rows). A row with any count but k overflowed, and needs a direct search.
    """

    rows: DeviceArray
    selves: DeviceArray
    k: int
    panels: DeviceArray
    found: Neighbours
    counts: DeviceArray


class PrefilterKernels:
    """For a ``formula`` that exceeds ``BOUND`` wherever the squared distance exceeds ``limit``.

    Its parameter buffers hold the vector ``centre``, which should lie among the references.
    """

    def __init__(self, formula: Formula, limit: Expr, dtype: np.dtype) -> None:
        self.parameters, self._dtype = Parameters([*formula.roots, limit, _CENTRED]), dtype
        self.pack = Packer(_CENTRED, self.parameters, dtype, n_parts=1)
        types = {"Real": dtype, "Element": dtype}
        scope = Scope(dtype, self.parameters)
        with scope.block(
            "inline Real limit(ParamBuffer<Real> param_buffer, Real bound)", {BOUND: "bound"}
        ):
            scope.write(f"return {scope.evaluate(limit)};")
        self.prefilter = Kernel("prefilter", types, scope.text)
        scope = Scope(dtype, self.parameters)
        scope.define_pair_value("pair_value", formula)
        self.refine = Kernel("refine", types, scope.text)

    def start(
        self, gpu: Gpu, rows: DeviceArray, param_buffers: DeviceArray, selves: DeviceArray, k: int
    ) -> Queries:
        n_rows = rows.shape[1]
        found = Neighbours.empty(gpu, (1, n_rows, capacity_for(k)), self._dtype)
        counts = gpu.xp.full((1, 1, n_rows), k, np.int32)
        return Queries(rows, selves, k, self.pack(gpu, "x", rows, param_buffers), found, counts)

    def offer(
        self, gpu: Gpu, queries: Queries, y: DeviceArray, param_buffers: DeviceArray, column0: int
    ) -> None:
        """Search the rows of ``y``, numbered from ``column0``, in successively larger subsamples.

        Each sample bounds the next, so few pairs pass whatever the order of the references.
        """
        k, found, spacings = queries.k, queries.found, [1]
        while y.shape[1] > spacings[-1] * _GROWTH * (k + 1):
            spacings.append(spacings[-1] * _GROWTH)
        n_rows = queries.rows.shape[1]
        down, (n_blocks, team_size) = ceil_div(n_rows, PANEL), teams(n_rows, _GROWTH * k)
        for spacing in reversed(spacings):
            sample, seen = y[:, ::spacing], 0 if spacing == spacings[-1] else _GROWTH
            across = ceil_div(sample.shape[1], PANEL)
            walk = min(ceil_div(down * across, _BLOCKS_PER_PROCESSOR * gpu.n_processors), _MAX_WALK)
            state = k, found.distances, found.indices, queries.counts
            panels = queries.panels, self.pack(gpu, "y", sample, param_buffers)
            columns = sample.shape[1], walk, seen
            self.prefilter(
                gpu, down * ceil_div(across, walk), *panels, param_buffers, *columns, *state
            )
            numbering = column0, spacing, queries.selves
            self.refine(
                gpu, n_blocks, queries.rows, sample, param_buffers, *numbering, team_size, *state
            )


prefilter_kernels = bounded_cache(PrefilterKernels)
