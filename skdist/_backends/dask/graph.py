"""A task graph under construction."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from skdist._backends.dask.layout import Sizes, block_indices, slices
from skdist._backends.dask.tasks import constant
from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.mixed import indexable_data
from skdist._inputs.operand import Operand
from skdist._utils.chunking import gen_slices
from skdist._utils.memory import check_fits

Key = tuple[str | int, ...]
"""The name of a task: that of its step, and then its index within the step."""

FAN_IN = 4
"""How many results one task merges. Estimates of parameters need it to be a power of two."""

_TASK_BYTES = 1024
"""A rough figure for the memory that one task of a graph takes."""


def check_task_count(n_tasks: int) -> None:
    """Raise MemoryError if a graph of so many tasks cannot fit in memory."""
    check_fits(
        n_tasks * _TASK_BYTES,
        f"A Dask graph of {n_tasks:,} tasks",
        "Rechunk the inputs into larger blocks, raise Dask's array.chunk-size setting, pass fewer "
        "rows at a time, or keep only the nearest with kneighbors.",
    )


class Graph:
    """Tasks over the blocks of some arrays, in named *steps*.

    ``identity`` must hold all that decides their results. The keys are made from it, and Dask takes
    tasks with equal keys to be the same.
    """

    def __init__(self, *identity: object) -> None:
        self._token = tokenize(*identity)
        self._tasks: dict[Key, tuple[object, ...]] = {}
        self._sources: dict[str, da.Array] = {}
        self._cut_numbers = itertools.count()

    def _name(self, step: str) -> str:
        return f"skdist_{step}-{self._token}"

    def cut(self, operand: Operand, chunks: Sequence[Sizes]) -> Callable[..., Key]:
        """Cut an operand's first axes into these blocks, and leave its other axes whole.

        Return a function from a block's index along those first axes to its key.
        """
        if isinstance(operand, DaskOperand):
            return self._cut_lazy(operand.data, chunks)
        return self._cut_in_memory(operand, chunks)

    def _cut_lazy(self, array: da.Array, chunks: Sequence[Sizes]) -> Callable[..., Key]:
        whole_axes = [(size,) for size in array.shape[len(chunks) :]]
        # The peer-to-peer method would put a barrier between the input and every task.
        array = array.rechunk((*chunks, *whole_axes), method="tasks")
        # Under query planning, the keys have another name than the array.
        name, *_ = next(flatten(array.__dask_keys__()))
        self._sources[name] = array
        trailing_index = (0,) * len(whole_axes)
        return lambda *index: (name, *index, *trailing_index)

    def _cut_in_memory(self, operand: Operand, chunks: Sequence[Sizes]) -> Callable[..., Key]:
        step = f"rows_{next(self._cut_numbers)}"
        parts_by_axis = [slices(sizes) for sizes in chunks]
        # Any operand can give some of its rows, but other axes need an array or a sparse matrix.
        data = indexable_data(operand) if len(chunks) > 1 else None
        for index in block_indices(chunks):
            where = tuple(parts[place] for parts, place in zip(parts_by_axis, index, strict=True))
            block = operand.data_of(where[0]) if data is None else data[where]
            # The caller may change their rows between this call and the computation.
            self.add(step, index, constant, value=copy.deepcopy(block))
        return lambda *index: (self._name(step), *index)

    def add(
        self,
        step: str,
        index: Sequence[int],
        function: Callable[..., object],
        *inputs: Key,
        **constants: object,
    ) -> Key:
        """Add a task that calls ``function`` on the results of ``inputs``, and return its key."""
        key: Key = (self._name(step), *index)
        # Bound to the function, a constant cannot be mistaken for a key or a task.
        self._tasks[key] = (partial(function, **constants), *inputs)
        return key

    def add_tree(
        self,
        step: str,
        index: int,
        merge: Callable[..., object],
        keys: list[Key],
        **constants: object,
    ) -> Key:
        """Merge neighbouring results, in their order, until one is left, and return its key."""
        level = 0
        while len(keys) > 1:
            merged_keys = []
            for place, part in enumerate(gen_slices(0, len(keys), FAN_IN)):
                group = keys[part]
                if len(group) == 1:
                    merged_keys.append(group[0])
                else:
                    key = self.add(step, (index, level, place), merge, *group, **constants)
                    merged_keys.append(key)
            keys = merged_keys
            level += 1
        return keys[0]

    def _layers(self, name: str) -> HighLevelGraph:
        """Return all tasks as one layer of that name, on top of the graphs of the inputs."""
        return HighLevelGraph.from_collections(name, self._tasks, list(self._sources.values()))

    def array(self, step: str, chunks: Sequence[Sizes], dtype: np.dtype) -> da.Array:
        """Return the array whose blocks are the tasks of a step."""
        name = self._name(step)
        meta = np.empty((0,) * len(chunks), dtype)
        uses_query_planning = hasattr(da.Array, "expr")
        if not uses_query_planning:
            return da.Array(self._layers(name), name, tuple(chunks), meta=meta)
        # Query planning has no public way to make an array of a graph.
        from dask.array._array_expr._collection import from_graph

        keys = [(name, *index) for index in block_indices(chunks)]
        return from_graph(dict(self._layers(name)), meta, tuple(chunks), keys, name)

    def delayed(self, keys: list[Key]) -> list[Delayed]:
        """Return a lazy value for each of these tasks."""
        name = self._name("all")
        layers = self._layers(name)
        return [Delayed(key, layers, layer=name) for key in keys]
