"""The Dask engine: one task for each pair of blocks, and a tree to merge what searches find."""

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
from skdist._core.problem import Engine, Problem
from skdist._core.results import graph_index_dtype
from skdist._inputs.dask_array import DaskOperand, no_dask_form
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED
from skdist._metrics.parameters import own_copy
from skdist._utils.memory import GRAPH_ADVICE, allocate
from skdist._utils.options import sklearn_setting
from skdist._utils.reporting import warn
from skdist_kernels.lazy import cached_property

_INT64 = np.dtype(np.int64)


def _make_job(problem: Problem, select_engine: Callable[[Problem], Engine]) -> tasks.Job:
    options = problem.options
    return tasks.Job(
        select_engine,
        problem.given_metric,
        own_copy(problem.params),
        # Dask already runs a task on each core.
        replace(options, dtype=problem.dtype, n_jobs=options.n_jobs or 1, progress=False),
        (problem.x.name, problem.y.name),
        problem.sklearn,
        False if sklearn_setting("assume_finite", False) else problem.ensure_all_finite,
        problem.may_hold_nan,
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
        problem, job = self.problem, _make_job(self.problem, self.select_engine)
        setting = dask.config.get("array.chunk-size")
        graph = Graph(
            job, problem.x.data, problem.y.data, problem.y is problem.x, setting, identity
        )
        return graph, fitting.add_job(graph, problem, job)

    def _block_pairs(
        self, graph: Graph, chunks: Sequence[Sizes]
    ) -> Callable[[Sequence[int]], tuple[Key, Key]]:
        """A function from the index of a block of the matrix to the two blocks that give it."""
        check_task_count(math.prod(map(len, chunks)))
        *batch, rows, columns = chunks
        if self.problem.spec is PRECOMPUTED:
            given = graph.cut(self.problem.x, chunks)
            return lambda index: (given(*index), given(*index))

        def cut(operand: Operand, sizes: Sizes) -> Callable[[Sequence[int], int], Key]:
            own, first = operand.batch, len(batch) - len(operand.batch)
            items = [(1,) if size == 1 else each for size, each in zip(own, batch[first:])]
            block = graph.cut(operand, [*items, sizes])
            return lambda item, i: block(
                *(0 if size == 1 else place for size, place in zip(own, item[first:])), i
            )

        x, y = cut(self.problem.x, rows), cut(self.problem.y, columns)
        return lambda index: (x(index[:-2], index[-2]), y(index[:-2], index[-1]))

    def matrix(self, out: Any, rows: slice) -> Any:
        problem = self.problem
        if out is not None:
            raise TypeError(
                "out cannot be used with a Dask array, whose result is lazy. Write that with "
                "its to_zarr method or with dask.array.store."
            )
        shape = (*problem.batch, problem.n_rows, problem.n_columns)
        if 0 in shape:
            return da.empty(shape, dtype=problem.dtype, chunks=-1)
        if problem.batch and fitting.looks_at_all_rows(problem):
            parts = [
                DaskEngine(item, self.select_engine).matrix(None, rows)
                for _, item in problem.items()
            ]
            for size in reversed(problem.batch):
                parts = [da.stack(parts[at : at + size]) for at in range(0, len(parts), size)]
            return parts[0]
        return self._whole_matrix()[..., rows, :]

    def _whole_matrix(self) -> Any:
        problem = self.problem
        batch = layout.batch_sizes(problem.batch, problem.x, problem.y)
        chunks = layout.matrix_chunks(batch, *self._sizes, problem.dtype)
        graph, job = self._begin("matrix")
        pair, rows = self._block_pairs(graph, chunks), layout.slices(chunks[-2])
        zero_diagonal = problem.y is problem.x and problem.spec.zero_diagonal
        made: dict[tuple[int, ...], Key] = {}
        for index in np.ndindex(*map(len, chunks)):
            *item, i, j = index
            # Computed twice, a pair could differ in its last bits under the expanded form.
            if j < i and problem.is_symmetric:
                graph.add("distances", index, tasks.mirror, made[(*item, j, i)])
                continue
            constants = {"rows": rows[i], "zero_diagonal": zero_diagonal and i == j}
            made[index] = graph.add(
                "distances", index, tasks.matrix, job, *pair(index), **constants
            )
        return graph.array("distances", chunks, problem.dtype)

    def _refusal(self, caller: str, advice: str) -> TypeError:
        x, y = self.problem.x, self.problem.y
        return no_dask_form(caller, x.name if isinstance(x, DaskOperand) else y.name, advice)

    def condensed(self, out: Any) -> Any:
        raise self._refusal("pdist", "cdist(X, X) gives the square form lazily, at the same cost.")

    def matrix_backward(self, grad: Any, distances: Any, wrt: str) -> list[Any]:
        raise self._refusal("cdist_backward", "Or call it on blocks, and sum their gradients.")

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        raise self._refusal("pdist_backward", "Or sum the results of cdist_backward on blocks.")

    def paired(self) -> Any:
        sizes = layout.common(*self._sizes)
        graph, job = self._begin("paired")
        x, y = graph.cut(self.problem.x, [sizes]), graph.cut(self.problem.y, [sizes])
        for i, rows in enumerate(layout.slices(sizes)):
            graph.add("paired", (i,), tasks.paired, job, x(i), y(i), first_row=rows.start)
        return graph.array("paired", [sizes], self.problem.dtype)

    def _search(
        self, graph: Graph, job: Key, search: Callable, skip_self: bool, **constants: Any
    ) -> list[list[Key]]:
        """For each block of queries, what it finds in each block of references."""
        pair, references = self._block_pairs(graph, self._sizes), layout.slices(self._sizes[1])

        def add(i: int, j: int) -> Key:
            where = {"columns": references[j], "skip_self": skip_self and i == j}
            return graph.add("search", (i, j), search, job, *pair((i, j)), **where, **constants)

        return [[add(i, j) for j in range(len(references))] for i in range(len(self._sizes[0]))]

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        graph, job = self._begin("nearest", k, skip_self)
        found, sizes = self._search(graph, job, tasks.nearest, skip_self, k=k), self._sizes[0]
        for i, rows in enumerate(layout.slices(sizes)):
            best = graph.add_tree("merge", i, tasks.merge_nearest, found[i], k=k)
            graph.add("nearest", (i, 0), tasks.finish_nearest, job, best, first_row=rows.start)
        # Its blocks are pairs of arrays, so that computing both results searches once.
        both = graph.array("nearest", [sizes, (k,)], np.dtype(object))
        distances, indices = (
            both.map_blocks(itemgetter(place), meta=np.empty((0, 0), dtype))
            for place, dtype in enumerate((self.problem.dtype, _INT64))
        )
        return distances, indices

    def within(self, radius: Any, skip_self: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        problem = self.problem
        graph, job = self._begin("within", radius, skip_self)
        found = self._search(graph, job, tasks.within, skip_self, radius=radius)
        keys = [graph.add_tree("merge", i, tasks.merge_within, row) for i, row in enumerate(found)]
        # The hits stay on the workers until their counts show that the graph fits here.
        strips = dask.persist(*graph.delayed(keys))
        starts = np.concatenate([[0], *dask.compute(*(strip[2] for strip in strips))]).cumsum()
        values = allocate((int(starts[-1]),), problem.dtype, GRAPH_ADVICE)
        index_dtype = graph_index_dtype(len(values), (problem.n_rows, problem.n_columns))
        indices = allocate(values.shape, index_dtype, GRAPH_ADVICE)
        for strip, rows in zip(strips, layout.slices(self._sizes[0]), strict=True):
            entries = slice(starts[rows.start], starts[rows.stop])
            values[entries], indices[entries], _ = strip.compute()
        return values, indices, starts
