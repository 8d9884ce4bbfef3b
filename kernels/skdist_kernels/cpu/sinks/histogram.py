"""Loops that sort values into bins: by their size, or by the label of their column."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.sinks.span import SpanSink

_LANES = 8
"""The values that these loops take in one step. It is a power of two."""


def _each_lane(indices: Value) -> list[Value]:
    """Split a vector of indices into 64-bit scalars."""
    return [indices.shuffle([lane]).cast(I64) for lane in range(indices.width)]


class CountArguments(NamedTuple):
    """The run-time arguments of :class:`Count`, or the type of each.

    Attributes
    ----------
    row0, column0 : int
        The place of the block in the whole matrix.
    is_upper : bool
        Whether only the pairs above the diagonal count.
    spare : array
        The scratch from ``new_spare``.
    edges : array of shape (n_bins + 1,)
        The lowest value of each bin, and then the highest value of the last.
    scale, half_width : arrays of shape (1,)
        The *position* of a value is ``(value - edges[0]) * scale``. A value whose position is less
        than ``half_width`` away from k + 0.5 is sure to lie in bin k.
    counts : int64 array of shape (n_bins,)
        The counts that the block is added to.
    """

    row0: Argument
    column0: Argument
    is_upper: Argument
    spare: Argument
    edges: Argument
    scale: Argument
    half_width: Argument
    counts: Argument


class Count(SpanSink):
    """The sink that makes a histogram.

    It works out a value's bin as if all bins were equally wide, and searches only if in doubt.
    """

    def types(self, dtype: np.dtype) -> CountArguments:
        return CountArguments(
            row0=INTEGER,
            column0=INTEGER,
            is_upper=INTEGER,
            spare=ArrayType(dtype, 1),
            edges=ArrayType(dtype, 1),
            scale=ArrayType(dtype, 1),
            half_width=ArrayType(dtype, 1),
            counts=ArrayType(np.int64, 1),
        )

    def first_column(self, i: Value) -> Value:
        args = self.args
        after_diagonal = (args.row0 + i + 1 - args.column0).at_least(0)
        return args.is_upper.ne(0).select(after_diagonal, 0)

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        code = self.code
        args = self.args
        lowest = args.edges.data[0]
        highest = args.edges.data[args.counts.shape[0]]
        scale = args.scale.data[0]
        half_width = args.half_width.data[0]
        with code.loop(self.first_column(i).at_least(start), stop, _LANES) as j:
            lanes = values.load_first(j, _LANES, stop - j)
            is_inside = code.first_lanes(_LANES, stop - j) & (lanes >= lowest) & (lanes <= highest)
            positions = (lanes - lowest) * scale
            guesses = positions.intrinsic("floor")
            is_sure = is_inside & (abs((positions - guesses) - 0.5) < half_width)
            with code.when(is_inside.any()):
                bins = code.variable(is_sure.select(guesses, 0).cast(I32))
                with code.when((is_inside & ~is_sure).any()):
                    bins.value = self._search_bins(lanes)
                self._add_counts(bins.value, is_inside)

    def _search_bins(self, values: Value) -> Value:
        """Find the bin of each value by a binary search.

        All lanes search at once and without a branch, which would be mispredicted at every step.
        """
        code = self.code
        first_bins = code.variable(code.constant(0, I32, values.width))
        n_candidates = code.variable(self.args.counts.shape[0])
        with code.repeat_while(lambda: n_candidates.value > 1):
            half = n_candidates.value >> 1
            middle_bins = first_bins.value + half.cast(I32)
            middle_edges = values  # Every lane is replaced.
            for lane, index in enumerate(_each_lane(middle_bins)):
                middle_edges = middle_edges.with_lane(lane, self.args.edges.data[index])
            first_bins.value = (middle_edges <= values).select(middle_bins, first_bins.value)
            n_candidates.value = n_candidates.value - half
        return first_bins.value

    def _add_counts(self, bins: Value, is_inside: Value) -> None:
        """Count each lane in its bin. A lane that lies outside adds 0, which needs no branch."""
        flags = is_inside.as_flags().cast(I64, signed=False)
        counts = self.args.counts.data
        for lane, index in enumerate(_each_lane(bins)):
            counts[index] = counts[index] + ((flags >> lane) & 1)


COUNT = Count()


@cache
def label_sums_loop(dtype: np.dtype) -> Kernel:
    """Return a kernel that adds each row of values to the sums of its labels.

    The kernel takes a tuple of ``values`` (rows, columns), int64 ``labels`` (labelings, rows) and
    float64 ``sums`` (labels, columns).
    """

    def write(code: Code, values: Array, labels: Array, sums: Array) -> None:
        n_columns = values.shape[1]
        n_in_vectors = n_columns & -_LANES

        def add(row: Pointer, target: Pointer, j: Value, width: int) -> None:
            target[j] = target.load(j, width) + row.load(j, width).cast(F64)

        with code.loop(0, values.shape[0]) as i, code.loop(0, labels.shape[0]) as labeling:
            row = values.row(i)
            target = sums.row(labels.row(labeling)[i])
            with code.loop(0, n_in_vectors, _LANES) as j:
                add(row, target, j, _LANES)
            with code.loop(n_in_vectors, n_columns) as j:
                add(row, target, j, 1)

    argument_types = [ArrayType(dtype, 2), ArrayType(np.int64, 2), ArrayType(np.float64, 2)]
    return build_kernel(write, argument_types, "label sums")
