"""The Dask engine: one task for each pair of blocks, and a tree of merges for a reduction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np

import dask
from skdist._backends.dask import fitting, layout, tasks
from skdist._backends.dask.graph import Graph, Key, check_task_count
from skdist._backends.dask.layout import Sizes
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Engine, Matrix, Paired, Reduction, Request
from skdist._core.results import graph_index_dtype
from skdist._core.searches import InRadius
from skdist._inputs.dask_array import DaskOperand, no_dask_form
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED
from skdist._utils.memory import GRAPH_ADVICE, allocate
from skdist._utils.options import sklearn_setting
from skdist._utils.reporting import warn
from skdist_kernels.lazy import cached_property

_ADVICE = {
    "pdist": "cdist(X, X) gives the square form lazily, at the same cost.",
    "cdist_backward": "Or call it on blocks, and sum their gradients.",
    "pdist_backward": "Or sum the results of cdist_backward on blocks.",
}


def _cut_batch(
    graph: Graph, operand: Operand, batch: Sequence[Sizes], sizes: Sizes
) -> Callable[[Sequence[int], int], Key]:
    """A function from the index of some items and of some rows to the operand's block."""
    own, first = operand.batch, len(batch) - len(operand.batch)
    items = [(1,) if size == 1 else each for size, each in zip(own, batch[first:])]
    block = graph.cut(operand, [*items, sizes])
    return lambda item, i: block(
        *(0 if size == 1 else place for size, place in zip(own, item[first:])), i
    )


class DaskEngine:
    """``select_engine`` chooses the local back end that a task runs."""

    def __init__(self, problem: Problem, select_engine: Callable[[Problem], Engine]) -> None:
        self.problem, self.select_engine = problem, select_engine
        fitting.check_given_parameters(problem)
        if problem.options.progress:
            warn(
                "progress=True shows nothing for Dask arrays. Use distributed.progress, or "
                "dask.diagnostics.ProgressBar without a cluster."
            )

    @cached_property
    def _sizes(self) -> tuple[Sizes, Sizes]:
        """The blocks of rows and of columns. They are alike if the rows meet themselves."""
        x, y = self.problem.x, self.problem.y
        if self.problem.spec is not PRECOMPUTED:
            return layout.row_sizes(x), layout.row_sizes(y)
        rows, columns = layout.own_chunks(x)
        if y is x:
            rows = columns = layout.common(rows, columns)
        return layout.common(rows), layout.common(columns)

    def _begin(self, *identity: Any) -> tuple[Graph, Key]:
        """A graph, and the key of the job in it."""
        problem, n_jobs = self.problem, self.problem.options.n_jobs
        # Dask already runs a task on each core.
        call = problem.call.with_options(dtype=problem.dtype, n_jobs=n_jobs or 1, progress=False)
        call = replace(call, names=(problem.x.name, problem.y.name)).with_own_params()
        if sklearn_setting("assume_finite", False):  # The workers do not share this setting.
            call = replace(call, ensure_all_finite=False)
        job = tasks.Job(self.select_engine, call, problem.may_hold_nan)
        setting = dask.config.get("array.chunk-size")
        graph = Graph(
            job, problem.x.data, problem.y.data, problem.y is problem.x, setting, identity
        )
        return graph, fitting.add_job(graph, problem, job)

    def _block_pairs(
        self, graph: Graph, chunks: Sequence[Sizes]
    ) -> Callable[[Sequence[int]], tuple[Key, ...]]:
        """A function from the index of a block of the matrix to the two blocks that give it."""
        check_task_count(math.prod(map(len, chunks)))
        *batch, rows, columns = chunks
        if self.problem.spec is PRECOMPUTED:
            given = graph.cut(self.problem.x, chunks)
            is_square = self.problem.y is self.problem.x
            return lambda index: (given(*index),) * (1 if is_square and index[0] == index[1] else 2)

        x = _cut_batch(graph, self.problem.x, batch, rows)
        y = _cut_batch(graph, self.problem.y, batch, columns)
        meets_itself = self.problem.y is self.problem.x

        def pair(index: Sequence[int]) -> tuple[Key, ...]:
            *item, i, j = index
            return (x(item, i),) if meets_itself and i == j else (x(item, i), y(item, j))

        return pair

    def run(self, request: Request, out: Any = None) -> Any:
        if isinstance(request, Condensed):
            raise self._refusal("pdist")
        if out is not None:
            raise TypeError(
                "out cannot be used with a Dask array, whose result is lazy. Write that with "
                "its to_zarr method or with dask.array.store."
            )
        if isinstance(request, Histogram):
            return self._count(request)
        if isinstance(request, Reduction):
            return self._reduce(request)
        return self._paired() if isinstance(request, Paired) else self._matrix()

    def vjp(self, request: Request, wrt: str, grad: Any, result: Any) -> list[Any]:
        raise self._refusal(
            "pdist_backward" if isinstance(request, Condensed) else "cdist_backward"
        )

    def _refusal(self, caller: str) -> TypeError:
        x, y = self.problem.x, self.problem.y
        name = x.name if isinstance(x, DaskOperand) else y.name
        return no_dask_form(caller, name, _ADVICE[caller])

    def _for(self, item: Problem) -> DaskEngine:
        return DaskEngine(item, self.select_engine)

    def _stacked(self, parts: list[Any]) -> Any:
        """Join the results of the batch items."""
        if isinstance(parts[0], tuple):
            return tuple(self._stacked(list(each)) for each in zip(*parts))
        for size in reversed(self.problem.batch):
            parts = [da.stack(parts[at : at + size]) for at in range(0, len(parts), size)]
        return parts[0]

    def _matrix(self) -> Any:
        problem, shape = self.problem, Matrix().shape(self.problem)
        if 0 in shape:
            return da.empty(shape, dtype=problem.dtype, chunks=-1)
        if problem.batch and fitting.looks_at_all_rows(problem):
            return self._stacked([self._for(item)._matrix() for _, item in problem.items()])
        batch = layout.batch_sizes(problem.batch, problem.x, problem.y)
        chunks = layout.matrix_chunks(batch, *self._sizes, problem.dtype)
        graph, job = self._begin("matrix")
        pair, rows = self._block_pairs(graph, chunks), layout.slices(chunks[-2])
        made: dict[tuple[int, ...], Key] = {}
        for index in np.ndindex(*map(len, chunks)):
            *item, i, j = index
            # Computed twice, a pair could differ in its last bits under the expanded form.
            if j < i and problem.is_symmetric:
                graph.add("distances", index, tasks.mirror, made[(*item, j, i)])
                continue
            own = {"request": Matrix(), "first_row": rows[i].start}
            made[index] = graph.add("distances", index, tasks.compute, job, *pair(index), **own)
        return graph.array("distances", chunks, problem.dtype)

    def _paired(self) -> Any:
        problem, shape = self.problem, Paired().shape(self.problem)
        if 0 in shape:
            return da.empty(shape, dtype=problem.dtype, chunks=-1)
        if problem.batch and fitting.looks_at_all_rows(problem):
            return self._stacked([self._for(item)._paired() for _, item in problem.items()])
        batch = layout.batch_sizes(problem.batch, problem.x, problem.y)
        sizes = layout.common(*self._sizes)
        graph, job = self._begin("paired")
        x, y = (_cut_batch(graph, each, batch, sizes) for each in (problem.x, problem.y))
        for *item, i in np.ndindex(*map(len, batch), len(sizes)):
            constants = {"request": Paired(), "first_row": sum(sizes[:i])}
            graph.add("paired", (*item, i), tasks.compute, job, x(item, i), y(item, i), **constants)
        return graph.array("paired", [*batch, sizes], problem.dtype)

    def _count(self, request: Histogram) -> Any:
        problem, shape = self.problem, request.shape(self.problem)
        if 0 in Matrix().shape(problem):
            return da.zeros(shape, dtype=np.int64, chunks=-1)
        if problem.batch:
            return da.stack([self._for(item)._count(request) for _, item in problem.items()]).sum(0)
        graph, job = self._begin(request)
        pair, parts = self._block_pairs(graph, self._sizes), []
        for i, j in np.ndindex(*map(len, self._sizes)):
            if i <= j or not request.is_upper:
                own = replace(request, is_upper=request.is_upper and i == j)
                blocks = pair((i, j))
                parts.append(graph.add("count", (i, j), tasks.count, job, *blocks, request=own))
        graph.add("counts", (0,), tasks.add, graph.add_tree("add", 0, tasks.add, parts))
        return graph.array("counts", [shape], np.dtype(np.int64))

    def _reduce(self, request: Reduction) -> Any:
        if 0 in (shape := request.shape(self.problem)):
            empty = tuple(da.empty(shape, dtype=each) for each in request.dtypes(self.problem))
            return empty if len(empty) > 1 else empty[0]
        if self.problem.batch:
            items = self.problem.items()
            return self._stacked([self._for(one)._reduce(request.for_item(i)) for i, one in items])
        graph, job = self._begin(request)
        pair, strips = self._block_pairs(graph, self._sizes), layout.slices(self._sizes[0])
        chunks = [self._sizes[0], *((size,) for size in shape[1:])]
        keys, trailing = [], (0,) * (len(chunks) - 1)
        for i, rows in enumerate(strips):
            parts = []
            for j, columns in enumerate(layout.slices(self._sizes[1])):
                own = {"request": request.for_block(rows, columns), "columns": columns}
                parts.append(graph.add("reduce", (i, j), tasks.reduce, job, *pair((i, j)), **own))
            of_rows = request.for_block(rows, slice(0, 0))  # No task need carry all the columns.
            merged = graph.add_tree("merge", i, of_rows.merge, parts)
            own = {"request": of_rows, "first_row": rows.start}
            keys.append(graph.add("reduced", (i, *trailing), tasks.finish, job, merged, **own))
        if isinstance(request, InRadius):
            return self._gather_graph(graph.delayed(keys), strips)
        dtypes = request.dtypes(self.problem)
        if len(dtypes) == 1:
            return graph.array("reduced", chunks, dtypes[0])
        # Its blocks are tuples of arrays, so that computing all the results reduces once.
        both, meta = graph.array("reduced", chunks, np.dtype(object)), np.empty((0, *trailing))
        return tuple(
            both.map_blocks(itemgetter(at), name=f"{both.name}-{at}", meta=meta.astype(dtype))
            for at, dtype in enumerate(dtypes)
        )

    def _gather_graph(self, delayed: list[Any], strips: list[slice]) -> tuple[np.ndarray, ...]:
        # The hits stay on the workers until their counts show that the graph fits here.
        problem, parts = self.problem, dask.persist(*delayed)
        counts = map(np.diff, dask.compute(*(part[2] for part in parts)))
        starts = np.concatenate([[0], *counts]).cumsum()
        values = allocate((int(starts[-1]),), problem.dtype, GRAPH_ADVICE)
        index_dtype = graph_index_dtype(len(values), (problem.n_rows, problem.n_columns))
        indices = allocate(values.shape, index_dtype, GRAPH_ADVICE)
        for part, rows in zip(parts, strips, strict=True):
            entries = slice(starts[rows.start], starts[rows.stop])
            values[entries], indices[entries], _ = part.compute()
        return values, indices, starts
