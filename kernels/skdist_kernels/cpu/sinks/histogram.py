"""Loops that sort values into bins: by their size, or by the label of their column."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.sinks.span import SpanSink

_LANES = 8


def _each_lane(indices: Value) -> list[Value]:
    return [indices.shuffle([lane]).cast(I64) for lane in range(indices.width)]


class CountArguments(NamedTuple):
    """``edges`` has each bin's lowest value, the last bin's highest, a scale and a reach.

    A value's *place* is its distance from the lowest, times the scale. If that is within the reach
    of k + 0.5, the value is surely in bin k. With ``is_upper``, only the pairs above the diagonal
    count.
    """

    row0: Any
    column0: Any
    is_upper: Any
    spare: Any
    edges: Any
    counts: Any


class Count(SpanSink):
    """A histogram. It works out a bin as if all were equally wide, and searches if in doubt."""

    def types(self, dtype: np.dtype) -> CountArguments:
        arrays = ArrayType(dtype, 1), ArrayType(dtype, 1), ArrayType(np.int64, 1)
        return CountArguments(INTEGER, INTEGER, INTEGER, *arrays)

    def first_column(self, i: Value) -> Value:
        args = self.args
        return args.is_upper.ne(0).select((args.row0 + i + 1 - args.column0).at_least(0), 0)

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        code, edges, n_bins = self.code, self.args.edges.data, self.args.counts.shape[0]
        lowest, highest, scale, reach = edges[0], *(edges[n_bins + k] for k in range(3))
        with code.loop(self.first_column(i).at_least(start), stop, _LANES) as j:
            lanes = values.load_first(j, _LANES, stop - j)
            inside = code.first_lanes(_LANES, stop - j) & (lanes >= lowest) & (lanes <= highest)
            places = (lanes - lowest) * scale
            wholes = places.intrinsic("floor")
            is_sure = inside & (abs((places - wholes) - 0.5) < reach)
            with code.when(inside.any()):
                bins = code.variable(is_sure.select(wholes, 0).cast(I32))
                with code.when((inside & ~is_sure).any()):
                    bins.value = self._search(lanes)
                flags, counts = inside.as_flags().cast(I64, signed=False), self.args.counts.data
                # A lane that is outside adds 0, which needs no branch.
                for lane, at in enumerate(_each_lane(bins.value)):
                    counts[at] = counts[at] + ((flags >> lane) & 1)

    def _search(self, values: Value) -> Value:
        """A binary search in every lane at once, as one lane's would mispredict every step."""
        code, edges = self.code, self.args.edges.data
        found = code.variable(code.constant(0, I32, values.width))
        span = code.variable(self.args.counts.shape[0])
        with code.repeat_while(lambda: span.value > 1):
            half, lowest = span.value >> 1, values
            middles = found.value + half.cast(I32)
            for lane, at in enumerate(_each_lane(middles)):
                lowest = lowest.with_lane(lane, edges[at])
            found.value = (lowest <= values).select(middles, found.value)
            span.value = span.value - half
        return found.value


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
