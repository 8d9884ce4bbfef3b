"""Put rows into the order of a k-d tree, so that each aligned run of them lies in a small box."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import GOLDEN_RATIO, I64, Array, Code, Pointer, Value

_SAMPLED_ROWS = 12


def _widest_feature(rows: Array, order: Pointer, count: Value) -> Value:
    """The feature over which a sample of the rows spreads most."""
    code, real = order.code, rows.data.element
    widest, spread = code.variable(0), code.variable(code.constant(0, real))
    with code.loop(0, rows.shape[1]) as feature:
        low, high = (code.variable(code.constant(end, real)) for end in (math.inf, -math.inf))
        with code.loop(0, count, count // _SAMPLED_ROWS + 1) as place:
            value = rows.row(order[place])[feature]
            low.value, high.value = low.value.at_most(value), high.value.at_least(value)
        widest.value = (high.value - low.value > spread.value).select(feature, widest.value)
        spread.value = spread.value.at_least(high.value - low.value)
    return widest.value


def _select(keys: Pointer, order: Pointer, count: Value, rank: Value) -> None:
    """Move the ``rank`` lowest keys to the front, and ``order`` with them. No key may be NaN."""
    code = keys.code
    start, stop, seed = code.variable(0), code.variable(count), code.variable(count)

    def partition(goes_first: Callable[[Value], Value]) -> Value:
        """Every key is swapped, so that no branch depends on one."""
        edge = code.variable(start.value)
        with code.loop(start.value, stop.value) as place:
            key, row = keys[place], order[place]
            keys[place], order[place] = keys[edge.value], order[edge.value]
            keys[edge.value], order[edge.value] = key, row
            edge.value = edge.value + goes_first(key).cast(I64)
        return edge.value

    def random_key() -> Value:
        seed.value = seed.value * GOLDEN_RATIO + 1
        return keys[start.value + (((seed.value >> 32) * (stop.value - start.value)) >> 32)]

    with code.repeat_while(lambda: (start.value < rank) & (rank < stop.value)):
        a, b, c = (random_key() for _ in range(3))
        pivot = c.at_least(a.at_most(b)).at_most(a.at_least(b))
        edge = partition(lambda key: key < pivot)
        with code.branch(edge > start.value, likely=True) as (then, otherwise):
            with then:
                start.value = (edge <= rank).select(edge, start.value)
                stop.value = (edge <= rank).select(stop.value, edge)
            with otherwise:  # The pivot is the lowest key, and those that equal it need no order.
                start.value = partition(lambda key: key <= pivot)


@cache
def ordering_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(rows, order, keys, size, smallest)``, where ``keys`` is scratch.

    It splits each run of ``size`` entries of ``order`` into the halves that lie lower and higher
    along one feature, and so on until the runs have ``smallest`` entries.
    """

    def write(
        code: Code, rows: Array, order: Array, keys: Array, size: Value, smallest: Value
    ) -> None:
        half = code.variable(size >> 1)
        with code.repeat_while(lambda: half.value >= smallest):
            with code.loop(0, order.shape[0] - half.value, 2 * half.value) as first:
                run, count = order.data + first, (order.shape[0] - first).at_most(2 * half.value)
                feature = _widest_feature(rows, run, count)
                with code.loop(0, count) as place:
                    keys.data[place] = rows.row(run[place])[feature]
                _select(keys.data, run, count, half.value)
            half.value = half.value >> 1

    arguments = [ArrayType(dtype, 2), ArrayType(np.int64, 1), ArrayType(dtype, 1), INTEGER, INTEGER]
    return build_kernel(write, arguments, "tree order")
