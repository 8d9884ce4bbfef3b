"""Loops that sort values into bins: by their size, or by the label of their column."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.compile import Kernel, build_kernel
from skdist_kernels.cpu.ir import F64, I64, Array, Code, Value
from skdist_kernels.cpu.sinks import Sink

_LANES = 8


class CountArguments(NamedTuple):
    """``edges`` has each bin's lowest value, the last bin's highest, and the bins in a unit.

    With ``is_upper``, only the pairs above the diagonal count.
    """

    row0: Any
    column0: Any
    is_upper: Any
    edges: Any
    counts: Any


class Count(Sink):
    """A histogram. It guesses a bin as if all were equally wide, and searches if that is wrong."""

    def types(self, dtype: np.dtype) -> CountArguments:
        return CountArguments(
            INTEGER, INTEGER, INTEGER, ArrayType(dtype, 1), ArrayType(np.int64, 1)
        )

    def first_column(self, i: Value) -> Value:
        args = self.args
        return args.is_upper.ne(0).select((args.row0 + i + 1 - args.column0).at_least(0), 0)

    def take(self, i: Value, j: Value, value: Value) -> None:
        code, edges, counts = self.code, self.args.edges.data, self.args.counts
        n_bins = counts.shape[0]
        with code.when((value >= edges[0]) & (value <= edges[n_bins])):
            place = (value - edges[0]) * edges[n_bins + 1]
            guess = (place < 2.0**62).select(place, 0).cast(I64).at_most(n_bins - 1)
            found = code.variable(guess)
            with code.when((value < edges[guess]) | (value >= edges[guess + 1]), likely=False):
                found.value, span = code.constant(0), code.variable(n_bins)
                with code.repeat_while(lambda: span.value > 1):
                    half = span.value >> 1
                    middle = found.value + half
                    found.value = (edges[middle] <= value).select(middle, found.value)
                    span.value = span.value - half
            counts.data[found.value] = counts.data[found.value] + 1


COUNT = Count()


@cache
def label_sums_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(values, labels, sums)`` that adds each row of values to its labels' rows.

    ``labels`` has a row for each labeling, and a column for each row of ``values``.
    """

    def write(code: Code, values: Array, labels: Array, sums: Array) -> None:
        count = values.shape[1]
        whole = count & -_LANES
        with code.loop(0, values.shape[0]) as i, code.loop(0, labels.shape[0]) as labeling:
            row, target = values.row(i), sums.row(labels.row(labeling)[i])
            for start, stop, lanes in ((0, whole, _LANES), (whole, count, 1)):
                with code.loop(start, stop, lanes) as j:
                    target[j] = target.load(j, lanes) + row.load(j, lanes).cast(F64)

    arguments = [ArrayType(each, 2) for each in (dtype, np.int64, np.float64)]
    return build_kernel(write, arguments, "label sums")
