"""The loop that joins the components of a graph along some edges, by union-find."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import I32, I64, Array, Code, Pointer, Value


class Union(NamedTuple):
    """The result of :func:`join_components`.

    Attributes
    ----------
    labels : the new component of each row, as int32, counted from 0.
    n_components : the number of the new components.
    has_joined : for each edge, whether its ends were still apart when its turn came.
    """

    labels: np.ndarray
    n_components: int
    has_joined: np.ndarray


def find_root(parents: Pointer, start: Value) -> Value:
    """Write the search for a node's root in a union-find forest, which halves the path to it."""
    code = parents.code
    node = code.variable(start.cast(I64))
    with code.repeat_while(lambda: parents[node.value].cast(I64).ne(node.value)):
        grandparent = parents[parents[node.value].cast(I64)]
        parents[node.value] = grandparent
        node.value = grandparent.cast(I64)
    return node.value


def _write(
    code: Code, labels: Array, starts: Array, ends: Array, parents: Array, has_joined: Array
) -> Value:
    with code.loop(0, starts.shape[0]) as edge:
        one = find_root(parents.data, labels.data[starts.data[edge]])
        other = find_root(parents.data, labels.data[ends.data[edge]])
        # The lower root leads the union, so no node has a higher parent than itself.
        parents.data[one.at_least(other)] = one.at_most(other).cast(I32)
        has_joined.data[edge] = one.ne(other).cast(has_joined.data.element)

    # Each parent is replaced by the number of its tree. A lower node has had its turn by then.
    n_roots = code.variable(0)
    with code.loop(0, parents.shape[0]) as node:
        parent = parents.data[node].cast(I64)
        is_root = parent.eq(node)
        parents.data[node] = is_root.select(n_roots.value.cast(I32), parents.data[parent])
        n_roots.value = n_roots.value + is_root.cast(I64)
    return n_roots.value


@cache
def _union_loop() -> Kernel:
    numbers = ArrayType(np.int32, 1)
    rows = ArrayType(np.int64, 1)
    return build_kernel(_write, [numbers, rows, rows, numbers, ArrayType(np.uint8, 1)], "union")


def join_components(
    labels: np.ndarray, n_components: int, starts: np.ndarray, ends: np.ndarray
) -> Union:
    """Join components along the edges from the rows ``starts`` to the rows ``ends``.

    ``labels`` has the component of each row, as an int32 below ``n_components``. The other two
    arrays are int64, and all three are contiguous.
    """
    numbers = np.arange(n_components, dtype=np.int32)
    has_joined = np.empty(len(starts), bool)
    n_left = _union_loop()((labels, starts, ends, numbers, has_joined))
    return Union(numbers.take(labels), n_left, has_joined)
