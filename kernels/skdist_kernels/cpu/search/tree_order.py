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
"""At most so many rows of a run choose the feature along which it is split."""


def _widest_feature(rows: Array, order: Pointer, count: Value) -> Value:
    """The feature over which a sample of the first ``count`` rows in ``order`` spreads most."""
    code = order.code
    real = rows.data.element
    widest = code.variable(0)
    widest_spread = code.variable(code.constant(0, real))
    with code.loop(0, rows.shape[1]) as feature:
        low = code.variable(code.constant(math.inf, real))
        high = code.variable(code.constant(-math.inf, real))
        with code.loop(0, count, count // _SAMPLED_ROWS + 1) as place:
            value = rows.row(order[place])[feature]
            low.value = low.value.at_most(value)
            high.value = high.value.at_least(value)
        spread = high.value - low.value
        widest.value = (spread > widest_spread.value).select(feature, widest.value)
        widest_spread.value = widest_spread.value.at_least(spread)
    return widest.value


def _median_of_three(a: Value, b: Value, c: Value) -> Value:
    return c.at_least(a.at_most(b)).at_most(a.at_least(b))


def _quickselect(keys: Pointer, order: Pointer, count: Value, rank: Value) -> None:
    """Move the ``rank`` lowest keys to the front, and ``order`` with them. No key may be NaN."""
    code = keys.code
    start = code.variable(0)
    stop = code.variable(count)
    seed = code.variable(count)

    def partition(goes_first: Callable[[Value], Value]) -> Value:
        """Move some keys to the front of the open range, and return where the others begin."""
        boundary = code.variable(start.value)
        # Every key is swapped, so that no branch depends on a key.
        with code.loop(start.value, stop.value) as place:
            key = keys[place]
            row = order[place]
            keys[place] = keys[boundary.value]
            order[place] = order[boundary.value]
            keys[boundary.value] = key
            order[boundary.value] = row
            boundary.value = boundary.value + goes_first(key).cast(I64)
        return boundary.value

    def random_key() -> Value:
        """A key of the open range. The high 32 bits of the seed act as a fraction of its length."""
        seed.value = seed.value * GOLDEN_RATIO + 1
        offset = ((seed.value >> 32) * (stop.value - start.value)) >> 32
        return keys[start.value + offset]

    with code.repeat_while(lambda: (start.value < rank) & (rank < stop.value)):
        pivot = _median_of_three(random_key(), random_key(), random_key())
        boundary = partition(lambda key: key < pivot)
        with code.branch(boundary > start.value, likely=True) as (has_lower_keys, is_lowest):
            with has_lower_keys:
                start.value = (boundary <= rank).select(boundary, start.value)
                stop.value = (boundary <= rank).select(stop.value, boundary)
            with is_lowest:  # The keys that equal the pivot need no order among themselves.
                start.value = partition(lambda key: key <= pivot)


def _write(
    code: Code, rows: Array, order: Array, keys: Array, size: Value, final_size: Value
) -> None:
    half = code.variable(size >> 1)
    with code.repeat_while(lambda: half.value >= final_size):
        # A last run with no more than half its entries needs no split.
        with code.loop(0, order.shape[0] - half.value, 2 * half.value) as first:
            run = order.data + first
            count = (order.shape[0] - first).at_most(2 * half.value)
            feature = _widest_feature(rows, run, count)
            with code.loop(0, count) as place:
                keys.data[place] = rows.row(run[place])[feature]
            _quickselect(keys.data, run, count, half.value)
        half.value = half.value >> 1


@cache
def ordering_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(rows, order, keys, size, final_size)``, where ``keys`` is scratch.

    It splits each run of ``size`` entries of ``order`` into the halves that lie lower and higher
    along one feature, and so on until the runs have ``final_size`` entries.
    """
    rows = ArrayType(dtype, 2)
    order = ArrayType(np.int64, 1)
    keys = ArrayType(dtype, 1)
    return build_kernel(_write, [rows, order, keys, INTEGER, INTEGER], "tree order")
