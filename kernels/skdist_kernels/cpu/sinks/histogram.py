"""Loops that sort values into bins: by their size, or by the label of their column."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I32, I64, Array, Code, Pointer, Value, size_of
from skdist_kernels.cpu.sinks.span import SpanSink
from skdist_kernels.layout import WORD_BITS

_LANES = 8
"""The values that these loops take in one step. It is a power of two."""


def _each_lane(indices: Value) -> list[Value]:
    """Split a vector of indices into 64-bit scalars."""
    return [indices.shuffle([lane]).cast(I64) for lane in range(indices.width)]


def _as_integers(wholes: Value) -> Value:
    """Convert whole float64 numbers below 2**51 to int64, for which AVX2 has no instruction.

    From 2**52 on, consecutive floats are 1 apart, and so are their bits.
    """
    shift = wholes.like(1.5 * 2.0**52)
    return (wholes + shift).bits() - shift.bits()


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
    words : int64 array
        The sums that the block is added to. Without weights, each bin has its count. With them,
        the shape is (slots, bins, 2), flattened, for the whole parts and the fractions.
    row_factors, column_factors : float64 arrays of shape (items, rows or columns), or empty
    row_slots, column_slots : int32 arrays of the same shapes
        The weights of the block. A weight is its factor times a power of two for its slot.
    shrink, grow : arrays of shape (1,)
        If the values are approximate, the true ones lie between their products with these two,
        give or take the smallest normal number.
    doubts : int32 array of shape (pairs of the block, 2), or empty
        The row and the column of each approximate value that is too near an edge to be counted.
    n_doubts : int64 array of shape (1,)
        How many ``doubts`` are listed.
    """

    row0: Argument
    column0: Argument
    is_upper: Argument
    spare: Argument
    edges: Argument
    scale: Argument
    half_width: Argument
    words: Argument
    row_factors: Argument
    row_slots: Argument
    column_factors: Argument
    column_slots: Argument
    shrink: Argument
    grow: Argument
    doubts: Argument
    n_doubts: Argument


class Count(SpanSink):
    """The sink that makes a histogram.

    It works out a value's bin as if all bins were equally wide, and searches only if in doubt.

    Parameters
    ----------
    is_weighted : bool
        Whether a pair adds the product of its weights, and not 1.
    is_approximate : bool
        Whether the values only lie near those that are to be counted.
    """

    def __init__(self, is_weighted: bool = False, is_approximate: bool = False) -> None:
        super().__init__(is_weighted, is_approximate)
        self.is_weighted = is_weighted
        self.is_approximate = is_approximate

    def types(self, dtype: np.dtype) -> CountArguments:
        return CountArguments(
            row0=INTEGER,
            column0=INTEGER,
            is_upper=INTEGER,
            spare=ArrayType(dtype, 1),
            edges=ArrayType(dtype, 1),
            scale=ArrayType(dtype, 1),
            half_width=ArrayType(dtype, 1),
            words=ArrayType(np.int64, 1),
            row_factors=ArrayType(np.float64, 2),
            row_slots=ArrayType(np.int32, 2),
            column_factors=ArrayType(np.float64, 2),
            column_slots=ArrayType(np.int32, 2),
            shrink=ArrayType(dtype, 1),
            grow=ArrayType(dtype, 1),
            doubts=ArrayType(np.int32, 2),
            n_doubts=ArrayType(np.int64, 1),
        )

    @property
    def _n_bins(self) -> Value:
        return self.args.edges.shape[0] - 1

    def first_column(self, i: Value) -> Value:
        args = self.args
        after_diagonal = (args.row0 + i + 1 - args.column0).at_least(0)
        return args.is_upper.ne(0).select(after_diagonal, 0)

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        code = self.code
        args = self.args
        lowest = args.edges.data[0]
        highest = args.edges.data[self._n_bins]
        scale = args.scale.data[0]
        half_width = args.half_width.data[0]
        with code.loop(self.first_column(i).at_least(start), stop, _LANES) as j:
            lanes = values.load_first(j, _LANES, stop - j)
            least, most = self._true_range(lanes)
            is_inside = code.first_lanes(_LANES, stop - j) & (most >= lowest) & (least <= highest)
            positions = (lanes - lowest) * scale
            guesses = positions.intrinsic("floor")
            is_sure = is_inside & (abs((positions - guesses) - 0.5) < half_width)
            with code.when(is_inside.any()):
                bins = code.variable(is_sure.select(guesses, 0).cast(I32))
                counted = code.variable(is_inside.as_flags().cast(I64, signed=False))
                with code.when((is_inside & ~is_sure).any()):
                    bins.value = self._search_bins(most)
                    if self.is_approximate:
                        in_two_bins = (least < self._edges_at(bins.value)) | (most > highest)
                        counted.value &= ~self._list_doubts(i, j, is_inside & in_two_bins)
                if self.is_weighted:
                    self._add_products(i, j, stop, bins.value, counted.value)
                else:
                    self._add_counts(bins.value, counted.value)

    def _true_range(self, values: Value) -> tuple[Value, Value]:
        """Return the least and the most that the values to be counted can be."""
        if not self.is_approximate:
            return values, values
        limits = np.finfo(f"f{size_of(values.element)}")
        tiny = float(limits.tiny)
        # An infinite value may stand for one that is just within range.
        least = values.at_most(float(limits.max)) * self.args.shrink.data[0] - tiny
        return least, values * self.args.grow.data[0] + tiny

    def _list_doubts(self, i: Value, j: Value, is_doubtful: Value) -> Value:
        """Append some lanes of a vector to the ``doubts``, and return a bit for each of them."""
        flags = is_doubtful.as_flags().cast(I64, signed=False)
        n_doubts = self.args.n_doubts.data
        with self.code.each_bit(flags) as lane:
            doubt = self.args.doubts.row(n_doubts[0])
            doubt[0] = i.cast(I32)
            doubt[1] = (j + lane).cast(I32)
            n_doubts[0] = n_doubts[0] + 1
        return flags

    def _edges_at(self, bins: Value) -> Value:
        """Return the lower edge of the bin in each lane."""
        edges = self.code.constant(0, self.args.edges.data.element, bins.width)
        for lane, index in enumerate(_each_lane(bins)):
            edges = edges.with_lane(lane, self.args.edges.data[index])
        return edges

    def _search_bins(self, values: Value) -> Value:
        """Find the bin of each value by a binary search.

        All lanes search at once and without a branch, which would be mispredicted at every step.
        """
        code = self.code
        first_bins = code.variable(code.constant(0, I32, values.width))
        n_candidates = code.variable(self._n_bins)
        with code.repeat_while(lambda: n_candidates.value > 1):
            half = n_candidates.value >> 1
            middle_bins = first_bins.value + half.cast(I32)
            middle_edges = self._edges_at(middle_bins)
            first_bins.value = (middle_edges <= values).select(middle_bins, first_bins.value)
            n_candidates.value = n_candidates.value - half
        return first_bins.value

    def _add_counts(self, bins: Value, counted: Value) -> None:
        """Count each lane in its bin. One with no bit in ``counted`` adds 0, without a branch."""
        counts = self.args.words.data
        for lane, index in enumerate(_each_lane(bins)):
            counts[index] = counts[index] + ((counted >> lane) & 1)

    def _add_products(self, i: Value, j: Value, stop: Value, bins: Value, counted: Value) -> None:
        """Add the product of the weights of each ``counted`` lane to the words of its bin."""
        args = self.args
        item = self.item
        factors = args.column_factors.item(item).data.load_first(j, _LANES, stop - j)
        slots = args.column_slots.item(item).data.load_first(j, _LANES, stop - j)
        is_counted = ((counted.cast(I32) >> self.code.lane_numbers(_LANES)) & 1).ne(0)
        products = is_counted.select(factors * args.row_factors.item(item).data[i], 0)
        wholes = products.intrinsic("trunc")
        fractions = (products - wholes) * 2.0**WORD_BITS
        wholes = _as_integers(wholes)
        fractions = _as_integers(fractions)

        slots = (slots + args.row_slots.item(item).data[i]).cast(I64)
        places = (slots * self._n_bins + bins.cast(I64)) * 2
        words = args.words.data
        for lane in range(_LANES):
            place = places.shuffle([lane])
            words[place] = words.load(place, 2) + wholes.shuffle([lane, _LANES + lane], fractions)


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
