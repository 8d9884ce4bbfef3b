"""The nearest-neighbour chain on a condensed matrix, which it updates in place.

The chain goes from a cluster to its nearest, and on to that one's nearest, until two clusters are
each other's nearest. They merge, and the Lance–Williams formula gives the distances of their union.
A merge brings no cluster nearer to a third, so the rest of the chain stays valid. A cluster is
*named* after its highest row, and keeps its distances in that row's entries.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from skdist._linkage.loops.common import FLOATS, INTEGERS, PAIRS, source_digest
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, Array, Code, Value

_Array = TypeVar("_Array")
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)


class ChainArrays(NamedTuple, Generic[_Array]):
    """The state of the chain, as NumPy's arrays or as the kernel sees them.

    Attributes
    ----------
    distances : the condensed matrix.
    row_offsets : the pair i < j has the entry ``row_offsets[i] + j``.
    live : the names of the clusters that are left, in rising order.
    sizes : the number of rows in the cluster of each name.
    chain, chain_length : the names in the chain, and one element with their number.
    pairs, heights : the two names and the distance of each merge.
    """

    distances: _Array
    row_offsets: _Array
    live: _Array
    sizes: _Array
    chain: _Array
    chain_length: _Array
    pairs: _Array
    heights: _Array


class _Part(NamedTuple):
    """One of two merging clusters: its size, and its distance to a third cluster."""

    size: Value
    distance: Value


def _ward_distance(first: _Part, second: _Part, height: Value, size: Value) -> Value:
    # The distances are scaled to at most 1, so that their squares stay in range.
    unit = abs(first.distance).at_least(abs(second.distance)).at_least(_SMALLEST_NORMAL)
    scale = 1 / unit

    def square(distance: Value) -> Value:
        scaled = distance * scale
        return scaled * scaled

    squares = (first.size + size) * square(first.distance)
    squares = squares + (second.size + size) * square(second.distance)
    squares = squares - size * square(height)
    return (squares / (first.size + second.size + size)).intrinsic("sqrt") * unit


def _distance_to_union(
    method: str, first: _Part, second: _Part, height: Value, size: Value
) -> Value:
    """Write the distance from a cluster of ``size`` rows to two that merge at ``height``."""
    nearer = first.distance.at_most(second.distance)
    if method == "single":
        return nearer
    if method == "complete":
        return first.distance.at_least(second.distance)
    if method == "weighted":
        distance = 0.5 * first.distance + 0.5 * second.distance
    elif method == "average":
        total = first.size * first.distance + second.size * second.distance
        distance = total / (first.size + second.size)
    else:
        distance = _ward_distance(first, second, height, size)
    # Rounding must not bring the union nearer than both parts, or the chain could form a cycle.
    return (distance >= nearer).select(distance, nearer)


class _ChainWriter:
    """Writes the steps of the chain."""

    def __init__(self, code: Code, method: str, arrays: ChainArrays[Array], n_live: Value) -> None:
        self._code = code
        self._method = method
        self._arrays = arrays
        self._distances = arrays.distances.data
        self._live = arrays.live.data
        self.n_live = code.variable(n_live)

    def _entry(self, name: Value, other: Value) -> Value:
        return self._arrays.row_offsets.data[name.at_most(other)] + name.at_least(other)

    def _nearest(self, name: Value, preferred: Value) -> Value:
        """Write the search for the nearest cluster, which is ``preferred`` if that one ties."""
        code = self._code
        row_offsets = self._arrays.row_offsets.data
        nearest = code.variable(preferred)
        lowest = code.variable(self._distances[self._entry(name, preferred)])

        def offer(other: Value, distance: Value) -> None:
            with code.when(distance < lowest.value, likely=False):
                lowest.value = distance
                nearest.value = other

        place = code.variable(0)
        with code.repeat_while(lambda: self._live[place.value] < name):
            earlier = self._live[place.value]
            offer(earlier, self._distances[row_offsets[earlier] + name])
            place.value = place.value + 1
        own_row = self._distances + row_offsets[name]
        with code.loop(place.value + 1, self.n_live.value) as later_place:
            later = self._live[later_place]
            offer(later, own_row[later])
        return nearest.value

    def _merge(self, absorbed: Value, kept: Value) -> None:
        code = self._code
        arrays = self._arrays
        sizes = arrays.sizes.data
        height = self._distances[self._entry(absorbed, kept)].cast(F64)
        merge = arrays.live.shape[0] - self.n_live.value
        arrays.pairs.row(merge)[0] = absorbed
        arrays.pairs.row(merge)[1] = kept
        arrays.heights.data[merge] = height

        absorbed_size = sizes[absorbed]
        kept_size = sizes[kept]
        sizes[kept] = absorbed_size + kept_size
        n_left = code.variable(0)
        with code.loop(0, self.n_live.value) as place:
            other = self._live[place]
            with code.when(other.ne(absorbed), likely=True):
                self._live[n_left.value] = other
                n_left.value = n_left.value + 1
                with code.when(other.ne(kept), likely=True):
                    entry = self._entry(other, kept)
                    to_absorbed = self._distances[self._entry(other, absorbed)]
                    first = _Part(absorbed_size, to_absorbed.cast(F64))
                    second = _Part(kept_size, self._distances[entry].cast(F64))
                    to_union = _distance_to_union(self._method, first, second, height, sizes[other])
                    self._distances[entry] = to_union.cast(self._distances.element)
        self.n_live.value = n_left.value

    def step(self) -> None:
        """Write one step, which lengthens the chain or merges its last two clusters."""
        code = self._code
        chain = self._arrays.chain.data
        chain_length = self._arrays.chain_length.data
        with code.when(chain_length[0].eq(0)):
            chain[0] = self._live[0]
            chain_length[0] = 1

        length = chain_length[0]
        last = chain[length - 1]
        has_previous = length > 1
        lowest_other = self._live[0].eq(last).select(self._live[1], self._live[0])
        preferred = has_previous.select(chain[(length - 2).at_least(0)], lowest_other)
        nearest = self._nearest(last, preferred)
        with code.branch(has_previous & nearest.eq(preferred)) as (is_mutual, goes_on):
            with is_mutual:
                self._merge(last.at_most(nearest), last.at_least(nearest))
                chain_length[0] = length - 2
            with goes_on:
                chain[length] = nearest
                chain_length[0] = length + 1


def _write(method: str, code: Code, n_live: Value, max_entries: Value, *arrays: Array) -> Value:
    writer = _ChainWriter(code, method, ChainArrays(*arrays), n_live)
    n_read = code.variable(0)
    with code.repeat_while(lambda: (writer.n_live.value > 1) & (n_read.value < max_entries)):
        n_read.value = n_read.value + writer.n_live.value
        writer.step()
    return writer.n_live.value


@cache
def matrix_chain_loop(method: str, dtype: np.dtype) -> Kernel:
    """A kernel of ``(n_live, max_entries, *ChainArrays)``, which returns the new ``n_live``.

    It stops once its searches have read ``max_entries`` of the matrix, and can be called again.
    """
    arrays = ChainArrays(
        distances=ArrayType(dtype, 1),
        row_offsets=INTEGERS,
        live=INTEGERS,
        sizes=FLOATS,
        chain=INTEGERS,
        chain_length=INTEGERS,
        pairs=PAIRS,
        heights=FLOATS,
    )
    body = partial(_write, method)
    return build_kernel(body, [INTEGER, INTEGER, *arrays], "matrix chain", method, source_digest())
