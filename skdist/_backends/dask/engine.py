"""The Dask engine: one task for each pair of blocks, and a tree of merges for a reduction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, ClassVar, NoReturn

import dask.array as da
import numpy as np
from dask.delayed import Delayed

import dask
from skdist._backends.common.engine import Drivers
from skdist._backends.dask import fitting, layout, tasks
from skdist._backends.dask.graph import Graph, Key, check_task_count
from skdist._backends.dask.layout import Sizes
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import (
    Condensed,
    Engine,
    Matrix,
    Paired,
    Reduction,
    Request,
    Result,
    as_result,
)
from skdist._core.results import graph_index_dtype
from skdist._core.searches import CountInRadius, InRadius, KNearest
from skdist._core.silhouette import Silhouette
from skdist._inputs.dask_array import DaskOperand, no_dask_form
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED
from skdist._utils.memory import GRAPH_ADVICE, allocate
from skdist._utils.options import sklearn_setting
from skdist._utils.reporting import warn
from skdist_kernels.lazy import cached_property

if TYPE_CHECKING:
    from skdist._inputs.types import Array

Index = Sequence[int]
"""The place of a block along some axes."""

_ADVICE = {
    "pdist": "cdist(X, X) gives the square form lazily, at the same cost.",
    "cdist_backward": "Or call it on blocks, and sum their gradients.",
    "pdist_backward": "Or sum the results of cdist_backward on blocks.",
}
"""What to do in place of each function that has no Dask form."""

_ROW_STARTS = 2
"""The place of the row starts in the result of ``InRadius``."""


def _cut_rows(
    graph: Graph, operand: Operand, batch_sizes: Sequence[Sizes], row_sizes: Sizes
) -> Callable[[Index, int], Key]:
    """Cut an operand, and return a function from the place of some items and rows to their block.

    The operand may lack the first axes of the batch, and broadcast along others.
    """
    n_missing_axes = len(batch_sizes) - len(operand.batch)
    own_sizes = [
        (1,) if size == 1 else sizes
        for size, sizes in zip(operand.batch, batch_sizes[n_missing_axes:])
    ]
    key_of = graph.cut(operand, [*own_sizes, row_sizes])

    def block_at(item: Index, row_block: int) -> Key:
        places = zip(operand.batch, item[n_missing_axes:])
        own_item = [0 if size == 1 else place for size, place in places]
        return key_of(*own_item, row_block)

    return block_at


class DaskEngine:
    """The engine that builds a graph of tasks, each of which runs a local engine on two blocks.

    Parameters
    ----------
    problem : Problem
    select_engine : callable
        The function with which a task chooses its local engine.
    """

    def __init__(self, problem: Problem, select_engine: Callable[[Problem], Engine]) -> None:
        self.problem = problem
        self.select_engine = select_engine
        fitting.check_given_parameters(problem)
        if problem.options.progress:
            warn(
                "progress=True shows nothing for Dask arrays. Use distributed.progress, or "
                "dask.diagnostics.ProgressBar without a cluster."
            )

    def run(self, request: Request, out: Array | None = None) -> Result:
        """Return the result as lazy arrays. Only a radius graph is computed at once."""
        # A condensed result is refused with or without `out`, and has advice of its own.
        if out is not None and not isinstance(request, Condensed):
            raise TypeError(
                "out cannot be used with a Dask array, whose result is lazy. Write that with "
                "its to_zarr method or with dask.array.store."
            )
        return self.drivers[type(request)](self, request)

    def vjp(self, request: Request, wrt: str, grad: Array, result: Result | None) -> NoReturn:
        self._refuse("pdist_backward" if isinstance(request, Condensed) else "cdist_backward")

    def run_matrix(self, request: Matrix) -> da.Array:
        problem = self.problem
        shape = request.shape(problem)
        if 0 in shape:
            return da.empty(shape, dtype=problem.dtype, chunks=-1)
        if problem.batch and fitting.looks_at_all_rows(problem):
            return self._run_by_item(request)

        batch_sizes = layout.batch_sizes(problem.batch, problem.x, problem.y)
        chunks = layout.matrix_chunks(batch_sizes, *self._block_sizes, problem.dtype)
        graph, job = self._new_graph("matrix")
        inputs_of = self._cut_inputs(graph, chunks)
        strips = layout.slices(chunks[-2])
        computed: dict[tuple[int, ...], Key] = {}
        for index in layout.block_indices(chunks):
            *item, i, j = index
            if j < i and problem.is_symmetric:
                # Computed twice, a pair could differ in its last bits under the expanded form.
                graph.add("distances", index, tasks.mirror, computed[(*item, j, i)])
            else:
                computed[index] = graph.add(
                    "distances",
                    index,
                    tasks.compute,
                    job,
                    *inputs_of(index),
                    request=Matrix(),
                    first_row=strips[i].start,
                )
        return graph.array("distances", chunks, problem.dtype)

    def run_condensed(self, request: Condensed) -> NoReturn:
        self._refuse("pdist")

    def run_paired(self, request: Paired) -> da.Array:
        problem = self.problem
        shape = request.shape(problem)
        if 0 in shape:
            return da.empty(shape, dtype=problem.dtype, chunks=-1)
        if problem.batch and fitting.looks_at_all_rows(problem):
            return self._run_by_item(request)

        batch_sizes = layout.batch_sizes(problem.batch, problem.x, problem.y)
        row_sizes = layout.common(*self._block_sizes)
        chunks = [*batch_sizes, row_sizes]
        graph, job = self._new_graph("paired")
        x_block = _cut_rows(graph, problem.x, batch_sizes, row_sizes)
        y_block = _cut_rows(graph, problem.y, batch_sizes, row_sizes)
        strips = layout.slices(row_sizes)
        for index in layout.block_indices(chunks):
            *item, i = index
            graph.add(
                "paired",
                index,
                tasks.compute,
                job,
                x_block(item, i),
                y_block(item, i),
                request=request,
                first_row=strips[i].start,
            )
        return graph.array("paired", chunks, problem.dtype)

    def run_histogram(self, request: Histogram) -> da.Array:
        problem = self.problem
        shape = request.shape(problem)
        if 0 in Matrix().shape(problem):
            return da.zeros(shape, dtype=request.dtype, chunks=-1)
        if problem.batch:
            by_item = [
                self._for(item).run(request.for_item(index)) for index, item in problem.items()
            ]
            return da.stack(by_item).sum(axis=0)

        graph, job = self._new_graph(request)
        inputs_of = self._cut_inputs(graph, self._block_sizes)
        row_strips, column_strips = map(layout.slices, self._block_sizes)
        parts = []
        for index in layout.block_indices(self._block_sizes):
            i, j = index
            if request.is_upper and j < i:
                continue
            for_block = request.for_block(row_strips[i], column_strips[j])
            inputs = inputs_of(index)
            parts.append(graph.add("count", index, tasks.count, job, *inputs, request=for_block))
        total = graph.add_tree("add", 0, tasks.add, parts)
        # An array's block needs a key of its own step, even if there was nothing to add.
        graph.add("counts", (0,), tasks.add, total)
        return graph.array("counts", [shape], request.dtype)

    def run_reduction(self, request: Reduction) -> Result:
        """Return the lazy arrays of any reduction whose result has a fixed shape."""
        problem = self.problem
        shape = request.shape(problem)
        dtypes = request.dtypes(problem)
        if 0 in shape:
            return as_result([da.empty(shape, dtype=dtype) for dtype in dtypes])
        if problem.batch:
            return self._run_by_item(request)

        row_sizes, _ = self._block_sizes
        chunks = [row_sizes, *((size,) for size in shape[1:])]
        graph, _ = self._reduced_strips(request, ndim=len(shape))
        if len(dtypes) == 1:
            return graph.array("reduced", chunks, dtypes[0])
        # Each block of this array is a tuple, so that computing all the results reduces once.
        tuples = graph.array("reduced", chunks, np.dtype(object))
        return tuple(
            tuples.map_blocks(
                itemgetter(place),
                name=f"{tuples.name}-{place}",
                meta=np.empty((0,) * len(shape), dtype),
            )
            for place, dtype in enumerate(dtypes)
        )

    def run_in_radius(self, request: InRadius) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        graph, strip_keys = self._reduced_strips(request, ndim=1)
        return self._gather_graph(graph.delayed(strip_keys))

    drivers: ClassVar[Drivers] = {
        Matrix: run_matrix,
        Condensed: run_condensed,
        Paired: run_paired,
        KNearest: run_reduction,
        InRadius: run_in_radius,
        CountInRadius: run_reduction,
        RowFold: run_reduction,
        Histogram: run_histogram,
        Silhouette: run_reduction,
    }

    def _refuse(self, function_name: str) -> NoReturn:
        problem = self.problem
        lazy_operand = problem.x if isinstance(problem.x, DaskOperand) else problem.y
        raise no_dask_form(function_name, lazy_operand.name, _ADVICE[function_name])

    def _for(self, item: Problem) -> DaskEngine:
        return DaskEngine(item, self.select_engine)

    def _run_by_item(self, request: Request) -> Result:
        """Give each item of the batch a graph of its own, and stack their results."""
        items = self.problem.items()
        results = [self._for(item).run(request.for_item(index)) for index, item in items]
        if isinstance(results[0], tuple):
            return tuple(self._stacked(arrays) for arrays in zip(*results))
        return self._stacked(results)

    def _stacked(self, arrays: Sequence[da.Array]) -> da.Array:
        """Stack an array for each item into the axes of the batch, from the last to the first."""
        for size in reversed(self.problem.batch):
            arrays = [
                da.stack(arrays[start : start + size]) for start in range(0, len(arrays), size)
            ]
        return arrays[0]

    @cached_property
    def _block_sizes(self) -> tuple[Sizes, Sizes]:
        """The blocks of rows and of columns. They are alike if the rows meet themselves."""
        x, y = self.problem.x, self.problem.y
        if self.problem.spec is not PRECOMPUTED:
            return layout.row_sizes(x), layout.row_sizes(y)
        rows, columns = layout.own_chunks(x)
        if y is x:
            both = layout.common(rows, columns)
            return both, both
        return layout.common(rows), layout.common(columns)

    def _new_graph(self, identity: str | Request) -> tuple[Graph, Key]:
        """Return a graph for the result that ``identity`` stands for, and the key of its job."""
        problem = self.problem
        # Dask already runs a task on each core, so a task takes one thread unless it is told.
        n_jobs = problem.options.n_jobs or 1
        call = problem.call.with_options(dtype=problem.dtype, n_jobs=n_jobs, progress=False)
        call = replace(call, names=(problem.x.name, problem.y.name)).with_own_params()
        if sklearn_setting("assume_finite", False):  # The workers do not share this setting.
            call = replace(call, ensure_all_finite=False)
        job = tasks.Job(self.select_engine, call, problem.may_hold_nan)
        chunk_size = dask.config.get("array.chunk-size")
        meets_itself = problem.y is problem.x
        graph = Graph(job, problem.x.data, problem.y.data, meets_itself, chunk_size, identity)
        return graph, fitting.add_job(graph, problem, job)

    def _cut_inputs(self, graph: Graph, chunks: Sequence[Sizes]) -> Callable[[Index], list[Key]]:
        """Cut the operands, and return a function from a block of the matrix to its inputs.

        Those are a block of rows and a block of columns, or just one where rows meet themselves.
        """
        problem = self.problem
        check_task_count(math.prod(len(sizes) for sizes in chunks))
        meets_itself = problem.y is problem.x

        if problem.spec is PRECOMPUTED:
            given_block = graph.cut(problem.x, chunks)

            def precomputed_inputs(index: Index) -> list[Key]:
                i, j = index
                block = given_block(i, j)
                # The second input only tells the task that its block is off the diagonal.
                return [block] if meets_itself and i == j else [block, block]

            return precomputed_inputs

        *batch_sizes, row_sizes, column_sizes = chunks
        x_block = _cut_rows(graph, problem.x, batch_sizes, row_sizes)
        y_block = _cut_rows(graph, problem.y, batch_sizes, column_sizes)

        def inputs(index: Index) -> list[Key]:
            *item, i, j = index
            if meets_itself and i == j:
                return [x_block(item, i)]
            return [x_block(item, i), y_block(item, j)]

        return inputs

    def _reduced_strips(self, request: Reduction, ndim: int) -> tuple[Graph, list[Key]]:
        """Return a graph, and its key for the finished result of each strip of rows.

        Those keys are the blocks of the step "reduced", as an array with ``ndim`` axes.
        """
        graph, job = self._new_graph(request)
        inputs_of = self._cut_inputs(graph, self._block_sizes)
        row_sizes, column_sizes = self._block_sizes
        strip_keys = []
        for i, rows in enumerate(layout.slices(row_sizes)):
            parts = [
                graph.add(
                    "reduce",
                    (i, j),
                    tasks.reduce,
                    job,
                    *inputs_of((i, j)),
                    request=request.for_block(rows, columns),
                    columns=columns,
                )
                for j, columns in enumerate(layout.slices(column_sizes))
            ]
            # Merging and finishing read no array of the columns, so their tasks carry none.
            for_rows = request.for_block(rows, slice(0, 0))
            merged = graph.add_tree("merge", i, for_rows.merge, parts)
            index = (i,) + (0,) * (ndim - 1)
            finished = graph.add(
                "reduced", index, tasks.finish, job, merged, request=for_rows, first_row=rows.start
            )
            strip_keys.append(finished)
        return graph, strip_keys

    def _gather_graph(self, strips: list[Delayed]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute the radius graph of each strip of rows, and join them in this process."""
        problem = self.problem
        # The entries stay on the workers until their counts show that the graph fits here.
        parts = dask.persist(*strips)
        starts_by_strip = dask.compute(*(part[_ROW_STARTS] for part in parts))
        counts = [np.diff(strip_starts) for strip_starts in starts_by_strip]
        starts = np.concatenate([[0], *counts]).cumsum()

        n_entries = int(starts[-1])
        index_dtype = graph_index_dtype(n_entries, (problem.n_rows, problem.n_columns))
        values = allocate((n_entries,), problem.dtype, GRAPH_ADVICE)
        indices = allocate((n_entries,), index_dtype, GRAPH_ADVICE)
        row_sizes, _ = self._block_sizes
        for part, rows in zip(parts, layout.slices(row_sizes), strict=True):
            part_values, part_indices, _ = part.compute()
            entries = slice(starts[rows.start], starts[rows.stop])
            values[entries] = part_values
            indices[entries] = part_indices
        return values, indices, starts
