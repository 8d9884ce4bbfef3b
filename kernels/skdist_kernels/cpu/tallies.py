"""Loops that sort values into bins: by their size, or by the label of their column."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.compile import Kernel, build_kernel
from skdist_kernels.cpu.ir import F64, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.span_sink import SpanSink

_LANES = 8


class CountArguments(NamedTuple):
    """``edges`` has each bin's lowest value, the last bin's highest, and the bins in a unit.

    With ``is_upper``, only the pairs above the diagonal count.
    """

    row0: Any
    column0: Any
    is_upper: Any
    spare: Any
    edges: Any
    counts: Any


class Count(SpanSink):
    """A histogram. It guesses a bin as if all were equally wide, and searches if that is wrong."""

    def types(self, dtype: np.dtype) -> CountArguments:
        arrays = ArrayType(dtype, 1), ArrayType(dtype, 1), ArrayType(np.int64, 1)
        return CountArguments(INTEGER, INTEGER, INTEGER, *arrays)

    def first_column(self, i: Value) -> Value:
        args = self.args
        return args.is_upper.ne(0).select((args.row0 + i + 1 - args.column0).at_least(0), 0)

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        code, edges, n_bins = self.code, self.args.edges.data, self.args.counts.shape[0]
        lowest, highest, scale = edges[0], edges[n_bins], edges[n_bins + 1]
        with code.loop(self.first_column(i).at_least(start), stop, _LANES) as j:
            lanes = values.load_first(j, _LANES, stop - j)
            inside = code.first_lanes(_LANES, stop - j) & (lanes >= lowest) & (lanes <= highest)
            with code.when(inside.any()):
                is_counted = self._count_guessed(lanes, (lanes - lowest) * scale, inside)
                with code.each_bit((inside & ~is_counted).as_flags()) as lane:
                    self._add(self._search(values[j + lane]), 1)

    def _add(self, bin_: Value, amount: Value | int) -> None:
        self.args.counts.data[bin_] = self.args.counts.data[bin_] + amount

    def _count_guessed(self, lanes: Value, places: Value, inside: Value) -> Value:
        """Count the lanes whose guess is right, with no branch, and say which those are."""
        edges, last = self.args.edges.data, (self.args.counts.shape[0] - 1).at_most(2**30)
        places = ((places > 0) & (places < 2.0**30)).select(places, 0).cast(I32)
        places = places.at_most(last.cast(I32))
        guesses = [places.shuffle([lane]).cast(I64) for lane in range(_LANES)]
        low = high = lanes
        for lane, guess in enumerate(guesses):
            low, high = low.with_lane(lane, edges[guess]), high.with_lane(lane, edges[guess + 1])
        is_right = inside & (low <= lanes) & (lanes < high)
        flags = is_right.as_flags().cast(I64, signed=False)
        for lane, guess in enumerate(guesses):
            self._add(guess, (flags >> lane) & 1)
        return is_right

    def _search(self, value: Value) -> Value:
        found, span = self.code.variable(0), self.code.variable(self.args.counts.shape[0])
        with self.code.repeat_while(lambda: span.value > 1):
            half = span.value >> 1
            middle = found.value + half
            found.value = (self.args.edges.data[middle] <= value).select(middle, found.value)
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
