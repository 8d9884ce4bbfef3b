"""A task graph under construction."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from skdist._backends.dask.layout import Sizes, slices
from skdist._backends.dask.tasks import constant
from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.mixed import indexable_data
from skdist._inputs.operand import Operand
from skdist._utils.chunking import gen_slices
from skdist._utils.memory import check_fits

Key = tuple[Any, ...]
FAN_IN = 4
"""How many results one task merges. Estimates need it to be a power of two."""
_TASK_BYTES = 1024


def check_task_count(n_tasks: int) -> None:
    check_fits(
        n_tasks * _TASK_BYTES,
        f"A Dask graph of {n_tasks:,} tasks",
        "Rechunk the inputs into larger blocks, raise Dask's array.chunk-size setting, pass fewer "
        "rows at a time, or keep only the nearest with kneighbors.",
    )


class Graph:
    """Tasks over the blocks of some arrays. ``identity`` is all that decides their results."""

    def __init__(self, *identity: Any) -> None:
        self._token = tokenize(*identity)
        self._tasks: dict[Key, Any] = {}
        self._sources: dict[str, Any] = {}
        self._counter = itertools.count()

    def _name(self, step: str) -> str:
        return f"skdist_{step}-{self._token}"

    def cut(self, operand: Operand, chunks: Sequence[Sizes]) -> Callable[..., Key]:
        """Cut the first axes so, join the rest, and give a function from an index to its key."""
        if isinstance(operand, DaskOperand):
            whole = [(size,) for size in operand.data.shape[len(chunks) :]]
            # The peer-to-peer method would put a barrier between the input and every task.
            array = operand.data.rechunk((*chunks, *whole), method="tasks")
            # Under query planning, the keys have another name than the array.
            name = next(flatten(array.__dask_keys__()))[0]
            self._sources[name] = array
            return lambda *index: (name, *index, *[0] * len(whole))
        step, cuts = f"rows_{next(self._counter)}", [slices(sizes) for sizes in chunks]
        data = indexable_data(operand) if len(chunks) > 1 else None
        for index in np.ndindex(*map(len, chunks)):
            where = tuple(axis[i] for axis, i in zip(cuts, index, strict=True))
            block = operand.data_of(*where) if data is None else data[where]
            # The caller may change their rows between this call and the computation.
            self.add(step, index, constant, value=copy.deepcopy(block))
        return lambda *index: (self._name(step), *index)

    def add(
        self, step: str, index: Sequence[int], function: Callable, *inputs: Key, **constants: Any
    ) -> Key:
        key = (self._name(step), *index)
        # Bound to the function, a constant cannot be mistaken for a key or a task.
        self._tasks[key] = (partial(function, **constants), *inputs)
        return key

    def add_tree(
        self, step: str, index: int, function: Callable, keys: list[Key], **constants: Any
    ) -> Key:
        """Merge neighbouring results, in their order, until one is left."""
        for level in itertools.count():
            if len(keys) == 1:
                break
            groups = [keys[chunk] for chunk in gen_slices(0, len(keys), FAN_IN)]
            keys = [
                self.add(step, (index, level, place), function, *group, **constants)
                if len(group) > 1
                else group[0]
                for place, group in enumerate(groups)
            ]
        return keys[0]

    def _layers(self, name: str) -> HighLevelGraph:
        return HighLevelGraph.from_collections(name, self._tasks, list(self._sources.values()))

    def array(self, step: str, chunks: Sequence[Sizes], dtype: np.dtype) -> Any:
        """The array whose blocks are the tasks of a step."""
        name, meta = self._name(step), np.empty((0,) * len(chunks), dtype)
        if not hasattr(da.Array, "expr"):
            return da.Array(self._layers(name), name, tuple(chunks), meta=meta)
        # Query planning has no public way to make an array of a graph.
        from dask.array._array_expr._collection import from_graph

        keys = [(name, *index) for index in np.ndindex(*map(len, chunks))]
        return from_graph(dict(self._layers(name)), meta, tuple(chunks), keys, name)

    def delayed(self, keys: list[Key]) -> list[Delayed]:
        name = self._name("all")
        layers = self._layers(name)
        return [Delayed(key, layers, layer=name) for key in keys]
